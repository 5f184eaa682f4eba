"""The operations of experts and recurrent layers outside CUDA. Each is a C kernel if one fits, and else its twin."""

from itertools import pairwise

import torch
from torch import Tensor

from etude.kernels import plain
from etude.kernels.cpu.library import kernels_for
from etude.kernels.cpu.products import matmul, own_products
from etude.kernels.cpu.rows import swiglu
from etude.kernels.lazy import dense
from etude.kernels.ops import Ops
from etude.kernels.quantized import Quantized


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    return plain.gated(gate_up, gelu) if gelu else swiglu(*gate_up.chunk(2, dim=1))


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, total: Tensor | None = None) -> Tensor:
    if isinstance(right, Quantized) and left.is_cpu:
        outputs = left.new_zeros(len(left), right.shape[2]) if total is None else total
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start < end:
                matmul(left[start:end], right[expert], outputs[start:end])
        return outputs
    right = dense(right)
    kernels = own_products(right) if right.stride(1) else None
    if not (kernels and kernels.operand == left.dtype == torch.float32):
        return plain.grouped_matmul(left, right, ends, total)
    experts, depth, columns = right.shape
    outputs = left.new_empty(len(left), columns) if total is None else total
    assert left.shape[1] == depth and outputs.is_contiguous() and ends.shape == (experts,) and ends.dtype == torch.int32
    sizes = (experts, depth, columns, total is not None)
    kernels("multiply_groups", left.contiguous(), right, *right.stride(), outputs, ends, *sizes)
    return outputs


def delta_step(states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
    if (kernels := kernels_for(states)) is None:
        return plain.delta_step(states, reads, writes, *inputs)
    query, key, value, *gates = (one.float().contiguous() for one in inputs)
    outputs, sizes = torch.empty_like(value), (*key.shape[:2], *states.shape[1:])
    assert states.dtype == torch.float32 and states.is_contiguous() and reads.dtype == writes.dtype == torch.int64
    kernels("delta_step", states, reads, writes, query, key, value, *gates, outputs, *sizes)
    return outputs.to(inputs[2].dtype)


CPU_OPS = Ops(gated=gated, grouped_matmul=grouped_matmul, delta_step=delta_step)
