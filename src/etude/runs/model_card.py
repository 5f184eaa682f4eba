"""The README of an exported model: what it is, how it was trained, and how to prompt it."""

import os
import re
from pathlib import Path
from typing import Any

from etude.config.algorithm import DistillConfig
from etude.config.tree import Config
from etude.config.yaml_text import dump_yaml
from etude.runs.checkpoints import Checkpoint
from etude.runs.folder import RunFolder, comparable_lines
from etude.runs.opening import lineage
from etude.system.secrets import scrubbed
from etude.system.text import read_text

_BNB = {
    "nf4": 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")',
    "int8": "BitsAndBytesConfig(load_in_8bit=True)",
}


def model_card(
    config: Config, checkpoint: Checkpoint, *, adapter: bool, vision: bool = False, gguf: str | None = None
) -> str:
    """Returns the card of a folder, or of the GGUF file of that name.

    Cards get published, so it leaves out files' folders, servers' addresses, the rewards' keywords and any secret.
    """
    data, (*stages, first) = config.data, lineage(config)
    base, local = first.model.path, os.path.isabs(first.model.path)  # noqa: PTH117
    header = {
        "library_name": "gguf" if gguf else "peft" if adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if vision else "text-generation",
    }
    tags = {"tags": ["etude", config.algorithm.kind, config.tuner.kind]} | ({} if local else {"base_model": base})
    quantized = next((one.model.quantize for one in (first, *stages[::-1]) if one.model.quantize), None)
    training = {
        "starting model": Path(base).name if local else base,
        **({"earlier stages": [one.algorithm.kind for one in (first, *stages[:0:-1])]} if stages else {}),
        **({"starting adapter": Path(config.model.adapter).name} if config.model.adapter else {}),
        **({"its weights were quantised to": quantized} if quantized else {}),
        "algorithm": config.algorithm.kind,
        "tuner": config.tuner.model_dump(mode="json", exclude_defaults=True) | {"kind": config.tuner.kind},
        "tasks": [Path(file.path).name for file in data.train_files]
        + ([data.generator.kind] if data.generator else []),
        "steps": checkpoint.step,
        "learning rate": config.optim.lr or "steered by the KL of each update",
    }
    if isinstance(config.algorithm, DistillConfig):
        training["teacher"] = without_folders(config.algorithm.teacher.path or config.algorithm.teacher.model)
    if not config.algorithm.row_format:
        training["rewards"] = [reward.label for reward in config.reward]
        training["most tokens in a reply"] = config.rollout.max_new_tokens
    held_out = [name for name in ("reward", "loss", "accuracy") if f"val/{name}" in checkpoint.metrics]
    training |= {f"held-out {name}": float(f"{checkpoint.metrics[f'val/{name}']:.4g}") for name in held_out}
    earlier = [line for line in RunFolder(checkpoint.path.parents[1]).metrics() if line["step"] <= checkpoint.step]
    if (start := comparable_lines(earlier)[:1]) and start[0]["step"] == 0:
        known = [name for name in held_out if f"val/{name}" in start[0]]
        training |= {f"held-out {name} at the start": float(f"{start[0][f'val/{name}']:.4g}") for name in known}
    if unscored := checkpoint.metrics.get("val/unscored"):
        training["held-out tasks that got no reward, and count as the worst"] = int(unscored)
    prompting = {
        "system prompt": data.system_prompt,
        "template of the user's message": read_text(Path(data.format_prompt)) if data.format_prompt else None,
        "least pixels in an image": data.min_pixels,
        "most pixels in an image": data.max_pixels,
        "stop at": list(config.rollout.stop),
        "chat template variables": data.chat_template_kwargs,
        "chat template": "not used for plain prompts" if data.chat_template == "off" else None,
    }
    package, loader = ("peft", "AutoPeftModelForCausalLM") if adapter else ("transformers", "AutoModelForCausalLM")
    if vision:
        loader = "AutoPeftModel" if adapter else "AutoModelForImageTextToText"
    if config.algorithm.kind == "reward_model":
        header["pipeline_tag"], loader = "text-classification", "AutoModelForSequenceClassification"
    loading = f'from {package} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")\n'
    parts = [
        f"---\n{dump_yaml(header | tags)}---",
        f"# {'An adapter' if adapter else 'A model'} trained with Etude",
        _block(dump_yaml(training), "yaml"),
        "## Settings",
        _block(dump_yaml(_settings(config)), "yaml"),
        "## Use",
        _block(f"llama-server --model {gguf}\n", "") if gguf else _block(loading, "python"),
    ]
    if adapter and (kind := first.model.quantize):
        parts.append(f"It was trained on the base in {kind}, so pass `quantization_config={_BNB[kind]}`.")
    if used := {name: value for name, value in prompting.items() if value}:
        parts += ["Prompt it as it was trained:", _block(dump_yaml(used), "yaml")]
    return scrubbed("\n\n".join(parts) + "\n")


def without_folders(value: Any) -> Any:
    """Returns settings with each absolute path in them cut down to its last part."""
    if isinstance(value, dict):
        return {key: without_folders(inner) for key, inner in value.items()}
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) else value  # noqa: PTH117


def _settings(config: Config) -> dict[str, Any]:
    """Returns the settings that shaped the training. Those of the algorithm that are left out have their defaults."""
    sampling = {"group_size", "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "thinking_budget", "max_lag"}
    wanted: dict[str, Any] = {
        "data": {"rollout_batch_size"},
        **({} if config.algorithm.row_format else {"rollout": sampling}),
        "optim": {"lr", "schedule", "betas", "weight_decay", "max_grad_norm"},
        "run": {"seed"},
    }
    algorithm = config.algorithm.model_dump(mode="json", exclude_defaults=True, exclude={"teacher"})
    others = config.model_dump(mode="json", include=wanted, exclude_none=True)
    return dict(without_folders({"algorithm": {"kind": config.algorithm.kind} | algorithm} | others))


def _block(text: str, language: str) -> str:
    """Wraps `text` in a Markdown code block, with a fence longer than any that the text contains."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
