"""Generates questions with reasoning-gym.

Its scorers are never called: some run the reply as code, and the default one gives partial credit.
"""

import random
from typing import Any

from etude.errors import UserError, did_you_mean, require_extra
from etude.types import Task

# These have scorers of their own, but only one right answer.
_ONE_ANSWER = (
    *("chain_sum", "decimal_chain_sum", "products", "gsm_symbolic", "rectangle_count"),
    *("spell_backward", "word_sorting", "family_relationships"),
)


class GymFamily:
    def __init__(self, name: str) -> None:
        require_extra("reasoning-gym", "reasoning_gym", "data.generator")
        from reasoning_gym import factory
        from reasoning_gym.dataset import ProceduralDataset

        usable = [
            known
            for known, (kind, _) in factory.DATASETS.items()
            if known in _ONE_ANSWER or kind.score_answer is ProceduralDataset.score_answer
        ]
        if name not in usable:
            cause = "needs a scorer of its own, and some of those run a reply as code"
            cause = cause if name in factory.DATASETS else "is not a family of reasoning-gym"
            raise UserError(f"data.generator.name: {name} {cause}. {did_you_mean(name, usable)}")
        self._kind, self._default_settings = factory.DATASETS[name]
        self._curriculum: Any = factory.create_curriculum(name) if factory.has_curriculum(name) else None
        self.levels = max(len(one.levels) for one in self._curriculum.attributes.values()) if self._curriculum else 1

    def __call__(self, level: int, rng: random.Random) -> Task:
        common = {"seed": rng.getrandbits(31), "size": 1}
        if self._curriculum:
            self._curriculum.set_global_level(level)
        settings = (
            self._curriculum.generate_configuration(common) if self._curriculum else self._default_settings(**common)
        )
        entry = self._kind(config=settings)[0]
        return Task(entry["question"], entry["answer"])
