"""Makes torch's own CUDA operations sum in a fixed order during an update, which exact resume needs.

Etude's kernels always do. Those of a vision tower, a model on the plain path or a user's loss do only when told to.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

log = logging.getLogger("etude")


class Determinism:
    def __init__(self, device: torch.device) -> None:
        self._on_cuda, self._possible = device.type == "cuda", True

    @contextmanager
    def enforced(self, *, strict: bool = True) -> Iterator[None]:
        """Sets torch's deterministic mode, and puts the program's own setting back afterwards.

        Only the strict mode changes the backward pass of torch's attention, and it fails on an operation that has no
        deterministic form.
        """
        if not self._on_cuda:
            yield
            return
        settings: Any = torch.utils.deterministic
        mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
        torch.set_deterministic_debug_mode("error" if strict and self._possible else "warn")
        settings.fill_uninitialized_memory = False  # which would add a launch to every allocation
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            settings.fill_uninitialized_memory = fills

    def gives_up_on(self, error: RuntimeError) -> bool:
        """Returns whether the strict mode caused the error, in which case it is not used again."""
        if not (self._on_cuda and self._possible and "use_deterministic_algorithms" in str(error)):
            return False
        self._possible = False
        log.warning(f"This run will not repeat or resume bit for bit: {str(error).partition(', but')[0]}.")
        return True
