"""The one interface that the learner, the checkpoint and the export know a tuner by."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from etude.config.tuner import WithDropout
from etude.errors import UserError
from etude.system.seeds import derive_seed
from etude.types import Metrics, Trajectory


class Unmergeable(UserError):
    """The tuner changes the forward pass itself."""


@dataclass(frozen=True)
class PendingUpdate:
    """An update whose gradient is about to be taken."""

    batch: Sequence[Sequence[Trajectory]]
    output_grads: Callable[[], Tensor]
    """Computes the loss's derivative in each action's outputs."""
    backward: Callable[[Sequence[Sequence[Trajectory]], Tensor], object]
    """Accumulates the gradient of any batch, given such derivatives for it."""


@dataclass(frozen=True)
class PeftFiles:
    """An adapter as PEFT stores it."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Tuner:
    """Making one attaches it to a frozen network.

    The network must then compute what it did before, and whatever is to train must be float32 and require a gradient.
    Attaching must work on the meta device too, which is how `etude check` tries it. The sampler gets its weights from
    each `AdaptedLinear`, and runs any block's `output_edit`.
    """

    adds_adapters = True
    """False where what trains is the model's own kind of weight, which can then be sharded too."""

    def __init__(self, network: Any, config: Any, seed: int, steps: int) -> None:
        self.network, self.config, self.seed, self.steps = network, config, seed, steps
        before = set(network.modules())
        self.attach()
        added = [one for one in network.modules() if one not in before] if isinstance(config, WithDropout) else []
        self._dropouts = nn.ModuleList(module for module in added if isinstance(module, nn.Dropout)).eval()

    def attach(self) -> None:
        raise NotImplementedError

    def begin_step(self, step: int) -> None:
        """Before a step's updates. Steps count from 1."""

    @contextmanager
    def dropping(self, step: int) -> Iterator[None]:
        """Turns the tuner's own dropout on. It draws from torch's generator, since recomputed layers rewind that."""
        device = self.network.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(derive_seed(self.seed, "dropout", step))
            self._dropouts.train()
            try:
                yield
            finally:
                self._dropouts.eval()

    def before_gradient(self, update: PendingUpdate) -> None:
        """May change anything but what the network computes."""

    def extra_loss(self) -> Tensor | None:
        """Added once to each update's loss, when the gradient of all the rest has been taken."""
        return None

    def after_update(self) -> None:
        """After the optimiser has stepped, while the gradients are still there."""

    def metrics(self) -> Metrics:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs beside the trainable weights."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""

    def check_mergeable(self) -> None:
        """Raises `Unmergeable` if no plain weights compute the same."""

    def merge(self) -> None:
        """Leaves a plain transformers network that computes the same. The tuner cannot be used afterwards."""

    def as_peft(self) -> PeftFiles:
        raise UserError(f"tuner.kind {self.config.kind} has no form as a PEFT adapter. Export it without --adapter.")
