"""Says how much memory a run needs, whether that fits, and which settings would make it fit."""

import dataclasses
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from etude.config.loading import replace
from etude.errors import UserError
from etude.loading.memory_plan import MemoryPlan
from etude.model.memory import GB

_CHOSEN = (
    *("optim.micro_batch_tokens", "optim.activation_checkpointing", "optim.offload_activations"),
    *("rollout.engine.cache_gb", "rollout.engine.max_batch", "rollout.engine.merge_weights"),
)


def describe_memory(memory: MemoryPlan) -> Iterator[str]:
    """Yields the lines of `etude check` on memory."""
    need, budgets, processes = memory.estimate, memory.budgets, memory.config.run.processes
    if memory.quantized:
        yield "Quantised: {1:,} parameters are held in {0}".format(*memory.quantized)
    parts = f"weights {need.weights / GB:.1f}, training state {need.training_state / GB:.1f}"
    parts = f"libraries {need.libraries / GB:.1f}, {parts}" if need.libraries else parts
    passes = f"sampling {need.sampling / GB:.1f} or the update {need.update / GB:.1f}"
    each = f", for each of {processes} processes" if processes > 1 else ""
    yield f"Memory: about {need.peak / GB:.1f} GB ({parts}, and {passes}){each}"
    ways = {
        "the sampler shares the trainer's frozen weights": need.sampling and not budgets.merge_weights,
        "layers are recomputed": budgets.recompute.layers,
        f"up to {need.offloaded / GB:.1f} GB of activations wait in main memory": need.offloaded,
    }
    if used := [way for way, is_used in ways.items() if is_used]:
        yield f"To save memory, {'; '.join(used)}"
    yield f"warning: {shortage}" if (shortage := why_not_fitting(memory)) else f"It fits: {_available(memory)}"


def why_not_fitting(memory: MemoryPlan) -> str | None:
    """Returns what the run lacks and what to change, or None if it fits."""
    needs = f"This run needs about {memory.estimate.peak / GB:.1f} GB"
    if not fits(memory):
        ways = [" ".join(f"{key}={_typed(value)}" for key, value in way.items()) for way in remedies(memory)]
        advice = f"It would fit with {', or with '.join(ways)}." if ways else "Choose a smaller model."
        return f"{needs}, and does not fit: {_available(memory)}. {advice}"
    free = memory.backend.memory()[0] // memory.sharing + memory.estimate.libraries  # which this process has loaded
    if memory.estimate.peak > free:
        return f"{needs}, and other programs have left {free / GB:.1f} GB free."
    return None


def fits(memory: MemoryPlan) -> bool:
    return memory.estimate.peak <= memory.usable


def remedies(memory: MemoryPlan) -> list[dict[str, Any]]:
    """Returns up to three sets of changes with which the run fits, the smallest first. None includes another."""
    config, found = memory.config, list[dict[str, Any]]()
    tree = config.model_dump()
    given = [key for key in _CHOSEN if _value(tree, key) is not None]
    changes: list[dict[str, Any]] = [dict.fromkeys(given)] if given else []
    if not memory.count.in_adapters:
        changes += [{"optim.optimizer": "adamw_8bit"}, {"tuner": "lora"}]
    changes += [{"model.dtype": "bfloat16"}] * (memory.backend.dtype_name == "float32" and not memory.backend.planned)
    changes += [{"model.quantize": "int8"}, {"model.quantize": "nf4"}]
    if memory.backend.device.type == "cuda":
        changes += [{"run.processes": count, "run.shard": True} for count in (2, 4, 8) if count > config.run.processes]
    if not config.algorithm.row_format:
        shorter = (config.rollout.max_new_tokens // share for share in (2, 4, 8, 16))
        changes += [{"rollout.max_new_tokens": count} for count in shorter if count >= 256]
    for size in (1, 2, 3):
        for chosen in combinations(changes, size):
            way = {key: value for change in chosen for key, value in change.items()}
            is_new = len(way) == sum(map(len, chosen)) and not any(_covers(way, other) for other in found)
            if is_new and len(found) < 3 and _fits_with(memory, way):
                found.append(way)
    return found


def _covers(way: dict[str, Any], other: dict[str, Any]) -> bool:
    """True if `way` changes every setting that `other` does, other than by choosing another format."""
    return way.keys() >= other.keys() and not (way.keys() == other.keys() == {"model.quantize"})


def _fits_with(memory: MemoryPlan, changes: dict[str, Any]) -> bool:
    backend = memory.backend.in_bfloat16() if "model.dtype" in changes else memory.backend
    try:
        changed = dataclasses.replace(memory, config=replace(memory.config, changes), backend=backend)
        if "tuner" not in changes:  # counting builds a model on the meta device
            vars(changed)["count"] = memory.count
        return fits(changed)
    except UserError:  # these settings do not go together
        return False


def _available(memory: MemoryPlan) -> str:
    total = memory.backend.memory()[1] / GB
    where = f"a card of {total:.0f} GB" if memory.backend.device.type == "cuda" else f"{total:.0f} GB of main memory"
    return f"{where} leaves {memory.usable / GB:.1f} GB to use"


def _value(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name)
    return tree


def _typed(value: Any) -> str:
    return "null" if value is None else str(value).lower()
