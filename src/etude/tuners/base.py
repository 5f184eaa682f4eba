"""The interface through which the learner, checkpoints and export use a tuner."""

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
    """The tuner changes the forward pass itself, so it cannot be merged into the weights."""


@dataclass(frozen=True)
class PendingUpdate:
    """An update whose gradient is about to be computed."""

    batch: Sequence[Sequence[Trajectory]]
    output_grads: Callable[[], Tensor]
    """Returns the gradient of the loss with respect to each action's outputs."""
    backward: Callable[[Sequence[Sequence[Trajectory]], Tensor], object]
    """Accumulates the weights' gradients for any batch, given the output gradients for that batch."""


@dataclass(frozen=True)
class PeftFiles:
    """An adapter as PEFT stores it."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Tuner:
    """Decides which weights of a network train. The constructor attaches the tuner to a frozen network.

    The network must then compute what it did before, and whatever is to train must be float32 and require a gradient.
    Attaching must work on the meta device too, which is how `etude check` tries it. The sampler gets its weights from
    each `AdaptedLinear`, and runs any block's `output_edit`.
    """

    adds_adapters = True
    """False if the tuner trains the model's ordinary weights and no adapters. Those weights can be sharded too."""

    def __init__(self, network: Any, config: Any, seed: int, steps: int) -> None:
        self.network, self.config, self.seed, self.steps = network, config, seed, steps
        before = set(network.modules())
        self.attach()
        added = [one for one in network.modules() if one not in before] if isinstance(config, WithDropout) else []
        self._dropouts = nn.ModuleList(module for module in added if isinstance(module, nn.Dropout)).eval()

    def attach(self) -> None:
        raise NotImplementedError

    def begin_step(self, step: int) -> None:
        """Is called before a step's updates. Steps count from 1."""

    @contextmanager
    def dropping(self, step: int) -> Iterator[None]:
        """Turns the tuner's own dropout on.

        It draws from torch's global generator, which activation checkpointing rewinds when it recomputes a layer.
        """
        device = self.network.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(derive_seed(self.seed, "dropout", step))
            self._dropouts.train()
            try:
                yield
            finally:
                self._dropouts.eval()

    def before_gradient(self, update: PendingUpdate) -> None:
        """Is called before each update's gradient is computed. It may change anything but the network's outputs."""

    def extra_loss(self) -> Tensor | None:
        """Returns a term to add to the loss, or None. It is called once an update, after the main backward pass."""
        return None

    def after_update(self) -> None:
        """Is called after the optimiser's step, while the gradients are still there."""

    def metrics(self) -> Metrics:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs besides the trainable weights."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""

    def check_mergeable(self) -> None:
        """Raises `Unmergeable` if the tuner cannot be merged into plain weights."""

    def merge(self) -> None:
        """Merges the tuner into the weights, leaving a plain transformers network. The tuner is then unusable."""

    def as_peft(self) -> PeftFiles:
        raise UserError(
            f"tuner.kind {self.config.kind} cannot be saved as a PEFT adapter. Export it without --adapter."
        )
