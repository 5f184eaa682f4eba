"""Says how each family's settings are written in GGUF, and refuses a model that llama.cpp would compute otherwise.

llama.cpp fixes much of a family in its code, such as which layers have a sliding window. A file cannot change that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Settings: TypeAlias = dict[str, int | float | str]
"""Maps GGUF keys, without the architecture's name before them, to their values."""


class Unconvertible(Exception):
    """llama.cpp cannot compute what this model does. The message says why."""


@dataclass(frozen=True)
class Family:
    name: str
    """llama.cpp's name for the architecture."""
    own_settings: Callable[[Any], Settings] = lambda config: {}
    interleaves: bool = False
    """True if llama.cpp rotates neighbouring dimensions of a head, where transformers rotates its two halves."""
    biased: tuple[str, ...] = ()
    """The beginnings of the GGUF names of the layers whose biases llama.cpp reads."""
    window_period: int = 1
    """In llama.cpp, every layer of this many attends to everything, and the others have a sliding window."""
    norm_offset: float = 0.0
    """What the family adds to a norm's stored gain."""
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    renamed: dict[str, str] = field(default_factory=dict)
    """Maps those modules of a layer that have unusual GGUF names to those names."""
    head: Literal["optional", "required", "tied"] = "optional"
    """Whether llama.cpp wants the head as a tensor of its own. With `tied`, it always uses the embedding."""


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Unconvertible(f"llama.cpp has no way to say that {what}")


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _experts(config: Any, width: int, *, normalised: bool) -> Settings:
    _require(getattr(config, "norm_topk_prob", True) == normalised, f"norm_topk_prob is {not normalised}")
    count = getattr(config, "num_experts", None) or config.num_local_experts
    return {"expert_count": count, "expert_used_count": config.num_experts_per_tok, "expert_feed_forward_length": width}


def _qwen3_moe(config: Any) -> Settings:
    _require(not config.mlp_only_layers and config.decoder_sparse_step == 1, "some layers have no experts")
    return _experts(config, config.moe_intermediate_size, normalised=True)


def _olmoe(config: Any) -> Settings:
    _require(config.clip_qkv is None, "clip_qkv is set")
    return _experts(config, config.intermediate_size, normalised=False)


def _mixtral(config: Any) -> Settings:
    return _experts(config, config.intermediate_size, normalised=True)


def _granite(config: Any) -> Settings:
    scales = {"attention.scale": config.attention_multiplier, "embedding_scale": config.embedding_multiplier}
    scales |= {"residual_scale": config.residual_multiplier, "logit_scale": config.logits_scaling}
    return {key: float(value) for key, value in scales.items()}


def _smollm3(config: Any) -> Settings:
    usual = [int((index + 1) % 4 > 0) for index in range(config.num_hidden_layers)]
    _require(list(config.no_rope_layers) == usual, "layers other than every fourth have no rotary embedding")
    return {}


def _gemma(config: Any, layers_of_27b: int) -> Settings:
    """llama.cpp tells the largest model by its number of layers, and scales its attention by another rule."""
    width = config.hidden_size // config.num_attention_heads
    scalar = width if config.num_hidden_layers == layers_of_27b else head_dim(config)
    _require(config.query_pre_attn_scalar == scalar, f"query_pre_attn_scalar is not {scalar}")
    _require(not getattr(config, "use_bidirectional_attention", False), "attention is not causal")
    return {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}


def _gemma2(config: Any) -> Settings:
    _require(bool(config.attn_logit_softcapping and config.final_logit_softcapping), "a soft cap is turned off")
    return _gemma(config, 46) | {"attn_logit_softcapping": float(config.attn_logit_softcapping)}


_AFTER = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
_GEMMA: dict[str, Any] = {"norm_offset": 1.0, "activations": ("gelu_pytorch_tanh",), "renamed": _AFTER}
_LLAMA: dict[str, Any] = {"interleaves": True, "biased": ("attn_", "ffn_")}
_ANY_ROPE = ("default", "linear", "yarn", "llama3")

FAMILIES = {
    "llama": Family("llama", rope_types=_ANY_ROPE, **_LLAMA),
    "mistral": Family("llama", rope_types=_ANY_ROPE, **_LLAMA),
    "mixtral": Family("llama", _mixtral, **_LLAMA),
    "smollm3": Family("smollm3", _smollm3, interleaves=True),
    "qwen2": Family("qwen2", biased=("attn_q", "attn_k", "attn_v")),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe", _qwen3_moe),
    "gemma2": Family("gemma2", _gemma2, window_period=2, head="tied", **_GEMMA),
    "gemma3_text": Family("gemma3", lambda config: _gemma(config, 62), window_period=6, **_GEMMA),
    "phi3": Family("phi3", lambda config: {"attention.sliding_window": 0}, rope_types=("default", "longrope")),
    "olmo2": Family("olmo2", renamed=_AFTER, head="required"),
    "olmo3": Family("olmo2", window_period=4, renamed=_AFTER, head="required"),
    "olmoe": Family("olmoe", _olmoe, head="required"),
    "granite": Family("granite", _granite, **_LLAMA),
    "granitemoe": Family("granitemoe", lambda config: _granite(config) | _mixtral(config), interleaves=True),
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise Unconvertible(f"it is a {config.model_type} model, and Etude converts only {', '.join(FAMILIES)}")
    return FAMILIES[config.model_type]


def settings_of(config: Any) -> Settings:
    """Returns a model's hyperparameters as llama.cpp reads them, or raises `Unconvertible`."""
    family, width = family_of(config), head_dim(config)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    _require(activation in family.activations, f"the activation is {activation}")
    settings: Settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    return settings | _rotary_settings(config, family) | _window_settings(config, family) | family.own_settings(config)


def rotary_tensors(config: Any) -> dict[str, Tensor]:
    """Returns the factors, each [rotated dimensions / 2], by which llama.cpp is to divide the rotary frequencies."""
    rope = _rope(config)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    if rope["rope_type"] != "llama3":
        return {}
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain = rope["rope_theta"] ** -(torch.arange(0, head_dim(config), 2) / head_dim(config))
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]}


def _rope(config: Any) -> dict[str, Any]:
    """Returns the rotary settings of the layers that attend to everything."""
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def _rotary_settings(config: Any, family: Family) -> Settings:
    rope = _rope(config)
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
    _require(kind in family.rope_types, f"the rotary scaling is {kind}")
    _require(share == 1 or family.name == "phi3", "only a part of each head is rotated")
    settings: Settings = {"rope.freq_base": float(rope["rope_theta"])}
    settings["rope.dimension_count"] = int(head_dim(config) * share)
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    factor = float(rope.get("factor") or config.max_position_embeddings / original)
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = original
    if kind == "yarn":
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": 1 + math.log(factor) / 10}
        for key, value in (usual | {"mscale": 0, "mscale_all_dim": 0}).items():
            _require(rope.get(key) is None or math.isclose(rope[key], value, rel_tol=1e-4), f"YaRN has its own {key}")
    if kind == "longrope":
        scale = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
        settings["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or scale)
    if local := config.rope_parameters.get("sliding_attention"):
        _require(local["rope_type"] == "default", "layers with a sliding window scale their rotary embedding")
        settings["rope.freq_base_swa"] = float(local["rope_theta"])
    return settings


def _window_settings(config: Any, family: Family) -> Settings:
    window, layers = getattr(config, "sliding_window", None), range(config.num_hidden_layers)
    kinds = getattr(config, "layer_types", None) or [
        "sliding_attention" if window else "full_attention" for _ in layers
    ]
    slides = [kind == "sliding_attention" for kind in kinds]
    if family.window_period > 1:
        usual = [(index + 1) % family.window_period > 0 for index in layers]
        _require(slides == usual, f"layers other than one in {family.window_period} attend to everything")
        return {"attention.sliding_window": config.sliding_window}
    # llama.cpp gives these families no window. Up to the window's length, that makes no difference.
    return {"context_length": min(window, config.max_position_embeddings)} if window and any(slides) else {}
