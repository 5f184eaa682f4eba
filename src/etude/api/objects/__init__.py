"""Lets a config hold the objects that a TRL script has: data sets, a loaded model and tokenizer, and a `LoraConfig`.

Each object becomes plain settings or files before the run starts, so nothing below this package knows of them.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.api.objects.rows import FILE_KEYS, holds_rows, with_rows_saved
from etude.api.objects.saved_inputs import SavedInputs
from etude.config.loading import ConfigSource, as_tree, load_config
from etude.config.tree import Config
from etude.errors import UserError


@contextmanager
def config_from(source: ConfigSource, folder_of: Callable[[Config], Path]) -> Iterator[Config]:
    """Yields the source's config, with its objects saved in the run's folder. They go again if no run takes them."""
    tree = as_tree(source) if isinstance(source, Mapping) else {}
    if _is_a(tree.get("model"), "Module"):
        tree["model"] = {"path": tree["model"]}
    model = tree["model"] if isinstance(tree.get("model"), dict) else {}
    has_model = _is_a(model.get("path"), "Module") or "tokenizer" in model
    has_lora = _is_a(tree.get("tuner"), "PeftConfig")
    if not (has_model or has_lora or holds_rows(tree.get("data"))):
        yield load_config(source)
        return

    draft = load_config(_with_stand_ins(tree, has_lora))  # so that a mistake shows before anything large is saved
    if not draft.run.dir and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Each process saves the config's objects in the run's folder, so set run.dir.")
    with SavedInputs(folder := folder_of(draft)) as inputs:
        if has_model:
            from etude.api.objects.models import with_model_saved

            tree["model"] = with_model_saved(model, inputs)
        if "data" in tree:
            tree["data"] = with_rows_saved(tree["data"], inputs)
        if has_lora:
            from etude.api.objects.lora import tuner_settings

            tree["tuner"] = tuner_settings(tree["tuner"], load_config(tree | {"tuner": "lora"}))
        yield load_config(tree | {"run": (tree.get("run") or {}) | {"dir": str(folder)}})


def _is_a(value: Any, class_name: str) -> bool:
    """True if the value's class or one of its bases has this name. No library is imported to tell."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _with_stand_ins(tree: dict[str, Any], has_lora: bool) -> dict[str, Any]:
    """Returns the tree with a plain value in the place of each object."""
    plain: dict[str, Any] = tree | ({"tuner": "lora"} if has_lora else {})
    if isinstance(model := tree.get("model"), dict):
        plain["model"] = {key: value for key, value in model.items() if key != "tokenizer"}
        if _is_a(network := model.get("path"), "Module"):
            plain["model"]["path"] = Path(getattr(network, "name_or_path", "")).name or "model"
            plain["model"] |= {"adapter": "adapter"} if _is_a(network, "PeftModel") else {}
    if isinstance(data := tree.get("data"), dict):
        given = [key for key in FILE_KEYS if holds_rows({key: data.get(key)})]
        plain["data"] = data | dict.fromkeys(given, "rows.jsonl")
    return plain
