"""A learning curve for each algorithm, on a real model.

    python examples/chain.py OUT_DIR && python benchmarks/algorithms.py OUT_DIR

The online algorithms run the recipe `sentiment` with groups of 4. The preference algorithms start from the example's
SFT run, on its pairs. Two run at once, on one thread each, and finished runs are kept. The output is a Markdown table,
and OUT_DIR/algorithms.png.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from watching import etude, watch

from etude.config.algorithm import PRESETS

STEPS, COMPARED = 16, 4
PREFERENCES = ("dpo", "simpo", "orpo", "kto")
POSITIVE = "reward/is_positive"

Lines = list[dict[str, float]]


def settings(kind: str, out: Path) -> list[str]:
    if kind in PREFERENCES:
        return [str(out / "reward_model"), f"algorithm={kind}", f"run.dir={out / kind}"]
    # Every reply here runs to the limit, so the length penalty would only lower all rewards alike.
    algorithm = {"kind": kind, "kl_coef": 0.02, "minibatches": 2, "length_penalty": 0}
    sizes = ["rollout.group_size=4", "data.rollout_batch_size=8", "data.generator.val_size=0", f"run.steps={STEPS}"]
    return ["sentiment", f"algorithm={json.dumps(algorithm)}", *sizes, f"run.dir={out}/sentiment-{kind}"]


def read(run: Path) -> Lines:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def draw(panels: list[tuple[str, str, Lines]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, (kind, metric, lines) in zip(figure.subplots(3, 5).flat, panels, strict=True):
        axes.plot(*zip(*((line["step"], line[metric]) for line in lines if metric in line), strict=True))
        axes.set(title=kind, ylabel=metric, xlabel="step", ylim=(0, None if metric.endswith("loss") else 1.03))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out.absolute()
    commands = [etude("train", *settings(kind, out)) for kind in (*PRESETS, *PREFERENCES)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda command: watch(command, {"OMP_NUM_THREADS": "1"}), commands))
    panels = [(kind, POSITIVE, read(out / f"sentiment-{kind}")) for kind in PRESETS]
    panels += [(kind, "val/loss", read(out / kind)) for kind in ("sft", *PREFERENCES, "reward_model")]
    print(
        "| Algorithm | Measure | At the start | At the end | KL a token, or held-out accuracy |\n|---|---|---|---|---|"
    )
    for kind, metric, lines in panels:
        if metric == POSITIVE:
            start, end = lines[0][metric], fmean(line[metric] for line in lines[-COMPARED:])
            beside = f"{fmean(line['kl'] for line in lines[-COMPARED:]):.2f}"
        else:
            start, end = lines[0][metric], lines[-1][metric]
            beside = " to ".join(f"{line['val/accuracy']:.2f}" for line in (lines[0], lines[-1]) if kind != "sft")
        print(f"| `{kind}` | `{metric}` | {start:.2f} | {end:.2f} | {beside} |")
    draw(panels, out / "algorithms.png")


if __name__ == "__main__":
    main()
