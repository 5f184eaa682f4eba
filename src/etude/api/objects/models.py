"""Turns a loaded model and tokenizer into a `model` section: their own name if they are unchanged, or a saved copy."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from etude.api.objects.saved_inputs import SavedInputs
from etude.config.loading import load_config
from etude.errors import UserError
from etude.loading.prompting import tokenizer_source
from etude.model.backend import Backend
from etude.model.base import sharing_weights
from etude.model.loading import has_tokenizer, load_architecture, load_network, load_tokenizer, without_progress_bars
from etude.model.quantization import make_plain
from etude.model.vision.parts import reads_images
from etude.model.vision.processing import copy_processor
from etude.runs.opening import is_run, open_run
from etude.system.hub import folder_of_model

log = logging.getLogger("etude")

# A script often sets these, and no run reads them.
_IDLE_SETTINGS = ("_name_or_path", "transformers_version", "dtype", "use_cache", "pad_token_id")
# These starts have changed the weights that are saved as the base, and PEFT would change them again as it loads.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def with_model_saved(section: dict[str, Any], inputs: SavedInputs) -> dict[str, Any]:
    """Returns the section with paths in the place of its `path` and `tokenizer` objects, which are left as they are."""
    section = dict(section)
    network, given = section["path"], section.pop("tokenizer", None)
    if not isinstance(given, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin | None):
        raise UserError(f"model.tokenizer takes a loaded tokenizer or processor, and no {type(given).__name__}.")
    adapted = network if hasattr(network, "get_base_model") else None
    if adapted is not None:
        if section.get("adapter"):
            raise UserError("model.path is a PEFT model, and model.adapter names another adapter. Keep one.")
        if any(one.is_prompt_learning for one in adapted.peft_config.values()):
            raise UserError("model.path is a PEFT model that adds tokens to the prompt. Give an adapter of weights.")
        if any(getattr(module, "merged_adapters", None) for module in adapted.modules()):
            raise UserError(
                "model.path is a PEFT model whose adapter is merged into its weights, so it would count twice. "
                "Call unmerge_adapter() first, or give merge_and_unload()'s result."
            )
        network = sharing_weights(adapted).unload()
    if not isinstance(network, str | transformers.PreTrainedModel):
        raise UserError(f"model.path takes a transformers or PEFT model, and no {type(network).__name__}.")
    if getattr(network, "is_quantized", False):
        raise UserError(
            "model.path is a model that is already quantised. Give its hub id or folder, with model.quantize."
        )
    if isinstance(network, str):  # it may be an adapter's folder, which stands for its base and itself
        named = load_config({"model": {"path": network, "adapter": section.get("adapter")}}, needs_tasks=False).model
        network, section["adapter"] = named.path, named.adapter
    name = network if isinstance(network, str) else network.name_or_path or ""
    if given is not None and (source := _binding_tokenizer(network, section.get("adapter"))):
        if not _is_tokenizer_of(source, given):
            raise UserError(
                f"model.tokenizer differs from that of {source}, which a run or an adapter brings with it. Leave it "
                "out, or give the loaded model as model.path."
            )
        given = None

    if _is_tokenizer_of(name, given) and (isinstance(network, str) or _is_model_of(name, network)):
        section["path"] = name
    else:
        if isinstance(network, str):
            network = _published(name, load_architecture(name).dtype or torch.float32)
        if given is None and not name:
            raise UserError(
                "model.path is a model that was loaded from no folder. Give its tokenizer in model.tokenizer."
            )
        tokenizer = load_tokenizer(name) if given is None else given
        log.info("The model or its tokenizer is not as it was published, so a copy is saved in the run's folder.")
        section["path"] = str(inputs.save("model", lambda folder: _save(network, tokenizer, name, folder)))
    if adapted is not None:
        section["adapter"] = str(inputs.save("adapter", lambda folder: _save_adapter(adapted, folder)))
    return section


def _binding_tokenizer(network: Any, adapter: Any) -> str | None:
    """Returns the place of any tokenizer that a starting run or an adapter brings, which wins over all others."""
    if isinstance(adapter, str) and has_tokenizer(adapter):
        return adapter
    return tokenizer_source(open_run(Path(network))[0]) if isinstance(network, str) and is_run(network) else None


def _published(name: str, dtype: torch.dtype) -> Any:
    return make_plain(load_network(name, Backend(torch.device("cpu"), dtype)))


def _save(network: Any, tokenizer: Any, source: str, folder: Path) -> None:
    with without_progress_bars():
        network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if reads_images(network.config) and source and not isinstance(tokenizer, transformers.ProcessorMixin):
        copy_processor(source, folder, None)


def _save_adapter(adapted: Any, folder: Path) -> None:
    if list(adapted.peft_config) != ["default"]:
        raise UserError(f"model.path has the adapters {', '.join(adapted.peft_config)}. Give it one, named default.")
    adapted.save_pretrained(folder, save_embedding_layers=False)  # a resized embedding is saved with the base
    file = folder / "adapter_config.json"
    settings = json.loads(file.read_bytes())
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        file.write_text(json.dumps(settings | {"init_lora_weights": True}, indent=2), encoding="utf-8")


def _is_model_of(name: str, network: Any) -> bool:
    """True if the files that the network was loaded from still give its weights, its settings and its end tokens."""

    def settings(one: Any) -> Any:
        own = {key: value for key, value in one.config.to_dict().items() if key not in _IDLE_SETTINGS}
        return own, getattr(getattr(one, "generation_config", None), "eos_token_id", None)

    with suppress(UserError, ValueError):  # the name may be no hub id, or its files may be gone
        if name and folder_of_model(name):
            published = _published(name, network.dtype)
            ours, theirs = network.state_dict(), published.state_dict()
            alike = settings(network) == settings(published) and ours.keys() == theirs.keys()
            return alike and all(not ours[key].is_meta and torch.equal(ours[key].cpu(), theirs[key]) for key in ours)
    return False


def _is_tokenizer_of(name: str, given: Any) -> bool:
    """True if no tokenizer is given, or it prompts as the model's own does. How it pads makes no difference."""

    def behaviour(tokenizer: Any) -> Any:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        return rules, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token

    if given is None:
        return True
    with suppress(UserError, AttributeError, OSError, ValueError):
        if name and isinstance(given, transformers.ProcessorMixin):
            own: Any = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            ours, theirs = ((one.to_dict(), one.chat_template, behaviour(one.tokenizer)) for one in (given, own))
            return bool(ours == theirs)
        return bool(name and behaviour(given) == behaviour(load_tokenizer(name)))
    return False
