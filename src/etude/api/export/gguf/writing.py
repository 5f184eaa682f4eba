"""Writes a network and its tokenizer as one GGUF file, with its weights in a chosen type."""

import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray
from torch import Tensor

from etude.api.export.gguf.families import family_of, settings_of
from etude.api.export.gguf.tensors import gguf_tensors
from etude.api.export.gguf.vocabulary import Vocabulary
from etude.errors import RunError, UserError, did_you_mean

OWN_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
"""The `gguf` package can write these."""
K_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
"""These need llama.cpp's own program."""
MARK = "etude.step"
"""This key comes second in every file that Etude writes, and shows that a later export may replace the file."""

_PROGRAM = "llama-quantize"


def check_type(kind: str) -> None:
    if kind not in (*OWN_TYPES, *K_TYPES):
        raise UserError(f"--quantize: there is no type {kind}. {did_you_mean(kind, (*OWN_TYPES, *K_TYPES))}")
    if kind in K_TYPES and not shutil.which(_PROGRAM):
        raise UserError(
            f"--quantize {kind} needs llama.cpp's {_PROGRAM} on the PATH. Install llama.cpp, or choose from: "
            f"{', '.join(OWN_TYPES)}."
        )


def write_gguf(
    file: Path, network: Any, vocabulary: Vocabulary, stops: Collection[int], kind: str, name: str, step: int
) -> None:
    """Writes a float32 network on the CPU. For a K-quant, a float32 file is first written beside `file`."""
    first = file.with_name(f"whole-{file.name}") if kind in K_TYPES else file
    own = "f32" if kind in K_TYPES else kind
    writer = GGUFWriter(first, family_of(network.config).name)
    try:
        writer.add_uint32(MARK, step)
        writer.add_type("model")
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if own == "f32" else f"MOSTLY_{own.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in settings_of(network.config).items():
            adders[type(value)](f"{writer.arch}.{key}", value)
        vocabulary.write(writer, stops)
        for tensor_name, weight in gguf_tensors(network, len(vocabulary.tokens)):
            stored = _type_for(tensor_name, weight, own)
            writer.add_tensor(tensor_name, _packed(tensor_name, weight, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    if kind in K_TYPES:
        done = subprocess.run([_PROGRAM, first, file, kind], capture_output=True, errors="replace", check=False)
        if done.returncode:
            raise RunError(f"{_PROGRAM} failed, so nothing was written: {done.stderr.strip()[-400:]}")


@torch.no_grad()
def round_as_written(network: Any, kind: str) -> None:
    """Gives a network's weights the values that a file of one of the `OWN_TYPES` holds.

    Each row is quantised by itself, so the order of the rows in the file makes no difference.
    """
    for name, weight in network.named_parameters():
        is_router = name.endswith((".mlp.gate.weight", ".router.weight"))
        stored = _type_for("ffn_gate_inp" if is_router else name, weight, kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(_packed(name, weight, stored), stored)))


def _type_for(name: str, weight: Tensor, kind: str) -> GGMLQuantizationType:
    """Returns a tensor's type. Norms, biases and routers stay exact, and a row that fills no whole blocks is f16."""
    if weight.dim() == 1 or "ffn_gate_inp" in name:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[kind.upper()]
    return wanted if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else GGMLQuantizationType.F16


def _packed(name: str, weight: Tensor, stored: GGMLQuantizationType) -> NDArray[Any]:
    if stored == GGMLQuantizationType.F16 and weight.abs().max() > np.finfo(np.float16).max.item():
        raise UserError(f"{name} has a value that is too large for f16. Add --quantize bf16.")
    return gguf.quantize(weight.detach().float().contiguous().numpy(), stored)
