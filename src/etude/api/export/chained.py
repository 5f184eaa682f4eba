"""Joins the LoRAs of a chain of runs into one adapter on the original base.

Each stage adds s B A to a weight. Their sum is one LoRA, whose factors are the stages' factors side by side.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.config.tree import Config
from etude.errors import UserError
from etude.loading.policies import load_trained
from etude.model.backend import Backend
from etude.model.loading import find_file
from etude.runs.opening import lineage, open_starting_run
from etude.tuners.base import PeftFiles

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.lora_A\.weight")
_LOW_RANK_TUNERS = ("lora", "lora_ga", "adalora", "peft")


def is_chained(config: Config) -> bool:
    """True if the run's tuner was attached to weights into which an earlier run or an adapter had been merged."""
    return len(lineage(config)) > 1 or _merges_an_adapter(config)


def check_joinable(config: Config) -> None:
    """Raises `UserError` unless every stage of a chained run is a LoRA. It reads no weights."""
    for stage in lineage(config):
        if stage.tuner.kind not in _LOW_RANK_TUNERS or getattr(stage.tuner, "use_dora", False):
            kind = "DoRA" if stage.tuner.kind in _LOW_RANK_TUNERS else f"tuner.kind {stage.tuner.kind}"
            raise _not_joinable(f"one of them is {kind}")
        if stage.model.quantize and not lineage(config)[-1].model.quantize:
            raise _not_joinable("one of them quantised the weights that an earlier one had changed")
        if stage.model.adapter:
            _check_plain(_saved_config(stage.model.adapter))


def earlier_adapters(config: Config, backend: Backend) -> Iterator[PeftFiles]:
    """Yields the adapters that were merged into the base before this run's tuner was attached, oldest first."""
    if opened := open_starting_run(config, ["model.fast_path=false"]):
        earlier, checkpoint = opened
        yield from earlier_adapters(earlier, backend)
        yield load_trained(earlier, backend, checkpoint).tuner.as_peft()
    if _merges_an_adapter(config):
        from etude.tuners.peft_layers import saved_tensors

        assert config.model.adapter is not None
        yield PeftFiles(_saved_config(config.model.adapter), saved_tensors(config.model.adapter))


def joined(stages: Sequence[PeftFiles]) -> PeftFiles:
    """Returns one LoRA that adds what all the stages add. Every layer gets the same rank, padded with zeros."""
    factors: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    whole: dict[str, Tensor] = {}
    for stage in stages:
        others = {key: one for key, one in stage.tensors.items() if not re.search(r"\.lora_[AB]\.weight$", key)}
        if any(".lora_" in key for key in others):
            raise _not_joinable("one of them adapts an embedding, or has a bias")
        whole |= others
        for key in others:  # a weight that a stage trains in full already holds the earlier stages' updates
            factors.pop(key.removesuffix(".weight") + ".lora_A.weight", None)
        for key in filter(_FACTOR.fullmatch, stage.tensors):
            factors[key].append(_scaled_factors(stage, key))
    if both := [key for key in factors if key.replace(".lora_A.", ".") in whole]:
        raise _not_joinable(f"one adapts {_module_of(both[0])}, which an earlier one trained in full")
    stacks = {tuple(sorted(names)) for stage in stages if (names := stage.config.get("target_parameters"))}
    if len(stacks) > 1:
        raise _not_joinable("they adapt different weights of the experts")

    rank = max((sum(down.shape[1] for _, down in own) for own in factors.values()), default=1)
    tensors = dict(whole)
    for key, own in factors.items():
        up, down = (torch.cat(side, dim=1) for side in zip(*own, strict=True))
        tensors[key] = pad(down, (0, 0, 0, rank - down.shape[1])).flatten(0, 1)
        tensors[key.replace(".lora_A.", ".lora_B.")] = pad(up, (0, 0, 0, rank - up.shape[1])).flatten(1)
    stacked = [name for names in stacks for name in names]
    modules = {module for module in map(_module_of, factors) if not _holds_a_stack(module, stacked)}
    saved = {name for stage in stages for name in stage.config.get("modules_to_save") or ()}
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(modules)}
    settings |= {"modules_to_save": sorted(saved) or None, "target_parameters": stacked or None}
    return PeftFiles(settings | {"fan_in_fan_out": any(one.config.get("fan_in_fan_out") for one in stages)}, tensors)


def _merges_an_adapter(config: Config) -> bool:
    return bool(config.model.adapter) and config.tuner.kind != "peft"


def _not_joinable(cause: str) -> UserError:
    return UserError(
        f"This run started from another run or an adapter. The stages make one adapter only if all are plain LoRA, and "
        f"{cause}. Export it without --adapter."
    )


def _saved_config(adapter: str) -> dict[str, Any]:
    if (file := find_file(adapter, "adapter_config.json")) is None:
        raise UserError(f"model.adapter: {adapter} has no adapter_config.json.")
    return dict(json.loads(Path(file).read_bytes()))


def _check_plain(settings: dict[str, Any]) -> None:
    if settings["peft_type"] != "LORA" or settings.get("use_dora"):
        raise _not_joinable(f"an adapter is {'DoRA' if settings.get('use_dora') else settings['peft_type']}")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise _not_joinable(f"an adapter changes its base's weights, by {settings['init_lora_weights']}")


def _module_of(key: str) -> str:
    found = _FACTOR.fullmatch(key)
    assert found is not None
    return found["module"]


def _holds_a_stack(module: str, stacks: Sequence[str]) -> bool:
    return any(f".{module}".endswith(f".{name.rpartition('.')[0]}") for name in stacks)


def _scaled_factors(stage: PeftFiles, key: str) -> tuple[Tensor, Tensor]:
    """Returns s B as [outputs, rank, experts] and A as [experts, rank, inputs]. A linear layer is one expert."""
    settings, module = stage.config, _module_of(key)

    def setting(name: str, patterns: str) -> Any:
        own = (
            value for end, value in (settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({end})", module)
        )
        return next(own, settings[name])

    rank = setting("r", "rank_pattern")
    scale = setting("lora_alpha", "alpha_pattern") / (rank**0.5 if settings.get("use_rslora") else rank)
    up, down = (stage.tensors[name].detach().float() for name in (key.replace(".lora_A.", ".lora_B."), key))
    return scale * up.unflatten(1, (rank, -1)), down.unflatten(0, (-1, rank))
