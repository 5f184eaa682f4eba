"""Distils the quickstart's run into its own base, from a quarter of the replies, beside GRPO on as few.

    python benchmarks/distillation.py runs/quickstart OUT [--seeds 0 1 2]

The teacher is trained first if its folder holds no run. The output is a Markdown table.
"""

import argparse
from pathlib import Path

import etude
from etude.config.loading import load_config


def row(name: str, run: Path, overrides: list[str]) -> str:
    config = load_config("quickstart", [*overrides, f"run.dir={run}"])
    start, *steps = etude.train(config).metrics
    replies = len(steps) * config.data.rollout_batch_size * config.rollout.group_size
    seconds = sum(line["time/step"] for line in steps)
    return f"| {name} | {replies:,} | {seconds:.0f} | {start['val/reward']:.3f} | {steps[-1]['val/reward']:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("teacher", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the students' runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the teacher's is 0")
    asked = parser.parse_args()
    rows = [row("the teacher, by GRPO", asked.teacher, [])]
    for kind, settings in (("distill", [f"algorithm.teacher={asked.teacher}"]), ("grpo", [])):
        for seed in asked.seeds:
            overrides = [f"algorithm.kind={kind}", *settings, "rollout.group_size=2", f"run.seed={seed}"]
            rows.append(row(f"{kind}, seed {seed}", asked.out / f"{kind}-{seed}", overrides))
    print("| Run | Replies | Training, s | Before | After |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
