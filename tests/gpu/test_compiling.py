"""Every kernel compiles for each generation of card, and fits it. The compiler refuses no kernel for its size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Consumer cards of sm_86 and later have 99 KB, and a T4 has 64 KB. A T4 has no bfloat16 either.
CASES = [
    (chip, size, "float32" if chip == 75 else "bfloat16") for size in ("7b", "0.6b", "32b") for chip in (86, 75, 80, 90)
]
CASES += [(86, "135m", "float32"), (90, "4b", "bfloat16")]
CASES += [(86, "mixture", "bfloat16"), (86, "wide", "bfloat16")]
KERNELS = {
    *("_add_norm", "_add_norm_backward", "_gated", "_rotate", "_rotate_backward", "_forward", "_query_gradient"),
    *("_key_gradient", "_attend", "_merge", "_reduce", "_cut", "_draw", "_logprobs", "_logit_gradients"),
}
OF_MIXTURES = {"_grouped_matmul", "_grouped_outer", "_delta_step", "_dequantize"}


@pytest.mark.emulated
@pytest.mark.parametrize(("chip", "size", "dtype"), CASES)
@pytest.mark.thorough
def test_every_kernel_compiles_within_the_shared_memory_and_with_no_atomics(chip, size, dtype, tmp_path_factory):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "triton")}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(chip), size, dtype]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert {kernel["name"] for kernel in kernels} == KERNELS | (OF_MIXTURES if size == "mixture" else set())
    assert 16 * 1024 < max(kernel["shared"] for kernel in kernels) <= (64 if chip == 75 else 99) * 1024
    assert not [kernel for kernel in kernels if kernel["atomics"] or kernel["tf32"]]
