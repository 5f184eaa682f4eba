"""Does choosing or making tasks save time over a fixed set of them?

    python benchmarks/choosing.py OUT_DIR [--arms fixed adaptive] [--seeds 2 3 4 5 6] [--seconds 120]

The real model learns to reverse a list of 2 to 11 letters. Each arm trains for the same time on one thread, and is
scored on the same held-out lists of every length. Runs that are already in OUT_DIR are kept. The output is a Markdown
table, and OUT_DIR/choosing.png.
"""

import argparse
import json
import random
from pathlib import Path

from watching import MODEL, etude, watch

from etude import Task

LEVELS, ROWS, HELD_OUT = 10, 100, 100
HERE = Path(__file__).resolve()
GENERATOR = f"data.generator={{path: '{HERE}:reversing', levels: {LEVELS}}}"
ARMS = {
    "fixed": ["data.train_files=ROWS"],
    "selected": ["data.train_files=ROWS", "data.selection=informative"],
    "adaptive": [GENERATOR],
}
Curve = list[tuple[float, float]]


def reversing(level: int, rng: random.Random) -> Task:
    letters = rng.sample("bcdefghjklmnpqrstuvwxyz", level + 2)
    return Task(f"Reversed, o a i is i a o.\nReversed, {' '.join(letters)} is", " ".join(reversed(letters)))


def reversed_exactly(reply: str, task: Task) -> float:
    return float(reply.strip(" .\n") == task.answer)


def write_rows(file: Path, count: int, seed: int) -> Path:
    rng = random.Random(seed)
    tasks = (reversing(index % LEVELS, rng) for index in range(count))
    file.write_text("".join(json.dumps({"prompt": task.prompt, "answer": task.answer}) + "\n" for task in tasks))
    return file


def read_metrics(run: Path) -> list[dict[str, float]]:
    """Each line gains `seconds`, the training time so far, in which evaluation is not counted."""
    file, seconds = run / "metrics.jsonl", 0.0
    lines = list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []
    return [line | {"seconds": (seconds := seconds + line.get("time/step", 0))} for line in lines]


def train(run: Path, settings: list[str], seconds: float) -> None:
    def is_over() -> bool:
        return any(line["seconds"] >= seconds for line in read_metrics(run))

    common = [f"model.path={MODEL}", "data.chat_template=off", f"reward={HERE}:reversed_exactly", "rollout.stop=."]
    common += [f"rollout.max_new_tokens={LEVELS + 2}", "run.steps=100000", "run.eval_every=10", f"run.dir={run}"]
    if not is_over():
        watch(
            etude("train", *common, *settings), {"OMP_NUM_THREADS": "1"}, lambda: is_over() and (run / "STOP").touch()
        )


def curve_of(run: Path, seconds: float) -> Curve:
    """Returns the training time and the held-out accuracy at each evaluation within `seconds`."""
    scored = (line for line in read_metrics(run) if "val/reward" in line and line["seconds"] <= seconds)
    return [(line["seconds"], line["val/reward"]) for line in scored]


def summarise(curve: Curve, fixed: Curve) -> str:
    if len(fixed) < 2:
        raise SystemExit("The fixed set's run ended before its first evaluation. Give it more --seconds.")
    reached = next((f"{seconds / fixed[-1][0]:.2f}" for seconds, score in curve if score >= fixed[-1][1]), "never")
    return f"{curve[-1][1]:.2f} | {reached}"


def draw(curves: dict[tuple[str, int], Curve], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes, lines = figure.subplots(), {}
    for (arm, _), curve in curves.items():
        (lines[arm],) = axes.plot(*zip(*curve, strict=True), color=f"C{list(ARMS).index(arm)}")
    axes.set(xlabel="seconds of training", ylabel="held-out accuracy")
    axes.legend(lines.values(), lines)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="`fixed` is always run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--seconds", type=float, default=120)
    asked = parser.parse_args()
    asked.out.mkdir(parents=True, exist_ok=True)
    held_out = write_rows(asked.out / "held-out.jsonl", HELD_OUT, 0)
    rows = write_rows(asked.out / "rows.jsonl", ROWS, 1)
    print(f"| Arm | Seed | Final accuracy | Time to the fixed set's final accuracy, as a share of its |\n{'|---' * 4}|")
    curves = {}
    for seed in asked.seeds:
        for arm in dict.fromkeys(["fixed", *asked.arms]):
            run, own = asked.out / f"{arm}-{seed}", [setting.replace("=ROWS", f"={rows}") for setting in ARMS[arm]]
            train(run, [*own, f"data.val_files={held_out}", f"run.seed={seed}"], asked.seconds)
            curves[arm, seed] = curve_of(run, asked.seconds)
            print(f"| {arm} | {seed} | {summarise(curves[arm, seed], curves['fixed', seed])} |", flush=True)
    draw(curves, asked.out / "choosing.png")


if __name__ == "__main__":
    main()
