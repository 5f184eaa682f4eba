"""Reply tokens a second in a GRPO step on one GPU, in Etude and optionally in TRL, on the same work.

    python benchmarks/gpu.py [math] [math-lag] [long] [math-7b] [--beside trl-vllm|trl] [--set key=value]

A step is 32 prompts x 8 replies with LoRA of rank 16, and the reward is noise, so that no group is skipped. The models
have real shapes and random weights. Steps are timed from outside, and the first, which warms up, is not counted.
The workload `tiny` tries the script itself, on any device.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from shaped_models import Shape, make_model, write_prompts
from watching import etude, watch

GROUP = 8
SHAPES = {
    "tiny": Shape(64, 128, 2, 4, 2, True, 2000),
    "1.5b": Shape(1536, 8960, 28, 12, 2, True),
    "7b": Shape(3584, 18944, 28, 28, 4, False),
}


class Workload(NamedTuple):
    shape: str
    prompt_length: int
    most_tokens: int
    mean_length: int = 300
    prompts: int = 32
    max_lag: int = 0
    least_gb: int = 0

    @property
    def steps(self) -> int:
        """With a lag, max_lag + 1 steps share their sampling, so whole cycles of those are timed."""
        return 1 + (2 * (self.max_lag + 1) if self.max_lag else 3)


WORKLOADS = {
    "math": Workload("1.5b", 70, 1024),
    "math-lag": Workload("1.5b", 70, 1024, max_lag=2),
    "long": Workload("1.5b", 2000, 256),
    "math-7b": Workload("7b", 70, 1024, least_gb=38),
    "tiny": Workload("tiny", 10, 16, mean_length=8, prompts=2),
}


def etude_settings(work: Workload, model: Path, folder: Path) -> list[str]:
    """Also writes the prompts and the reward that the settings name."""
    write_prompts(folder / "rows.jsonl", work.prompts * (work.steps + work.max_lag), work.prompt_length)
    (folder / "noise.py").write_text("import random\n\ndef reward(reply, task):\n    return random.random()\n")
    settings = {
        **{"model.path": model, "tuner.rank": 16, "tuner.alpha": 32, "optim.lr": 1e-6},
        **{"data.train_files": folder / "rows.jsonl", "data.max_prompt_length": 3072, "data.shuffle": "false"},
        **{"data.rollout_batch_size": work.prompts, "rollout.group_size": GROUP, "reward": f"{folder}/noise.py:reward"},
        **{"rollout.max_new_tokens": work.most_tokens, "rollout.max_lag": work.max_lag},
        **{"run.steps": work.steps, "run.dir": folder / "run"},
    }
    return [f"{key}={value}" for key, value in settings.items()]


def train_with_trl(work: Workload, model: Path, folder: Path, vllm: bool) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Metrics(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if length := logs.get("completions/mean_length"):
                with (folder / "run/metrics.jsonl").open("a") as metrics:
                    print(json.dumps({"tokens/completion": length * work.prompts * GROUP}), file=metrics)

    large, micro_batch = work.shape == "7b", 4 if work.prompt_length > 1000 else 8
    settings = GRPOConfig(
        output_dir=str(folder / "run"),
        bf16=work.shape != "tiny",
        model_init_kwargs={"dtype": "bfloat16"},
        gradient_checkpointing=large,
        per_device_train_batch_size=micro_batch,
        generation_batch_size=work.prompts * GROUP,
        gradient_accumulation_steps=work.prompts * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=work.most_tokens,
        use_vllm=vllm,
        vllm_mode="colocate",
        vllm_max_model_length=4096,
        vllm_gpu_memory_utilization=0.4 if large else 0.25,
        max_steps=work.steps,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    GRPOTrainer(
        str(model),
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        train_dataset=Dataset.from_list(list(map(json.loads, (folder / "rows.jsonl").read_text().splitlines()))),
        callbacks=[Metrics()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        args=settings,
    ).train()


def measure(command: list[str], folder: Path) -> list[str]:
    """Runs a trainer, and returns its cells of the table."""
    metrics, ends = folder / "run/metrics.jsonl", []

    def note_finished_steps() -> None:
        finished = metrics.read_text().count("\n") if metrics.exists() else 0
        ends.extend([time.perf_counter()] * (finished - len(ends)))

    watched = watch(command, {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}, note_finished_steps, every=0.02)
    print(*(f"{line}\n" for line in watched.output.splitlines() if "slower" in line), sep="", end="", file=sys.stderr)
    lines = list(map(json.loads, metrics.read_text().splitlines()))[1:]
    seconds, tokens = (ends[-1] - ends[0]) / len(lines), fmean(line["tokens/completion"] for line in lines)
    cells = [f"{tokens / seconds:,.0f}", f"{seconds:.2f}"]
    for name, summary in (("time/rollout", fmean), ("time/update", fmean), ("memory/peak_gb", max)):
        cells.append(f"{summary(line[name] for line in lines):.2f}" if name in lines[0] else "")
    return cells


def card_gb() -> float:
    """Asks in a process of its own, so that this one takes none of the card's memory."""
    question = "import torch; print(torch.cuda.is_available() and torch.cuda.mem_get_info()[1] or 0)"
    return int(subprocess.check_output([sys.executable, "-c", question])) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:-1], help=", ".join(WORKLOADS))
    parser.add_argument("--beside", action="append", default=[], choices=["trl", "trl-vllm"])
    parser.add_argument("--set", action="append", default=[], help="a setting of Etude's, as key=value")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if unknown := set(asked.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if asked.worker:
        (job, model, folder), work = asked.worker, WORKLOADS[asked.workloads[0]]
        if job == "model":
            return make_model(SHAPES[work.shape], work.mean_length, Path(model))
        return train_with_trl(work, Path(model), Path(folder), vllm=job == "trl-vllm")
    if not (gigabytes := card_gb()) and asked.workloads != ["tiny"]:
        sys.exit("This needs a GPU, and torch finds none.")
    print("| Workload | Trainer | Tokens a second | Step, s | Sampling, s | Update, s | Peak GB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in asked.workloads:
            work, worker = WORKLOADS[name], [sys.executable, __file__, name, "--worker"]
            if gigabytes < work.least_gb:
                print(f"| {name} | skipped: it needs {work.least_gb} GB |")
                continue
            if not (model := Path(scratch, work.shape)).exists():
                watch([*worker, "model", str(model), scratch])
            for trainer in ["etude", *([] if work.max_lag else asked.beside)]:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                ours = etude("train", *etude_settings(work, model, folder), *asked.set)
                cells = measure(ours if trainer == "etude" else [*worker, trainer, str(model), str(folder)], folder)
                print(f"| {' | '.join([name, trainer, *cells])} |", flush=True)
    return None


if __name__ == "__main__":
    main()
