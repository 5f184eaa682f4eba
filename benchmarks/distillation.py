"""Distils a run of the quickstart into the 135M model, beside GRPO for the same training time.

    python benchmarks/distillation.py TEACHER_RUN OUT [--seeds 2 3 4 5 6] [--steps 40] [--alone]

A student samples 2 replies to each task, where the quickstart samples 8. The output is a Markdown table.
"""

import argparse
from pathlib import Path

import etude
from etude.config.loading import load_config

Lines = list[dict[str, float]]


def seconds_of(lines: Lines) -> float:
    return sum(line.get("time/step", 0) for line in lines)


def distil(run: Path, teacher: Path, seed: int, steps: int) -> Lines:
    settings = ["algorithm=distill", f"algorithm.teacher={teacher}", "rollout.group_size=2", f"run.steps={steps}"]
    common = [f"run.dir={run}", f"run.seed={seed}", f"run.eval_every={steps}"]
    return etude.train(load_config("quickstart", [*settings, *common])).metrics


def grpo(run: Path, seed: int, seconds: float) -> Lines:
    """Trains until the time has passed, and then for one more step, which is evaluated."""
    common, lines = [f"run.dir={run}", f"run.seed={seed}", "run.eval_every=1000"], []

    def stop_in_time(event) -> None:
        lines.append(event.metrics)
        if seconds_of(lines) >= seconds:
            event.stop()

    stopped = etude.train(load_config("quickstart", [*common, "run.steps=1000"]), callbacks=[stop_in_time])
    return etude.train(load_config("quickstart", [*common, f"run.steps={stopped.step + 1}"])).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("teacher", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the students' runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--alone", action="store_true", help="leave out GRPO")
    asked, rows = parser.parse_args(), []
    for seed in asked.seeds:
        runs = {"distill": distil(asked.out / f"distill-{seed}", asked.teacher, seed, asked.steps)}
        if not asked.alone:
            runs["grpo"] = grpo(asked.out / f"grpo-{seed}", seed, seconds_of(runs["distill"]))
        for kind, lines in runs.items():
            last = lines[-1]
            rows.append(f"| {kind} | {seed} | {last['step']} | {seconds_of(lines):.0f} | {last['val/reward']:.3f} |")
    print("| Run | Seed | Steps | Training, s | Score |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
