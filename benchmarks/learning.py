"""The quickstart on the real model, once for each set of overrides: what it learns, and what that costs.

    python benchmarks/learning.py run.seed=0 run.seed=1 "tuner=reft tuner.intervention=direft"

With no arguments, each tuner runs at its defaults. The output is a Markdown table.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from statistics import median

from watching import etude, watch

TUNERS = ("lora", "lora_ga", "adalora", "vera", "boft", "fourierft", "reft", "lisa", "llama_pro", "full")


def measure(overrides: str, folder: Path) -> list[str]:
    watched = watch(etude("train", "quickstart", *overrides.split(), f"run.dir={folder}"))
    start, *steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    trainable = re.search(r"trains ([\d,]+) of", watched.output)
    assert trainable is not None
    return [
        overrides,
        f"{steps[0]['lr']:.1g} to {steps[-1]['lr']:.1g}",
        trainable[1],
        f"{median(line['time/step'] for line in steps):.1f}",
        f"{watched.seconds:.0f}",
        f"{watched.peak_gb:.1f}",
        f"{start['val/reward']:.2f}",
        f"{steps[-1]['val/reward']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="*", default=[f"tuner={kind}" for kind in TUNERS])
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs in")
    asked = parser.parse_args()
    print("| Settings | Rate | Trainable | Median step, s | Whole run, s | Peak GB | Before | After |")
    print("|---" * 8 + "|")
    for overrides in asked.runs:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (asked.keep or Path(scratch)) / re.sub(r"[^\w.=-]+", "_", overrides)
            print(f"| {' | '.join(measure(overrides, folder))} |", flush=True)


if __name__ == "__main__":
    main()
