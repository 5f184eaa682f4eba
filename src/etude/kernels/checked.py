"""Chooses the operations for a GPU: each Triton kernel that agrees with its plain twin there, and else the twin."""

import logging
import os
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from etude.kernels.inputs import AttentionSpec
from etude.kernels.ops import Ops
from etude.kernels.trials import ModelSizes, Trials

log = logging.getLogger("etude")

# Shares of a result's norm. Rounding gives a tenth of these or less, and a wrong mask or index gives far more.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2}


@cache
def checked_ops(sizes: ModelSizes, dtype: torch.dtype, device: torch.device) -> Ops:
    """Compiles and tries every kernel. One warning names those that are replaced, with the first cause."""
    if os.environ.get("ETUDE_KERNELS") == "0":
        return Ops()
    try:
        from etude.kernels.triton import TRITON_OPS
    except ImportError as error:
        log.warning(f"Etude's GPU kernels need Triton, so plain torch takes their place, which is slower: {error}")
        return Ops()
    log.info("Checking the GPU kernels. The first run with a model also compiles them.")
    trials, plain = Trials(sizes, dtype, device), Ops()
    faults = {one.name: why for one in fields(Ops) if (why := fault_of(one.name, TRITON_OPS, trials, dtype))}
    if faults:
        log.warning(
            f"Plain torch, which is slower, takes the place of these GPU kernels: {', '.join(faults)}. "
            f"The first {next(iter(faults.values()))}"
        )
    return replace(TRITON_OPS, **{name: getattr(plain, name) for name in faults})


@cache
def checked_dequantize(device: torch.device) -> Callable[..., Tensor]:
    """Chooses the one kernel that is needed outside the fast path too, by whatever reads a quantised weight."""
    if os.environ.get("ETUDE_KERNELS") == "0" or not find_spec("triton"):
        return Ops().dequantize
    from etude.kernels.triton import TRITON_OPS

    sizes = ModelSizes(0, 0, 0, AttentionSpec(1, 1, 1, 1.0), quantized=True)
    for dtype in _TOLERANCE:
        if why := fault_of("dequantize", TRITON_OPS, Trials(sizes, dtype, device), dtype):
            log.warning(f"Plain torch, which is slower, reads the quantised weights. The GPU kernel {why}")
            return Ops().dequantize
    return TRITON_OPS.dequantize


def fault_of(name: str, ops: Ops, trials: Trials, dtype: torch.dtype) -> str | None:
    """Says how an operation fails or differs from its plain twin, if it does."""
    wanted = trials.run(name, getattr(Ops(), name))
    try:
        found = trials.run(name, getattr(ops, name))
    except Exception as error:  # the compiler, its C launcher and the driver each have their own kinds
        return f"failed with {type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    if all(agrees(ours, theirs, dtype) for ours, theirs in zip(found, wanted, strict=True)):
        return None
    return "gave other numbers than plain torch."


def agrees(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results of a computation in `dtype` differ by no more than rounding. NaN never agrees."""
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    return bool((found.float() - wanted.float()).norm() <= _TOLERANCE[dtype] * wanted.float().norm())
