"""LLaMA-Pro: adds copies of decoder layers, which start as the identity. Only the copies train."""

import copy
from typing import Any

import torch
from torch import nn

from etude.config.tuner import LlamaProConfig
from etude.errors import UserError
from etude.model.quantization import make_plain
from etude.tuners.base import Tuner
from etude.tuners.full import train_fully
from etude.tuners.targets import find_blocks

_OUTPUT_PROJECTIONS = (
    "o_proj",
    "down_proj",
    "down_proj_bias",
    "out_proj",
    "c_proj",
    "dense",
    "dense_4h_to_h",
    "fc2",
    "w2",
)


class LlamaPro(Tuner):
    config: LlamaProConfig
    adds_adapters = False

    def attach(self) -> None:
        blocks, text = find_blocks(self.network, "llama_pro"), self.network.config.get_text_config()
        depth, new = len(blocks), self.config.num_new_blocks
        groups = self.config.num_groups or min(new, depth)
        if groups > depth:
            raise UserError(f"tuner.num_groups is {groups}, but the model has {depth} blocks.")
        # Each new block copies the last block of its group, and follows it.
        copied = [(index * groups // new + 1) * depth // groups - 1 for index in range(new)]
        fed = len(getattr(getattr(self.network.config, "vision_config", None), "deepstack_visual_indexes", ()))
        if copied[0] + 1 < fed:
            raise UserError(f"Image features enter this model's first {fed} blocks. Lower tuner.num_groups.")
        for source in reversed(copied):
            block = make_plain(copy.deepcopy(blocks[source], memo={id(text): text}))
            train_fully(block)
            _silence(block)
            blocks.insert(source + 1, block)

        sources = sorted([*range(depth), *copied])
        for name, value in vars(text).items():
            if "layer" in name and isinstance(value, list) and len(value) == depth:
                value[:] = [value[source] for source in sources]
        text.num_hidden_layers = len(blocks)
        for index, block in enumerate(blocks):
            numbered: list[Any] = [module for module in block.modules() if hasattr(module, "layer_idx")]
            for module in numbered:
                module.layer_idx = index


@torch.no_grad()
def _silence(block: Any) -> None:
    """Makes a decoder layer the identity, by zeroing what it adds to the residual stream."""
    if hasattr(block, "post_feedforward_layernorm"):
        # Zero the output norms instead: a norm after a zeroed projection would blow its first small update up to full
        # size.
        for norm in (block.post_attention_layernorm, block.post_feedforward_layernorm):
            norm.weight.zero_()
            if not norm.weight.is_meta and norm(torch.ones_like(norm.weight)).any():  # some scale by 1 + weight
                norm.weight.fill_(-1)
        return
    for name, parameter in block.named_parameters():
        if set(name.split(".")) & set(_OUTPUT_PROJECTIONS):
            nn.init.zeros_(parameter)
