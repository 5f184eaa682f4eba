"""Sums up what a run has learned, for the terminal and for the web page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from etude.runs.folder import comparable_lines
from etude.types import CUT_OFF, Metrics, as_messages

_STEPS_COMPARED = 5


@dataclass(frozen=True)
class Paragraph:
    text: str
    headline: bool = False


def summary(
    lines: Sequence[Metrics], held_out_episodes: Callable[[Metrics], list[dict[str, Any]]]
) -> Iterator[Paragraph]:
    """Yields the summary of a run's metrics. Of the steps with no evaluation, only the first and last few are read."""
    lines = comparable_lines(lines)
    evaluations = [line for line in lines if "val/reward" in line]
    if changed_after := lines[-1].get("reward_changed_after") if lines else None:
        yield Paragraph(f"The reward was changed after step {changed_after}. These scores are all by the new one.")
    if len(evaluations) > 1:
        first, last = evaluations[0], evaluations[-1]
        before, after = (held_out_episodes(line) for line in (first, last))
        measure = "accuracy" if {episode["reward"] for episode in before + after} <= {0, 1} else "reward"
        headline = f"{held_out_reward(first)} before, {held_out_reward(last)} after step {last['step']}"
        yield Paragraph(f"Held-out {measure} on {len(after)} tasks: {headline}", headline=True)
        if pairs := list(zip(before, after, strict=False)):
            old, new = max(pairs, key=lambda pair: (pair[1]["reward"] or 0) - (pair[0]["reward"] or 0))
            question = as_messages(old["prompt"])[-1]["content"]
            gained = (new["reward"] or 0) > (old["reward"] or 0)
            title = "The task that gained most" if gained else "No task gained. For example"
            yield Paragraph(
                f"{title}: {_shortened(question)}\n"
                f"  Before ({_verdict(old)}): {_shortened(old['reply'])}\n"
                f"  After ({_verdict(new)}): {_shortened(new['reply'])}"
            )
    elif len(rewards := [line["reward/mean"] for line in lines if "reward/mean" in line]) > 1:
        count = min(_STEPS_COMPARED, len(rewards) // 2)
        steps = f"{count} steps" if count > 1 else "step"
        ends = f"{fmean(rewards[:count]):.3f} in the first {steps}, {fmean(rewards[-count:]):.3f} in the last {steps}"
        yield Paragraph(f"Training reward: {ends}", headline=True)
    elif len(fits := [line for line in lines if "val/loss" in line]) > 1:
        names = [name for name in ("val/loss", "val/accuracy") if name in fits[0]]
        changes = ", ".join(f"{name[4:]} {fits[0][name]:.3f} to {fits[-1][name]:.3f}" for name in names)
        yield Paragraph(f"Held out: {changes} after step {fits[-1]['step']}", headline=True)


def held_out_reward(line: Metrics) -> str:
    unscored = f" ({count:.0f} with no reward, counted as the worst)" if (count := line.get("val/unscored")) else ""
    return f"{line['val/reward']:.3f}{unscored}"


def _verdict(episode: dict[str, Any]) -> str:
    reward = episode["reward"]
    said = "no reward" if reward is None else f"reward {reward:.3g}" if abs(reward) < 10 else f"reward {reward:g}"
    return f"{said}, cut off" if episode["stop"] in CUT_OFF else said


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
