"""Triton kernels, each with a plain twin of the same name in `kernels/plain.py`.

No kernel uses an atomic or is tuned by timing, so equal inputs give equal bits. Numbers of rows are never specialised
on, so a kernel is compiled once for a model. Offsets are 64-bit wherever a tensor can pass 2**31 elements.
"""

from etude.kernels.ops import Ops
from etude.kernels.triton import (
    activation,
    codes,
    decode_attention,
    delta,
    grouped,
    logits,
    norm,
    packed_attention,
    rotary,
    sampling,
)

TRITON_OPS = Ops(
    add_norm=norm.add_norm,
    gated=activation.gated,
    rotate=rotary.rotate,
    rotate_and_store=rotary.rotate_and_store,
    attend_packed=packed_attention.attend_packed,
    attend_prefill=packed_attention.attend_prefill,
    attend_decode=decode_attention.attend_decode,
    sample=sampling.sample,
    logprobs=logits.logprobs,
    logit_gradients=logits.logit_gradients,
    dequantize=codes.dequantize,
    grouped_matmul=grouped.grouped_matmul,
    grouped_outer=grouped.grouped_outer,
    delta_step=delta.delta_step,
)
