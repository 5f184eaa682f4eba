"""Turns PEFT's `LoraConfig` into the `tuner` settings that mean the same."""

import logging
from dataclasses import fields
from typing import Any

import peft
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFTS_TARGETS

from etude.config.tree import Config
from etude.config.tuner import ALL_LINEAR
from etude.errors import UserError
from etude.model.loading import load_architecture
from etude.runs.opening import lineage

log = logging.getLogger("etude")

_SAME = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_READ = (*_SAME, "target_modules", "modules_to_save", "init_lora_weights")
_IDLE = ("task_type", "base_model_name_or_path", "revision", "inference_mode", "fan_in_fan_out", "peft_version")
_INITS = {True: "default", "gaussian": "gaussian", "pissa": "pissa", "olora": "olora"}


def tuner_settings(given: Any, config: Config) -> dict[str, Any]:
    """Returns the `tuner` section for a `LoraConfig`, in a run with this config. No setting is silently dropped."""
    if type(given) is not peft.LoraConfig:
        raise UserError(f"tuner takes a LoraConfig, and no {type(given).__name__}. Give its settings as a dictionary.")
    usual = peft.LoraConfig()
    unread = [one.name for one in fields(given) if one.name not in (*_READ, *_IDLE)]
    unmatched = [name for name in unread if (getattr(given, name) or None) != (getattr(usual, name) or None)]
    if unmatched := unmatched + ["init_lora_weights"] * (given.init_lora_weights not in _INITS):
        raise UserError(
            f"tuner: Etude's LoRA has nothing like LoraConfig's {unmatched[0]}={getattr(given, unmatched[0])!r}. "
            "Remove it, or give peft.get_peft_model(model, config) as the model, and no tuner."
        )
    settings = {"kind": "lora", "init": _INITS[given.init_lora_weights]}
    settings |= {ours: getattr(given, theirs) for theirs, ours in _SAME.items()}
    if given.lora_dropout and not config.algorithm.row_format:
        log.warning("lora_dropout is left out: with it, the policy that trains would not be the one that sampled.")
        del settings["dropout"]
    targets = given.target_modules or _default_targets(config)
    if isinstance(targets, str) and targets != ALL_LINEAR:
        chosen: dict[str, Any] = {"target_regex": targets}
    else:
        chosen = {"target_modules": [targets] if isinstance(targets, str) else sorted(targets)}
    return settings | chosen | {"modules_to_save": sorted(given.modules_to_save or ())}


def _default_targets(config: Config) -> list[str]:
    family = load_architecture(lineage(config)[-1].model.path).model_type
    if family not in PEFTS_TARGETS:
        raise UserError(f"tuner: PEFT has no default target_modules for {family} models. Set them in the LoraConfig.")
    return list(PEFTS_TARGETS[family])
