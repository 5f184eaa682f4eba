"""Plain-language warnings based on a run's first and latest metrics, for both the terminal and the web page."""

import logging
from collections.abc import Mapping, Sequence

from etude.config.algorithm import DistillConfig, OnlineConfig
from etude.config.tree import Config
from etude.types import Metrics

log = logging.getLogger("etude")

STEPS = 5
"""How many steps in a row a symptom must last before it is reported."""
FRESH_GAP = "sampler/fresh_logprob_gap"
"""With a lag, each step that samples logs this gap, which is measured on tokens that the present weights drew."""


def agreement_gap(line: Mapping[str, float]) -> float | None:
    """Returns a step's gap between sampler and trainer under the same weights, if it measured one.

    With a lag, `sampler/logprob_gap` also holds the policy's normal drift, so the fresh gap is read.
    """
    return line.get(FRESH_GAP if "sampler/lag" in line else "sampler/logprob_gap")


def advice(config: Config, lines: Sequence[Metrics]) -> list[str]:
    """Returns the warnings that the metrics call for. `lines` may leave out the middle of the run."""
    steps = [line for line in lines if line["step"] and "entropy" in line]
    if len(steps) < STEPS or not isinstance(config.algorithm, OnlineConfig):
        return []
    first, recent = steps[0], steps[-STEPS:]

    def values(name: str) -> list[float]:
        return [line.get(name, 0.0) for line in recent]

    cut_off, gaps = values("reply/cut_off"), [gap for gap in map(agreement_gap, recent) if gap is not None]
    may_yet_learn_to_finish = recent[-1]["step"] < 2 * STEPS and min(cut_off) < 0.95
    learning_to_finish = may_yet_learn_to_finish or cut_off[-1] <= first.get("reply/cut_off", 0) - 0.1
    has_teacher = isinstance(config.algorithm, DistillConfig)  # which teaches on ties, and may itself be sure
    collapsed = not has_teacher and max(values("entropy")) < min(0.02, first["entropy"] / 10)
    solved = min(values("reward/mean")) >= 0.9 * config.data.solved_at
    tied = not has_teacher and config.algorithm.needs_unequal_rewards and not any(values("groups/informative"))
    mastered = solved and first.get("reward/mean", 0) < min(values("reward/mean"))
    signs = {
        "the tasks have been solved, and have nothing more to teach. Stop here, or give harder ones": tied and mastered,
        "no group has had unequal rewards, so nothing is being learned. The tasks are all too hard or all too easy, "
        "or the reward cannot tell replies apart": tied and not mastered,
        "most replies were cut off. If they need more room, raise rollout.max_new_tokens. If they run on after their "
        "answer, set algorithm.length_penalty=0.2": min(cut_off) > 0.5 and not learning_to_finish,
        "entropy has been near zero: the model always says the same, and has stopped exploring. "
        "Lower optim.lr, or raise algorithm.entropy_coef or algorithm.kl_coef": collapsed and not solved,
        "the gap between the sampler and the trainer has been far above what it started at. The sampler's weights may "
        "be stale, or the updates too large for its precision: try a lower optim.lr": min(gaps, default=0)
        > max(0.1, 3 * first.get("sampler/logprob_gap", 0)),
        "no proposal has been valid. Look at them among the episodes: they may need a higher "
        "data.generator.max_new_tokens, or the model's thinking turned off": all(
            line.get("proposer/valid") == 0 for line in recent
        ),
        "the generator made more tasks than data.generator.pool_size holds": all(values("tasks/dropped/no_room")),
    }
    return [f"For {STEPS} steps {text}." for text, shows in signs.items() if shows]


class Advice:
    """Listens to a run's metrics, and logs each warning once."""

    def __init__(self, config: Config, earlier: Sequence[Metrics] = ()) -> None:
        self._config, self._lines = config, list(earlier)
        self._said: set[str] = set()

    def log(self, line: Metrics) -> None:
        self._lines.append(line)
        del self._lines[2:-STEPS]
        for text in advice(self._config, self._lines):
            if text not in self._said:
                self._said.add(text)
                log.warning(text)

    def close(self) -> None:
        """Does nothing, since there is nothing to close."""
