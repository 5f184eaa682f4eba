"""Plain-language warnings, read off the last few lines of metrics."""

import logging
from collections import deque
from collections.abc import Callable

from etude.config.algorithm import OnlineConfig
from etude.config.tree import Config
from etude.types import Metrics

log = logging.getLogger("etude")

_STEPS = 5
_EQUAL_REWARDS = (
    "no group has had unequal rewards, so nothing is being learned. The tasks are all too hard or all too easy, "
    "or the reward cannot tell replies apart"
)
_SIGNS: dict[str, Callable[[Metrics], bool]] = {
    _EQUAL_REWARDS: lambda line: line["groups/informative"] == 0,
    "nearly every reply was cut off. If replies need more room, raise rollout.max_new_tokens": lambda line: (
        line["reply/cut_off"] > 0.95
    ),
    "no proposal has been valid. Look at them among the episodes: they may need a higher "
    "data.generator.max_new_tokens, or the model's thinking turned off": lambda line: line.get("proposer/valid") == 0,
    "the generator made more tasks than data.generator.pool_size holds": lambda line: "tasks/dropped/no_room" in line,
}


class Advice:
    """Says each thing once."""

    def __init__(self, config: Config) -> None:
        self._recent: deque[Metrics] = deque(maxlen=_STEPS)
        self._unsaid = dict(_SIGNS) if isinstance(config.algorithm, OnlineConfig) else {}
        if config.rollout.group_size == 1:
            self._unsaid.pop(_EQUAL_REWARDS, None)

    def log(self, line: Metrics) -> None:
        if line["step"]:
            self._recent.append(line)
        for text, shows in list(self._unsaid.items()):
            if len(self._recent) == _STEPS and all(map(shows, self._recent)):
                del self._unsaid[text]
                log.warning(f"For {_STEPS} steps {text}.")

    def close(self) -> None:
        """It holds nothing open."""
