"""Finds the parts of a network that a tuner's settings name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from etude.config.tuner import ALL_LINEAR, Targeted
from etude.errors import UserError
from etude.model.adapted import LINEAR_TYPES
from etude.tuners.base import PeftFiles
from etude.tuners.full import modules_in


@dataclass(frozen=True)
class Targets:
    layers: dict[str, Any]
    """Maps each name to a linear layer to adapt."""
    names: list[str]
    """PEFT's `target_modules` for the same layers: the last part of each name if that is enough, or else all of it."""
    saved: dict[str, nn.Module]
    """Maps each name to a module that trains in full, including any module that shares such weights."""

    def with_saved_modules(self, files: PeftFiles) -> PeftFiles:
        tensors: dict[str, Tensor] = {
            peft_key(name, key): tensor
            for name, module in self.saved.items()
            for key, tensor in module.state_dict().items()
        }
        chosen = {"target_modules": self.names, "modules_to_save": list(self.saved) or None}
        return PeftFiles(files.config | chosen, files.tensors | tensors)


def peft_key(module: str, tensor: str) -> str:
    return f"base_model.model.{module}.{tensor}"


def find_targets(network: Any, config: Targeted) -> Targets:
    every, head = dict(network.named_modules()), network.get_output_embeddings()
    modules = modules_in(network, config.trained_parts)
    free = set(modules.values())
    weighted = {name: m for name, m in modules.items() if name and list(m.parameters()) and free >= set(m.modules())}
    hint = " Parts that tuner.freeze_llm, freeze_vit or freeze_aligner freeze are left out." * (modules != every)

    def ending_in(end: str, among: dict[str, Any], key: str, noun: str) -> list[str]:
        if found := [name for name in among if f".{name}".endswith(f".{end}")]:
            return found
        raise UserError(f"tuner.{key}: no {noun}'s name ends in {end}. {_listing(among)}{hint}")

    named = [name for end in config.modules_to_save for name in ending_in(end, weighted, "modules_to_save", "module")]
    saved = {name: modules[name] for name in named}
    trained = {parameter for module in saved.values() for parameter in module.parameters()}
    for name, module in modules.items():
        if module in (head, network.get_input_embeddings()) and module.weight in trained:
            saved[name] = module

    # Exact types only: a subclass, such as some routers, has a forward pass of its own.
    linear = {name: module for name, module in modules.items() if type(module) in LINEAR_TYPES}
    chosen: set[str] = set()
    if config.target_regex is not None:
        chosen = {name for name in linear if re.fullmatch(config.target_regex, name)}
        if not chosen:
            raise UserError(f"tuner.target_regex {config.target_regex} matches no whole name. {_listing(linear)}{hint}")
    for end in config.target_modules if config.target_regex is None else ():
        if end == ALL_LINEAR:
            chosen |= {name for name, layer in linear.items() if layer is not head and layer.weight not in trained}
        else:
            chosen.update(ending_in(end, linear, "target_modules", "linear layer"))
    if both := sorted(name for name in chosen if linear[name].weight in trained):
        raise UserError(f"{both[0]} is a target, but tuner.modules_to_save trains its weight in full. Choose one.")
    if not chosen:
        raise UserError("There is no linear layer left to adapt. Use tuner.kind=full.")

    last_parts = {name.rpartition(".")[2] for name in chosen}
    enough = {name for name in every if name.rpartition(".")[2] in last_parts} == chosen
    layers = {name: layer for name, layer in linear.items() if name in chosen}
    return Targets(layers, sorted(last_parts if enough else chosen), saved)


def find_blocks(network: Any, kind: str) -> nn.ModuleList:
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    for module in network.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UserError(f"tuner.kind {kind} works on a model's list of blocks, and this one has none. Use tuner.kind=lora.")


def _listing(names: Iterable[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name) for name in names)
    return f"The names, where N is a number: {', '.join(patterns)}."
