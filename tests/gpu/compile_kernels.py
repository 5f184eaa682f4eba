"""Compiles every kernel for one kind of card, with no card at hand, and prints a line of JSON for each.

    python compile_kernels.py 86 7b bfloat16

The launches are those of the trials that a run starts with, so they are specialised as they would be there.
"""

import json
import sys
from dataclasses import fields

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from etude.kernels.inputs import AttentionSpec
from etude.kernels.trials import ModelSizes, Trials
from etude.kernels.triton import TRITON_OPS

SIZES = {
    "135m": ModelSizes(576, 1536, 49152, AttentionSpec(9, 3, 64, 0.125)),  # SmolLM2, as in the quickstart
    "0.6b": ModelSizes(1024, 3072, 151936, AttentionSpec(16, 8, 128, 0.088), norms_heads=True),  # Qwen3
    "4b": ModelSizes(2560, 10240, 262208, AttentionSpec(8, 4, 256, 0.0625), True, True, 30.0),  # Gemma 3, with a cap
    "7b": ModelSizes(3584, 18944, 152064, AttentionSpec(28, 4, 128, 0.088)),  # Qwen2.5
    "32b": ModelSizes(5120, 25600, 151936, AttentionSpec(64, 8, 128, 0.088), norms_heads=True),  # Qwen3
    # These join the unusual parts of Qwen3.5's mixture and gpt-oss, and of Gemma 2 and Gemma 4.
    "mixture": ModelSizes(
        2048,
        512,
        248320,
        AttentionSpec(16, 2, 64, 0.125),
        sinks=True,
        experts=256,
        delta_heads=(16, 32, 128, 128),
        quantized=True,
    ),
    "wide": ModelSizes(2560, 10240, 262144, AttentionSpec(8, 2, 512, 1.0, cap=50.0), gelu=True, cap=30.0),
}


class AbsentCard:
    def __init__(self, chip):
        self.chip = chip

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip, 32)


def compile_all(chip, sizes, dtype):
    compiled, run = {}, JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernel = run(function, *arguments, warmup=True, **keywords)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentCard(chip))
    JITFunction.run = compile_only
    trials = Trials(sizes, dtype, torch.device("cpu"))
    for one in fields(TRITON_OPS):
        trials.run(one.name, getattr(TRITON_OPS, one.name))
    return compiled.values()


if __name__ == "__main__":
    for kernel in compile_all(int(sys.argv[1]), SIZES[sys.argv[2]], getattr(torch, sys.argv[3])):
        code = kernel.asm["ptx"]
        facts = {"atomics": "atom." in code or "\tred." in code, "tf32": ".tf32" in code}
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared} | facts))
