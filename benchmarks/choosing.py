"""Does choosing tasks save time? Adaptive against uniform levels, and row selection against shuffling.

    python benchmarks/choosing.py OUT_DIR [levels] [rows] [--seeds 0 1 2] [--seconds 240]

The real model learns to reverse a list of 2 to 11 letters. The two arms of a comparison run at once, on one thread
each, for the same training time, and are scored on the same held-out lists of every length. Runs that are already in
OUT_DIR are kept. The output is a Markdown table, and OUT_DIR/choosing.png.
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from watching import MODEL, etude, watch

from etude import Task

TARGET = 0.3
LEVELS, ROWS, HELD_OUT = 10, 100, 100
HERE = Path(__file__).resolve()
GENERATOR = f"data.generator={{path: '{HERE}:reversing', levels: {LEVELS}}}"
ARMS = {
    "levels": {"adaptive": [GENERATOR], "uniform": [GENERATOR, "data.generator.curriculum=uniform"]},
    "rows": {"selected": ["data.selection=informative"], "shuffled": []},
}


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


def summarise(lines: list[dict[str, float]], seconds: float) -> str:
    within = [line for line in lines if line["seconds"] <= seconds]
    scored = [line for line in within if "val/reward" in line]
    reached = next((f"{line['seconds']:.0f}" for line in scored if line["val/reward"] >= TARGET), "never")
    late = fmean(line["groups/informative"] for line in within if line["seconds"] > seconds * 2 / 3)
    before, after = scored[0]["val/reward"], scored[-1]["val/reward"]
    return f"{within[-1]['step']} | {before:.2f} | {after:.2f} | {reached} | {late:.2f}"


def draw(runs: dict[tuple[str, str, int], list[dict[str, float]]], file: Path) -> None:
    from matplotlib.figure import Figure

    comparisons = list(dict.fromkeys(comparison for comparison, _, _ in runs))
    figure = Figure(figsize=(4.5 * len(comparisons), 3.2), layout="constrained")
    for axes, comparison in zip(figure.subplots(1, len(comparisons), squeeze=False)[0], comparisons, strict=True):
        for colour, arm in zip(("C0", "C1"), ARMS[comparison], strict=True):
            for index, lines in enumerate(lines for key, lines in runs.items() if key[:2] == (comparison, arm)):
                points = [(line["seconds"], line["val/reward"]) for line in lines if "val/reward" in line]
                axes.plot(*zip(*points, strict=True), color=colour, label=None if index else arm)
        axes.axhline(TARGET, color="grey", linestyle=":")
        axes.set(title=comparison, xlabel="seconds of training", ylabel="held-out accuracy")
        axes.legend()
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("comparisons", nargs="*", default=list(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=240)
    asked = parser.parse_args()
    asked.out.mkdir(parents=True, exist_ok=True)
    held_out, rows = (
        write_rows(asked.out / "held-out.jsonl", HELD_OUT, 0),
        write_rows(asked.out / "rows.jsonl", ROWS, 1),
    )
    print(
        f"| Arm | Seed | Steps | Before | After | Seconds to {TARGET} | Informative in the last third |\n{'|---' * 7}|"
    )
    runs = {}
    for comparison in asked.comparisons:
        files = [f"data.val_files={held_out}", *([f"data.train_files={rows}"] if comparison == "rows" else [])]
        for seed in asked.seeds:
            folders = {arm: asked.out / f"{arm}-{seed}" for arm in ARMS[comparison]}
            with ThreadPoolExecutor() as threads:
                settings = ([*files, *own, f"run.seed={seed}"] for own in ARMS[comparison].values())
                list(threads.map(train, folders.values(), settings, [asked.seconds] * 2))
            for arm, folder in folders.items():
                runs[comparison, arm, seed] = read_metrics(folder)
                print(f"| {arm} | {seed} | {summarise(runs[comparison, arm, seed], asked.seconds)} |", flush=True)
    draw(runs, asked.out / "choosing.png")


if __name__ == "__main__":
    main()
