"""What quantised weights cost a step of the quickstart, on equal work.

    python benchmarks/quantized.py

The reward is noise and the rate is tiny, so every group is learned from and replies keep their length.
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from watching import etude, watch

SAME_WORK = (f"reward={Path(__file__).resolve().with_name('step.py')}:noise", "optim.lr=1e-6", "run.steps=4")
CASES = ("null", "nf4", "int8", "nf4 rollout.engine.merge_weights=false")

for case in CASES:
    with tempfile.TemporaryDirectory() as folder:
        settings = [*SAME_WORK, "data.generator.val_size=0", *f"model.quantize={case}".split()]
        watch(etude("train", "quickstart", *settings, f"run.dir={folder}"))
        _, *lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    means = (f"{part} {fmean(line[f'time/{part}'] for line in lines):.2f} s" for part in ("step", "rollout", "update"))
    print(f"model.quantize={case}: {', '.join(means)}", flush=True)
