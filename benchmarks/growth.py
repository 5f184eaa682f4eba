"""How a step's time and memory grow with the work: python benchmarks/growth.py [CASE ...]

Each case changes one thing in a small step, of 2 prompts of 100 tokens x 8 replies of 16. The second step is timed.
"Estimate" is that of `etude check`, and "first step" runs from the command until that step begins.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

from step import RANK, write_prompts
from watching import MODEL, etude, watch

from etude.runs.folder import RunFolder

CASES = {
    "base": {},
    "prompts x10": {"data.rollout_batch_size": 20},
    "prompt length x10": {"prompt": 1000},
    "reply length x10": {"rollout.max_new_tokens": 160},
    "unequal replies": {"rollout.max_new_tokens": 160, "rollout.stop": '"\\n"'},
    "360M": {"model.path": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "full tuning": {"tuner": "full"},
    "full tuning, 2 shards": {"tuner": "full", "run.processes": 2, "run.shard": "true"},
    "bfloat16": {"model.dtype": "bfloat16"},
    "200 steps": {
        "run.steps": 200,
        "data.rollout_batch_size": 1,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 4,
        "prompt": 50,
    },
}
BASE = {
    **{
        "model.path": MODEL,
        "tuner": json.dumps({"rank": RANK}),
        "optim.lr": 1e-6,
        "run.steps": 2,
        "run.save_every": 50,
    },
    **{"data.rollout_batch_size": 2, "data.max_prompt_length": 2048, "rollout.max_new_tokens": 16, "prompt": 100},
    "reward": f"{Path(__file__).resolve().with_name('step.py')}:noise",
}


def measure(name, folder):
    settings, run, begun = BASE | CASES[name], RunFolder(folder / "run"), []
    write_prompts(folder / "rows.jsonl", 40, settings.pop("prompt"), None)
    settings |= {"data.train_files": folder / "rows.jsonl", "run.dir": run.path}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    started = time.perf_counter()
    watched = watch(
        etude("train", *arguments), poll=lambda: begun or not run.status() or begun.append(time.perf_counter())
    )
    estimate = re.search(r"Memory: about ([\d.]+)", watch(etude("check", *arguments)).output)[1]
    line, early = run.metrics()[-1], max(watched.resident_gb[: len(watched.resident_gb) // 4])
    peak = f"{watched.peak_gb:.2f}" + (f" ({early:.2f} in the first quarter)" if settings["run.steps"] > 2 else "")
    times = (f"{line[f'time/{part}']:.1f}" for part in ("rollout", "update"))
    return [
        name,
        f"{line['tokens/prompt']:,} + {line['tokens/completion']:,}",
        *times,
        peak,
        estimate,
        f"{begun[0] - started:.0f}",
    ]


print(
    "| Case | Prompt + reply tokens | Sampling, s | Update, s | Peak GB | Estimate | First step, s |\n"
    + "|---" * 7
    + "|"
)
for case in sys.argv[1:] or CASES:
    with tempfile.TemporaryDirectory() as scratch:
        print(f"| {' | '.join(measure(case, Path(scratch)))} |", flush=True)
