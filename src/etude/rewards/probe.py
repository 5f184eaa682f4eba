"""Tries the rewards on a right and a wrong answer, before any model has written one."""

import re
from collections.abc import Mapping

from etude.errors import UserError
from etude.rewards.arguments import gold_arguments
from etude.rewards.calls import Progress, Sample, Verdict
from etude.rewards.extraction import gold_answer
from etude.rewards.reward_set import RewardSet
from etude.system.seeds import derive_seed
from etude.types import Task, reaches

# A reward may insist on any one of the usual forms.
_WRAPPINGS = (
    "%s",
    "The answer is $\\boxed{%s}$.",
    "#### %s",
    "Answer: %s",
    "<think>Let me see.</think> <answer>%s</answer>",
    "<think>\nLet me see.\n</think>\n<answer>\n%s\n</answer>",
    "<think>Let me see.</think> \\boxed{%s}",
    "<think>Let me see.</think> <answer>\\boxed{%s}</answer>",
    "<reasoning>\nLet me see.\n</reasoning>\n<answer>\n%s\n</answer>\n",
)
_SHOWN_LENGTH, _SHOWN_ARGUMENT = 80, 400


class RewardHangs(UserError):
    """Raised when a reward times out on every trial reply, so that training with it would only wait."""


def probe(reward_set: RewardSet, task: Task, seed: int, progress: Progress, solved_at: float | None) -> list[str]:
    if task.answer is None:
        replies = ["This is a reply."]
    else:
        gold = gold_answer(task)
        replies = [wrapping % answer for wrapping in _WRAPPINGS for answer in (gold, _wrong_answer(gold))]
    # No tokenizer is loaded, so words stand in for tokens.
    samples = [
        Sample(task, reply, range(len(reply.split())), "eos", group=0, seed=derive_seed(seed, "probe", position))
        for position, reply in enumerate(replies)
    ]
    rows = reward_set.judge(samples, progress)
    for name in reward_set.configs:
        if all(row[name].timed_out for row in rows):
            raise RewardHangs(f"Reward {name} gave no score to any trial reply. {rows[0][name].error}")
    for reply, row in zip(replies, rows, strict=True):
        for name, verdict in row.items():
            if verdict.error is not None:
                raise UserError(f"Reward {name} failed on the trial reply {_shown(reply)}:\n{verdict.error}")

    lines = [
        f"{name}: {reward_set.styles[name].convention} convention, weight {config.weight:g}"
        + _given(reward_set, name, task)
        for name, config in reward_set.configs.items()
    ]
    if task.answer is None:
        return [*lines, f"the task has no gold answer; {_describe(reward_set, replies[0], rows[0])}"]
    totals = [reward_set.total(row) or 0.0 for row in rows]
    best = max(range(0, len(rows), 2), key=lambda at: (round(totals[at] - totals[at + 1], 6), totals[at]))
    lines.append(f"gold answer {_describe(reward_set, replies[best], rows[best])}")
    lines.append(f"wrong answer {_describe(reward_set, replies[best + 1], rows[best + 1])}")
    if reward_set.total(rows[best]) is not None and reward_set.total(rows[best + 1]) is None:
        lines.append(
            "warning: the reward returns None for a wrong answer. Such a reply is left out, not punished, so the right "
            "ones have nothing to beat and the mean looks perfect. Return 0 for it."
        )
    elif totals[best] <= totals[best + 1]:
        tied = totals[0::2] == totals[1::2]
        lines.append(
            f"warning: {'the gold answer and a wrong one tie' if tied else 'a wrong answer beats the gold one'}, "
            "whether plain, boxed, after #### or in tags. If the reward should check answers, see that it reads the "
            "right column and that the prompt asks for the form it expects."
        )
    elif solved_at is not None and (reaches(max(totals[1::2]), solved_at) or not reaches(max(totals[0::2]), solved_at)):
        lines.append(
            f"warning: a reply counts as solved from data.solved_at ({solved_at:g}) on, but a right one scores up to "
            f"{max(totals[0::2]):g} and a wrong one up to {max(totals[1::2]):g}. Set it between the two."
        )
    return lines


def _given(reward_set: RewardSet, name: str, task: Task) -> str:
    """Returns the clause that shows which gold answer a peer's function gets, which may not be the task's own."""

    def shown(value: object) -> str:
        text, half = repr(value), _SHOWN_ARGUMENT // 2
        return text if len(text) <= _SHOWN_ARGUMENT else f"{text[:half]} ... {text[-half:]}"

    style, config = reward_set.styles[name], reward_set.configs[name]
    given = {} if config.path == "length" else gold_arguments(style.convention, style.parameters, task)
    listed = ", ".join(f"{key}={shown(config.kwargs.get(key, value))}" for key, value in given.items())
    return f", gets {listed}" if listed else ""


def _wrong_answer(gold: str) -> str:
    """Returns a wrong answer of the same kind as `gold`, so that a reward which parses it does not raise."""
    if re.fullmatch(r"[A-Za-z]", gold):
        return {"A": "B", "a": "b"}.get(gold, "A" if gold.isupper() else "a")
    if re.search(r"[0-9]", gold):
        return re.sub(r"[0-9]", lambda digit: str(int(digit[0]) % 9 + 1), gold, count=1)
    return "something else" if gold != "something else" else "nothing"


def _describe(reward_set: RewardSet, reply: str, verdicts: Mapping[str, Verdict]) -> str:
    parts = ", ".join(f"{name} {_number(verdict.score)}" for name, verdict in verdicts.items())
    return f"{_shown(reply)} scores {_number(reward_set.total(verdicts))}" + (
        f" ({parts})" if len(verdicts) > 1 else ""
    )


def _number(score: float | None) -> str:
    return "None" if score is None else f"{score:g}"


def _shown(reply: str) -> str:
    text = reply.replace("\n", "\\n")
    return f'"{text}"' if len(text) <= _SHOWN_LENGTH else f'"{text[:_SHOWN_LENGTH]}..."'
