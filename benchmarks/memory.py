"""Peak memory on a CPU beside the estimate of `etude check`, and the table of what fits a card.

    python benchmarks/memory.py FOLDER [7b] [1.5b] [long] [32k] [full] [sharded] [fits]

The models have real shapes and random weights, and are kept in FOLDER. A step is 2 prompts of 70 tokens x 8 replies,
with LoRA of rank 16 and a reward that is noise. A peak is the resident memory of the command and its children.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import psutil
from shaped_models import Shape, make_model, make_tokenizer, write_prompts
from watching import etude, watch

SHAPES = {
    "135m": Shape(576, 1536, 30, 9, 3, True, 49152),
    "0.5b": Shape(896, 4864, 24, 14, 2, True),
    "1.5b": Shape(1536, 8960, 28, 12, 2, True),
    "7b": Shape(3584, 18944, 28, 28, 4, False),
    "14b": Shape(5120, 13824, 48, 40, 8, False),
    "32b": Shape(5120, 27648, 64, 40, 8, False),
}
NF4, ONE_COPY = {"model.quantize": "nf4"}, {"rollout.engine.merge_weights": "false"}
FULL = {"tuner": "full"}
STEPS = {
    "7b": [("7b", NF4)],
    "1.5b": [("1.5b", {}), ("1.5b", ONE_COPY), ("1.5b", {"model.quantize": "int8"}), ("1.5b", NF4)],
    "long": [("0.5b", {"replies": lengths}) for lengths in ([500], [5000], [1500, 5000])],
    "32k": [("135m", {"replies": [32000]})],
    "full": [("0.5b", FULL), ("0.5b", FULL | {"optim.optimizer": "adamw_8bit"})],
}
SETUPS = {"LoRA": {}, "LoRA, nf4": NF4, "full, 8-bit Adam": FULL | {"optim.optimizer": "adamw_8bit"}}
CARDS, LENGTHS = (8, 16, 24, 80), (32768, 16384, 8192, 4096, 2048, 1024)


def model_of(name: str, folder: Path) -> Path:
    if not (folder / name / "tokenizer.json").exists():
        watch([sys.executable, __file__, str(folder), f"--make={name}"])
    return folder / name


def write_model(shape: Shape, folder: Path) -> None:
    """Writes one random layer again and again, in a file each, so that no more than that is ever in memory."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig

    make_model(shape._replace(num_hidden_layers=1), 300, folder)
    tensors = load_file(first := (folder / "model.safetensors").rename(folder / "model-0.safetensors"))
    files = dict.fromkeys(tensors, first.name)
    for index in range(1, shape.num_hidden_layers):
        layer = {name.replace(".0.", f".{index}."): one for name, one in tensors.items() if ".layers.0." in name}
        save_file(layer, folder / f"model-{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(layer, f"model-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    end = AutoConfig.from_pretrained(folder).eos_token_id
    AutoConfig.for_model("qwen2", **shape._asdict(), eos_token_id=end, dtype="bfloat16").save_pretrained(folder)


def settings_of(model: Path, changes: dict, scratch: Path) -> list[str]:
    """With `replies`, the step is the update alone: SFT on rows whose replies have so many tokens."""
    changes, rows = dict(changes), scratch / "rows.jsonl"
    write_prompts(rows, 4, 70)
    (scratch / "noise.py").write_text("import random\n\ndef reward(reply, task):\n    return random.random()\n")
    work = {"reward": json.dumps({"path": f"{scratch}/noise.py:reward", "in_process": True})}
    work |= {"rollout.max_new_tokens": 32, "data.rollout_batch_size": 2, "run.steps": 2}
    if lengths := changes.pop("replies", None):
        rows.write_text("".join(json.dumps({"prompt": f"{n}?", "completion": "x" * (n - 1)}) + "\n" for n in lengths))
        work = {"algorithm": "sft", "data.max_reply_length": max(lengths), "data.rollout_batch_size": len(lengths)}
        work["run.steps"] = 1
    usual = {"model.path": model, "model.device": "cpu", "tuner": '{"rank": 16}', "optim.lr": 1e-6}
    settings = usual | work | {"data.train_files": rows, "run.dir": scratch / "run"} | changes
    return [f"{key}={value}" for key, value in settings.items()]


def measure_step(name: str, changes: dict, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        settings = settings_of(model_of(name, folder), changes, Path(scratch))
        estimate = re.search(r"Memory: about ([\d.]+) GB .*weights ([\d.]+)", watch(etude("check", *settings)).output)
        peak = watch(etude("train", *settings), every=0.05).peak_gb
    said = " ".join(f"{key}={value}" for key, value in changes.items())
    print(f"| {name} {said} | {estimate[2]} | {peak:.2f} | {estimate[1]} |", flush=True)


def measure_loading(name: str, changes: dict, folder: Path) -> None:
    """Prints the most that any one process held before the run's first step began."""
    peaks = {}
    for count in (1, 2):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            given = changes | {"replies": [8], "run.processes": count, "run.shard": "true"}
            command = psutil.Popen(etude("train", *settings_of(model_of(name, folder), given, Path(scratch))))
            while not Path(scratch, "run/status.json").exists() and command.poll() is None:
                psutil.wait_procs([command], 0.01)
            processes = [command, *command.children(recursive=True)]
            statuses = [Path(f"/proc/{one.pid}/status").read_text() for one in processes]
            peaks[count] = max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 2**20
            for one in processes:
                one.kill()
            psutil.wait_procs(processes)
    print(f"Loading {name} {changes}: {peaks[1]:.2f} GB in one process, and {peaks[2]:.2f} GB in each of two")


def print_what_fits(folder: Path) -> None:
    """Each cell is the longest reply with which a step of 8 prompts of 512 tokens x 8 replies fits, by the estimate."""
    from transformers import AutoConfig

    from etude.api.fitting import fits
    from etude.config.loading import load_config, replace
    from etude.loading.plan import plan_memory

    print(f"| Model | Tuner | {' | '.join(f'{size} GB' for size in CARDS)} |\n" + "|---" * (2 + len(CARDS)) + "|")
    for name, shape in list(SHAPES.items())[1:]:
        AutoConfig.for_model("qwen2", **shape._asdict()).save_pretrained(path := folder / f"{name}-config")
        make_tokenizer(300).save_pretrained(path)
        usual = load_config({"model": {"path": str(path)}}, ["data.max_prompt_length=512"], needs_tasks=False)
        for setup, changes in SETUPS.items():
            configs = {length: replace(usual, changes | {"rollout.max_new_tokens": length}) for length in LENGTHS}
            longest = (next((n for n in LENGTHS if fits(plan_memory(configs[n], size))), 0) for size in CARDS)
            print(
                f"| {name.upper()} | {setup} | {' | '.join(f'{n // 1024}K (e)' if n else 'no (e)' for n in longest)} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[*STEPS, "sharded", "fits"])
    parser.add_argument("--make", choices=SHAPES, help="only write this model")
    asked = parser.parse_args()
    (folder := asked.folder.absolute()).mkdir(parents=True, exist_ok=True)
    if asked.make:
        write_model(SHAPES[asked.make], folder / asked.make)
        return
    print("| Case | Weights, GB | Peak, GB | Estimate, GB |\n" + "|---" * 4 + "|")
    for name, changes in (case for part in asked.parts for case in STEPS.get(part, ())):
        measure_step(name, changes, folder)
    for changes in (FULL, {}) if "sharded" in asked.parts else ():
        measure_loading("1.5b", changes, folder)
    if "fits" in asked.parts:
        print_what_fits(folder)


if __name__ == "__main__":
    main()
