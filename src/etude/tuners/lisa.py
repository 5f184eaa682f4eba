"""LISA: trains a few decoder layers at a time, redrawn at intervals, along with the weights outside the layers."""

import random

from etude.config.tuner import LisaConfig
from etude.errors import UserError
from etude.system.seeds import derive_seed
from etude.tuners.base import Tuner
from etude.tuners.full import train_parts
from etude.tuners.targets import find_blocks


class Lisa(Tuner):
    """Freezes all but the drawn layers at each step.

    Every layer starts out trainable, so that the optimiser includes it. The learner frees an idle layer's optimiser
    state.
    """

    config: LisaConfig
    adds_adapters = False

    def attach(self) -> None:
        self._blocks = find_blocks(self.network, "lisa")
        if (asked := self.config.activated_layers) > len(self._blocks):
            raise UserError(f"tuner.activated_layers is {asked}, but the model has {len(self._blocks)} blocks.")
        train_parts(self.network, ["llm"])

    def begin_step(self, step: int) -> None:
        rng = random.Random(derive_seed(self.seed, "lisa", (step - 1) // self.config.step_interval))
        active = rng.sample(range(len(self._blocks)), self.config.activated_layers)
        for index, block in enumerate(self._blocks):
            block.requires_grad_(index in active)
