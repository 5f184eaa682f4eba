"""One step in Etude and in TRL, on the same generated prompts.

    python benchmarks/step.py [short] [long] [vision] [dpo] [--steps 3] [--only etude|trl] [--model MODEL] [--prompts 4]

A GRPO step is 4 prompts x 8 replies, with no KL. The reward is noise, so that no group is skipped. A DPO step is 4
pairs. Both trainers use LoRA of rank 16, and the precision that is faster on this machine. The first step warms up,
and is not counted. With `--steps 1` it is, by each trainer's own clock, which leaves out loading.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from watching import MODEL, VISION_MODEL, etude, watch

PROMPTS, REPLIES, RANK = 4, 8, 16
# The tokens of a prompt, and the limit of a reply.
LENGTHS = {"short": (100, 128), "long": (850, 32), "vision": (82, 16), "dpo": (850, 64)}
ONE_TILE = 512 * 512
# What `etude train` sets for itself. Without it, TRL loses much of its step to page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_TOP_PAD_": str(2**28)}


class Timed(NamedTuple):
    seconds: float
    peak_gb: float
    tokens: float


def noise(completions: list[object], **_: object) -> list[float]:
    return [random.random() for _ in completions]


def write_prompts(file: Path, count: int, length: int, reply_length: int | None, model: str = MODEL) -> None:
    """Lists of word problems, which draw long replies. No two share more than the chat template's opening."""
    from transformers import AutoTokenizer

    from etude.data.generators.families.word_problems import word_problem

    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)

    def chat(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"{text}\n\nSolve each problem above. Explain every step in detail."}]

    def problems(tokens: int) -> str:
        text = "\n".join(str(word_problem(0, rng).prompt) for _ in range(max(length, tokens) // 10))
        return str(tokenizer.decode(tokenizer.encode(text)[:tokens]))

    room = length - len(tokenizer.apply_chat_template(chat(""), add_generation_prompt=True)["input_ids"])
    with file.open("w") as rows:
        for _ in range(count):
            row = {"prompt": chat(problems(room))}
            for side in ("chosen", "rejected") if reply_length else ():
                row[side] = [{"role": "assistant", "content": problems((reply_length or 0) - 1)}]
            print(json.dumps(row), file=rows)


def write_picture_prompts(file: Path, count: int) -> None:
    """Each has a picture of its own, so that nothing is kept from one step for the next."""
    from etude.data.generators.families.shapes import shapes_task

    with file.open("w") as rows:
        for seed in range(count):
            task, picture = shapes_task(seed, 0), file.with_name(f"{seed}.png")
            task.images[0].save(picture)
            print(
                json.dumps({"prompt": [{"role": "user", "content": task.prompt}], "images": [str(picture)]}), file=rows
            )


def run_trl(folder: Path, workload: str, steps: int, model: str, prompts: int) -> None:
    """In the fastest set-up found for it: small micro-batches, and no activation checkpointing."""
    import datasets
    import peft
    import transformers
    import trl

    from etude.model.backend import choose_backend

    backend, vision = choose_backend(), workload == "vision"
    # PEFT merges all the experts' updates again in every pass, so a mixture does better with fewer passes.
    mixture = hasattr(transformers.AutoConfig.from_pretrained(model), "num_experts_per_tok")
    micro_batch = 4 if vision or mixture else 2

    def logged_noise(completions: list[object], completion_ids: list[list[int]], **_: object) -> list[float]:
        lengths.append(sum(map(len, completion_ids)))
        return noise(completions)

    class Trainer(trl.DPOTrainer if workload == "dpo" else trl.GRPOTrainer):
        def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
            if "loss" in logs:
                line = {"time/step": time.perf_counter() - starts[-1]}
                with (folder / "trl/metrics.jsonl").open("a") as lines:
                    print(json.dumps(line | ({"tokens/completion": lengths[-1]} if lengths else {})), file=lines)

        def training_step(self, *arguments: object, **options: object) -> object:
            starts.extend([time.perf_counter()] * (len(starts) == self.state.global_step))
            return super().training_step(*arguments, **options)

    lengths: list[int] = []
    starts: list[float] = []
    configure = partial(trl.DPOConfig, per_device_train_batch_size=1, gradient_accumulation_steps=prompts)
    if workload != "dpo":
        configure = partial(
            trl.GRPOConfig,
            num_generations=REPLIES,
            max_completion_length=LENGTHS[workload][1],
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=prompts * REPLIES // micro_batch,
            shuffle_dataset=False,
        )
    settings = configure(
        str(folder / "trl"),
        model_init_kwargs={"dtype": backend.dtype_name},
        bf16=backend.dtype_name == "bfloat16",
        use_cpu=backend.device.type == "cpu",
        gradient_checkpointing=False,
        learning_rate=1e-6,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines())))
    adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=r".*text_model.*_proj" if vision else "all-linear")
    if mixture:  # the weights that Etude's LoRA adapts
        targets = {"target_modules": [f"{name}_proj" for name in "qkvo"]}
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        adapter = peft.LoraConfig(r=RANK, lora_alpha=32, **targets)
    if vision:
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
        processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False)
        Trainer(VISION_MODEL, logged_noise, settings, rows, processing_class=processor, peft_config=adapter).train()
    elif workload == "dpo":
        Trainer(model, args=settings, train_dataset=rows, peft_config=adapter).train()
    else:
        Trainer(model, logged_noise, settings, rows, peft_config=adapter).train()


def commands(folder: Path, workload: str, steps: int, model: str, prompts: int) -> dict[str, list[str]]:
    vision = workload == "vision"
    return {
        "etude": etude(
            "train",
            *([f"model.path={VISION_MODEL}", f"data.max_pixels={ONE_TILE}"] if vision else [f"model.path={model}"]),
            *(f"tuner.rank={RANK}", "optim.lr=1e-6", f"reward={Path(__file__).resolve()}:noise"),
            *(f"data.train_files={folder}/prompts.jsonl", f"data.rollout_batch_size={prompts}", "data.shuffle=false"),
            *(f"rollout.group_size={REPLIES}", f"rollout.max_new_tokens={LENGTHS[workload][1]}"),
            f"algorithm.kind={'dpo' if workload == 'dpo' else 'grpo'}",
            *(f"run.steps={steps}", f"run.dir={folder}/etude"),
        ),
        "trl": [
            sys.executable,
            __file__,
            workload,
            f"--steps={steps}",
            f"--be-trl-in={folder}",
            f"--model={model}",
            f"--prompts={prompts}",
        ],
    }


def time_steps(name: str, command: list[str], metrics: Path) -> Timed:
    """By when each step's line appears, so that neither trainer is taken at its word unless there is one step."""
    seen: list[tuple[float, dict[str, float]]] = []

    def note_new_lines() -> None:
        whole = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        seen.extend((time.perf_counter(), json.loads(line)) for line in whole[len(seen) :])

    watched = watch(command, KEEP_FREED_MEMORY if name == "trl" else None, note_new_lines)
    seconds = (seen[-1][0] - seen[0][0]) / (len(seen) - 1) if seen[1:] else seen[0][1]["time/step"]
    tokens, sampling = (
        fmean(line.get(key, 0) for _, line in seen[1:] or seen) for key in ("tokens/completion", "time/rollout")
    )
    counted = f"{tokens:,.0f} reply tokens, " if tokens else ""
    split = f", {sampling:.1f} s of it sampling" if sampling else ""
    print(f"  {name:5} {seconds:6.1f} s a step{split}, {counted}{watched.peak_gb:.2f} GB", flush=True)
    return Timed(seconds, watched.peak_gb, tokens)


def matrix_rate() -> float:
    """The best that torch does on a layer's product, in operations a second."""
    import torch

    from etude.model.backend import choose_backend

    left, right = (torch.randn(shape).to(choose_backend("cpu").dtype) for shape in ((1024, 1536), (1536, 576)))
    return 2 * 1024 * 1536 * 576 / min(timeit.repeat(lambda: left @ right, number=10, repeat=20)) * 10


def operations(prompt: int, reply_tokens: float) -> float:
    """Of SmolLM2-135M's matrix products and attention in a GRPO step, with each prompt computed once a pass."""
    layers, width, body, head = 30, 576, 106_168_320, 28_311_552
    rows, reply = PROMPTS * prompt + reply_tokens, reply_tokens / PROMPTS / REPLIES
    attention = 4 * layers * width * (PROMPTS * prompt**2 / 2 + reply_tokens * (prompt + reply / 2))
    # Sampling and the update's forward pass; then backwards, where frozen weights need no gradient of their own.
    return 3 * 2 * (rows * body + reply_tokens * head) + (2 + 2.5) * attention


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="short|long|vision|dpo", default=list(LENGTHS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", choices=["etude", "trl"])
    parser.add_argument("--model", default=MODEL, help="for the workloads that have no images")
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    parser.add_argument("--be-trl-in", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if min(asked.steps, asked.prompts) < 1 or not LENGTHS.keys() >= set(asked.workloads):
        parser.error("the workloads are short, long, vision and dpo, and a step and a prompt are needed")
    if asked.be_trl_in:
        run_trl(asked.be_trl_in, asked.workloads[0], asked.steps, asked.model, asked.prompts)
        return
    for workload in asked.workloads:
        print("{}: prompts of {} tokens, replies of up to {}".format(workload, *LENGTHS[workload]), flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if workload == "vision":
                write_picture_prompts(folder / "prompts.jsonl", asked.prompts * asked.steps)
            else:
                length, reply = LENGTHS[workload]
                write_prompts(
                    folder / "prompts.jsonl",
                    asked.prompts * asked.steps,
                    length,
                    reply if workload == "dpo" else None,
                    asked.model,
                )
            timed = {
                name: time_steps(name, command, folder / name / "metrics.jsonl")
                for name, command in commands(folder, workload, asked.steps, asked.model, asked.prompts).items()
                if asked.only in (None, name)
            }
        if not asked.only:
            speed, memory = timed["trl"].seconds / timed["etude"].seconds, timed["etude"].peak_gb / timed["trl"].peak_gb
            print(f"  Etude runs at {speed:.1f} times TRL's speed, in {memory:.2f} of its memory")
        if "etude" in timed and workload in ("short", "long") and (asked.model, asked.prompts) == (MODEL, PROMPTS):
            rate, work = matrix_rate(), operations(LENGTHS[workload][0], timed["etude"].tokens)
            share = work / rate / timed["etude"].seconds
            print(
                f"  Its {work / 1e12:.2f} TFLOP go at {share:.0%} of torch's best, {rate / 1e9:.0f} GFLOP/s", flush=True
            )


if __name__ == "__main__":
    main()
