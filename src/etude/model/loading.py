"""Finds a model's files, and loads them with errors that a user can act on."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.hub import cached_file

from etude.errors import UserError, did_you_mean
from etude.kernels.lazy import LazyWeight, assign, dense
from etude.kernels.quantized import Format
from etude.model.backend import Backend, explaining_out_of_memory, is_out_of_memory
from etude.model.published import scheme_of
from etude.model.quantization import quantizable, read_weights
from etude.model.vision.parts import reads_images
from etude.model.weight_files import open_weights
from etude.system.hub import from_cache_if_offline

_ADAPTER_CONFIG = "adapter_config.json"


def load_architecture(path: str) -> Any:
    """Returns the model's config, without reading any weights."""
    if (Path(path) / "manifest.json").is_file() and Path(path).parent.name == "checkpoints":
        run, step = Path(path).parent.parent, Path(path).name.removeprefix("step-").lstrip("0")
        raise UserError(
            f"model.path: {path} is a checkpoint. For a run's last one, name {run}. "
            f"For this one, name the folder that `etude export {run} FOLDER --checkpoint {step}` writes."
        )
    if Path(path).is_absolute() and not (Path(path) / "config.json").is_file():
        cause = "has no config.json" if Path(path).is_dir() else "is not a folder"
        raise UserError(f"model.path: {path} {cause}. Give a folder that transformers saved, or a hub id.")
    with explained(path, "config"):
        try:
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        except ValueError:  # the hub answered, but not with a model
            if find_file(path, _ADAPTER_CONFIG):
                raise ValueError("it is a PEFT adapter. Set model.adapter to it, and model.path to its base.") from None
            raise
    if (
        not (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or reads_images(config))
        or config.is_encoder_decoder
    ):
        raise UserError(f"model.path: {path} is a {config.model_type} model, which is not a causal language model.")
    scheme_of(config, path)
    return config


def network_class(architecture: Any) -> Any:
    return transformers.AutoModelForImageTextToText if reads_images(architecture) else transformers.AutoModelForCausalLM


def load_tokenizer(path: str) -> Any:
    with explained(path, "tokenizer"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    # With its files missing, transformers builds a tokenizer of the right class that knows no text.
    if not tokenizer.decode(tokenizer.encode("a 1"), skip_special_tokens=True).strip():
        raise UserError(f"model.path: {path} has no usable tokenizer. Save the tokenizer's files beside the weights.")
    return tokenizer


def has_tokenizer(adapter: str) -> bool:
    return find_file(adapter, "tokenizer_config.json") is not None


def adapter_kind(adapter: str) -> str:
    """Returns PEFT's name for the adapter's method, in lower case."""
    with explained(adapter, "adapter", key="model.adapter"):
        if (file := find_file(adapter, _ADAPTER_CONFIG)) is None:
            raise FileNotFoundError("it has no adapter_config.json")
        return str(json.loads(Path(file).read_bytes())["peft_type"]).lower()


def find_file(folder_or_hub_id: str, name: str) -> str | None:
    with suppress(ValueError), from_cache_if_offline(folder_or_hub_id), suppress(OSError):
        return cached_file(folder_or_hub_id, name)
    return None


_explaining_memory = partial(
    explaining_out_of_memory, "loading the model", "Use model.quantize=nf4, model.dtype=bfloat16, or a smaller model."
)


def load_network(path: str, backend: Backend, quantize: Format | None = None, *, keep_quantized: bool = True) -> Any:
    """Loads the model onto the device with every weight frozen. A tuner then says what trains.

    Weights that were published quantised stay so, unless `keep_quantized` is off.
    """
    architecture = load_architecture(path)
    with _explaining_memory():
        if not quantize and not scheme_of(architecture, path):
            return _from_pretrained(path, architecture, backend, deferred=False).to(backend.device)
        network = _from_pretrained(path, architecture, backend, deferred=True)
        with explained(path, "weights"):
            read_weights(network, backend.device, quantize, keep_quantized=keep_quantized)
        return network.to(backend.device)


def open_network(path: str, backend: Backend) -> Any:
    """Returns the frozen model with its large weights left in their files, from which each use reads them."""
    with _explaining_memory():
        network = _from_pretrained(path, load_architecture(path), backend, deferred=True)
        large = {*quantizable(network), network.get_input_embeddings().weight, network.get_output_embeddings().weight}
        for weight in network.parameters():
            assign(weight, (weight.data if weight in large else dense(weight.data)).to(backend.device))
        return network.to(backend.device)


def _from_pretrained(path: str, architecture: Any, backend: Backend, *, deferred: bool) -> Any:
    """Builds the frozen network in main memory. With `deferred`, transformers is given weights that it cannot read."""
    with explained(path, "weights"), without_progress_bars():
        # Kernels from the hub would need the network, and would change the pass that fast paths are compared with.
        options = {"dtype": backend.dtype, "output_loading_info": True, "use_kernels": False}
        if architecture.model_type == "gemma2" and architecture.attn_logit_softcapping:
            options["attn_implementation"] = "eager"  # the default attention leaves the cap out
        if deferred and (weights := open_weights(path, scheme_of(architecture, path))) is not None:
            sketch = sketch_network(architecture, backend.dtype)
            if find_file(path, "generation_config.json"):
                options["generation_config"] = transformers.GenerationConfig.from_pretrained(path)
            network, report = type(sketch).from_pretrained(None, config=sketch.config, state_dict=weights, **options)
            network.name_or_path = network.config.name_or_path = path
        else:
            network, report = network_class(architecture).from_pretrained(path, trust_remote_code=False, **options)
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"model.path: {path} lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
            "They would be random. Give a whole causal language model."
        )
    for buffer in network.buffers():
        if isinstance(buffer, LazyWeight):
            torch.utils.swap_tensors(buffer, buffer.read())
    return network.requires_grad_(False).eval()


def sketch_network(architecture: Any, dtype: torch.dtype) -> Any:
    """Returns the model on the meta device, with ordinary layers even if it was published quantised."""
    architecture = copy.deepcopy(architecture)
    for config in (architecture, architecture.get_text_config()):
        vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return network_class(architecture).from_config(architecture, dtype=dtype)


def set_precision(network: Any, dtype: torch.dtype) -> Any:
    """Casts the weights alone. Buffers such as the rotary frequencies must stay in float32."""
    for parameter in network.parameters():
        assign(parameter, parameter.data.to(dtype))
    return network


def stop_tokens(network: Any, tokenizer: Any) -> frozenset[int]:
    """Returns every end token that the tokenizer or the configs name. A turn often ends otherwise than a document."""
    sources = (tokenizer, network.generation_config, network.config.get_text_config())
    named = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids))


def weights_fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hashes a sample of each tensor.

    That is quick for any size, the same in any precision, and changed by training.
    """
    digest = hashlib.sha256()
    for _, parameter in sorted(weights.items()):
        flat = dense(parameter.detach()).flatten()
        digest.update(flat[:: len(flat) // 1021 + 1].to("cpu", torch.bfloat16).float().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides transformers' progress bars, apart from those of downloads."""
    previous = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


@contextmanager
def explained(path: str, part: str, key: str = "model.path") -> Iterator[None]:
    try:
        with from_cache_if_offline(path):
            yield
    except Exception as error:  # the hub client, the file formats and transformers each have their own kinds
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        remedy = (
            "" if Path(path).is_dir() else "\nNo folder has that name. For a hub id, check its spelling and access."
        )
        if (parent := Path(path).parent).name and parent.is_dir() and not Path(path).is_dir():
            names = [folder.name for folder in parent.iterdir() if folder.is_dir()]
            if names:
                remedy = f"\nAs a hub id: {cause}"
                cause = f"{parent} has no such folder. {did_you_mean(Path(path).name, names)}"
        if "torchvision" in str(error).lower():
            cause, remedy = "it needs torchvision.", " Run: pip install torchvision"
        raise UserError(f"{key}: cannot load the {part} of {path}: {cause}{remedy}") from error
