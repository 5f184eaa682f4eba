"""Gives a transformers model's weights the names and the layout that llama.cpp reads."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from etude.api.export.gguf.families import Unconvertible, family_of, head_dim, rotary_tensors

_OUTSIDE_LAYERS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
}


def gguf_tensors(network: Any, tokens: int) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of the GGUF file with its name, or raises `Unconvertible`. This works on the meta device too.

    The embedding and the head keep their first `tokens` rows. A head that is tied is left out if llama.cpp allows.
    """
    config, family = network.config, family_of(network.config)
    yield from rotary_tensors(config).items()
    if (head := network.get_output_embeddings().weight) is network.get_input_embeddings().weight:
        if family.head == "required":
            yield "output.weight", head.detach()[:tokens]
    elif family.head == "tied":
        raise Unconvertible(f"its head differs from its embedding, and llama.cpp's {family.name} ties them")
    for name, parameter in network.named_parameters():
        weight, (module, _, kind) = parameter.detach(), name.rpartition(".")
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
            prefix, module = f"blk.{found[1]}.", found[2]
            own = family.renamed.get(module) or _IN_A_LAYER.get(module)
        else:
            prefix, own = "", _OUTSIDE_LAYERS.get(module)
        if module.endswith(".experts") and kind in ("gate_up_proj", "down_proj"):  # [experts, outputs, inputs]
            parts = kind.split("_")[:-1]
            for part, stack in zip(parts, weight.chunk(len(parts), dim=1), strict=True):
                yield f"{prefix}ffn_{part}_exps.weight", stack
            continue
        if own is None or not (kind == "weight" or (kind == "bias" and own.startswith(family.biased))):
            raise Unconvertible(f"llama.cpp's {family.name} has no place for the weight {name}")
        if own in ("token_embd", "output"):
            weight = weight[:tokens]
        elif own.endswith("norm"):
            weight = weight + family.norm_offset
        elif own in ("attn_q", "attn_k") and family.interleaves:
            weight = weight.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        yield f"{prefix}{own}.{kind}", weight
