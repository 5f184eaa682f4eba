"""Writes these folders with bitsandbytes itself: PYTHONPATH=tests python tests/published/make.py

bitsandbytes is no dependency, since importing it may fetch kernels from the hub. Each folder is the tiny Llama as
transformers saves it once quantised. `values.safetensors` has one weight of each, as bitsandbytes reads it back.
"""

import tempfile
from pathlib import Path

import bitsandbytes
import tiny
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

SETTINGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4-nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}

here, values = Path(__file__).parent, {}
with tempfile.TemporaryDirectory() as scratch:
    tiny.network(num_hidden_layers=1).bfloat16().save_pretrained(scratch)
    for name, settings in SETTINGS.items():
        model = AutoModelForCausalLM.from_pretrained(scratch, quantization_config=BitsAndBytesConfig(**settings))
        model.save_pretrained(here / name)
        weight = model.model.layers[0].mlp.down_proj.weight
        if name == "int8":
            values[name] = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            weight.quant_state.dtype = torch.float32
            values[name] = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
save_file(values, here / "values.safetensors")
