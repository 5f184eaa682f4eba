"""Finds the parts of a network that a tuner's settings name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from etude.config.tuner import ALL_LINEAR, LoraConfig, Targeted
from etude.errors import UserError
from etude.model.adapted import LINEAR_TYPES
from etude.model.experts import is_experts
from etude.model.own_code import decoder_layers
from etude.tuners.base import PeftFiles
from etude.tuners.full import modules_in

_USUAL_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
"""The other names that a stack goes by, which are those of each expert's linear layers in a model's files."""


@dataclass(frozen=True)
class Targets:
    layers: dict[str, Any]
    """Maps each name to a linear layer to adapt."""
    names: list[str]
    """PEFT's `target_modules` for the same layers: the last part of each name if that is enough, or else all of it."""
    saved: dict[str, nn.Module]
    """Maps each name to a module that trains in full, including any module that shares such weights."""
    stacks: dict[str, list[str]]
    """Maps the name of each module of experts to those of its stacked weights that are to be adapted."""

    def with_saved_modules(self, files: PeftFiles) -> PeftFiles:
        tensors: dict[str, Tensor] = {
            peft_key(name, key): tensor
            for name, module in self.saved.items()
            for key, tensor in module.state_dict().items()
        }
        chosen = {"target_modules": self.names, "modules_to_save": list(self.saved) or None}
        if self.stacks:
            chosen["target_parameters"] = [
                f"{module}.{name}" for module, names in self.stacks.items() for name in names
            ]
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
    stacked = _stacks_by_name(modules, trained) if config.experts else {}
    candidates = linear | stacked
    chosen: set[str] = set()
    if config.target_regex is not None:
        chosen = {name for name in candidates if re.fullmatch(config.target_regex, name)}
        if not chosen:
            raise UserError(
                f"tuner.target_regex {config.target_regex} matches no whole name. {_listing(candidates)}{hint}"
            )
    for end in config.target_modules if config.target_regex is None else ():
        if end == ALL_LINEAR:
            chosen |= {name for name, layer in linear.items() if layer is not head and layer.weight not in trained}
            chosen.update(stacked)
        else:
            chosen.update(ending_in(end, candidates, "target_modules", "linear layer"))
    stacks, chosen = _chosen_stacks(stacked, chosen, config), chosen - stacked.keys()
    if both := sorted(name for name in chosen if linear[name].weight in trained):
        raise UserError(f"{both[0]} is a target, but tuner.modules_to_save trains its weight in full. Choose one.")
    if not chosen and not stacks:
        raise UserError("There is no linear layer left to adapt. Use tuner.kind=full.")

    last_parts = {name.rpartition(".")[2] for name in chosen}
    enough = {name for name in every if name.rpartition(".")[2] in last_parts} == chosen
    enough &= not any(map(is_experts, every.values()))  # PEFT would take a short name to mean the experts too
    layers = {name: layer for name, layer in linear.items() if name in chosen}
    return Targets(layers, sorted(last_parts if enough else chosen), saved, stacks)


def _stacks_by_name(modules: dict[str, Any], trained: set[nn.Parameter]) -> dict[str, tuple[str, str]]:
    """Maps every name that a stack of experts' weights goes by to its module's name and its own."""
    return {
        f"{module_name}.{alias}": (module_name, name)
        for module_name, module in modules.items()
        if is_experts(module)
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and weight not in trained
        for alias in (name, *_USUAL_NAMES.get(name, ()))
    }


def _chosen_stacks(stacked: dict[str, tuple[str, str]], chosen: set[str], config: Targeted) -> dict[str, list[str]]:
    stacks: dict[str, list[str]] = {}
    frozen = "set tuner.experts=false to leave the experts as they are"
    for module, name in dict.fromkeys(stack for alias, stack in stacked.items() if alias in chosen):
        stacks.setdefault(module, []).append(name)
        named = {alias for alias in (name, *_USUAL_NAMES["gate_up_proj"]) if f"{module}.{alias}" in chosen}
        if name == "gate_up_proj" and not (
            name in named or (named & {"gate_proj", "w1"} and named & {"up_proj", "w3"})
        ):
            raise UserError(
                f"The experts store gate_proj and up_proj as one weight, and the targets name only {min(named)}. "
                f"Name both, or {frozen}."
            )
    if stacks and (obstacle := _why_not_for_experts(config)):
        raise UserError(
            f"{obstacle} adapts one matrix at a time, and this model's experts are stacked in one tensor. "
            f"Use plain LoRA, or {frozen}."
        )
    return stacks


def _why_not_for_experts(config: Any) -> str | None:
    """Returns the setting that keeps the tuner from adapting stacked weights, if there is one."""
    if not isinstance(config, LoraConfig):
        return f"tuner.kind {config.kind}"
    if config.init in ("pissa", "olora"):
        return f"tuner.init {config.init}"
    return "tuner.use_dora" if config.use_dora else None


def find_blocks(network: Any, kind: str) -> nn.ModuleList:
    blocks: nn.ModuleList | None = decoder_layers(network)
    if blocks is None:
        raise UserError(
            f"tuner.kind {kind} works on a model's list of blocks, and this one has none. Use tuner.kind=lora."
        )
    return blocks


def _listing(names: Iterable[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name) for name in names)
    return f"The names, where N is a number: {', '.join(patterns)}."
