"""The README of an exported model: what it is, how it was trained, and how to prompt it."""

import os
import re
from pathlib import Path

from etude.config.tree import Config
from etude.config.yaml_text import dump_yaml
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import lineage
from etude.system.text import read_text

_BNB = {
    "nf4": 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")',
    "int8": "BitsAndBytesConfig(load_in_8bit=True)",
}


def model_card(config: Config, checkpoint: Checkpoint, *, adapter: bool, vision: bool = False) -> str:
    """Returns the model card. Cards get published, so it leaves out files' folders and the rewards' keywords."""
    data, (*stages, first) = config.data, lineage(config)
    base, local = first.model.path, os.path.isabs(first.model.path)  # noqa: PTH117
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if vision else "text-generation",
    }
    tags = {"tags": ["etude", config.algorithm.kind, config.tuner.kind]} | ({} if local else {"base_model": base})
    training = {
        "starting model": Path(base).name if local else base,
        **({"earlier stages": [one.algorithm.kind for one in (first, *stages[:0:-1])]} if stages else {}),
        **({"starting adapter": Path(config.model.adapter).name} if config.model.adapter else {}),
        **({"its weights were quantised to": config.model.quantize} if config.model.quantize else {}),
        "algorithm": config.algorithm.kind,
        "tuner": config.tuner.model_dump(mode="json", exclude_defaults=True) | {"kind": config.tuner.kind},
        "tasks": [Path(file.path).name for file in data.train_files]
        + ([data.generator.kind] if data.generator else []),
        "steps": checkpoint.step,
        "learning rate": config.optim.lr,
    }
    if not config.algorithm.row_format:
        training["rewards"] = [reward.label for reward in config.reward]
        training["most tokens in a reply"] = config.rollout.max_new_tokens
    held_out = [name for name in ("reward", "loss", "accuracy") if f"val/{name}" in checkpoint.metrics]
    training |= {f"held-out {name}": float(f"{checkpoint.metrics[f'val/{name}']:.4g}") for name in held_out}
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
    parts = [
        f"---\n{dump_yaml(header | tags)}---",
        f"# {'An adapter' if adapter else 'A model'} trained with Etude",
        _block(dump_yaml(training), "yaml"),
        "## Use",
        _block(
            f'from {package} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")\n', "python"
        ),
    ]
    if adapter and (kind := config.model.quantize):
        parts.append(f"It was trained on the base in {kind}, so pass `quantization_config={_BNB[kind]}`.")
    if used := {name: value for name, value in prompting.items() if value}:
        parts += ["Prompt it as it was trained:", _block(dump_yaml(used), "yaml")]
    return "\n\n".join(parts) + "\n"


def _block(text: str, language: str) -> str:
    """Wraps `text` in a Markdown code block, with a fence longer than any that the text contains."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
