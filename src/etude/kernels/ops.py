"""The operations that the sampler and the trainer run on a GPU, as one table of functions."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from etude.kernels import plain


@dataclass(frozen=True)
class Ops:
    """Each is a Triton kernel or its plain twin. `kernels/plain.py` says what each one computes."""

    add_norm: Callable[..., tuple[Tensor, Tensor]] = plain.add_norm
    gated: Callable[..., Tensor] = plain.gated
    rotate: Callable[..., Tensor] = plain.rotate
    rotate_and_store: Callable[..., Tensor] = plain.rotate_and_store
    attend_packed: Callable[..., Tensor] = plain.attend_packed
    attend_prefill: Callable[..., Tensor] = plain.attend_prefill
    attend_decode: Callable[..., Tensor] = plain.attend_decode
    sample: Callable[..., Tensor] = plain.sample
    logprobs: Callable[..., Tensor] = plain.logprobs
    logit_gradients: Callable[..., Tensor] = plain.logit_gradients
    dequantize: Callable[..., Tensor] = plain.dequantize
    grouped_matmul: Callable[..., Tensor] = plain.grouped_matmul
    grouped_outer: Callable[..., Tensor] = plain.grouped_outer
    delta_step: Callable[..., Tensor] = plain.delta_step

    @property
    def can_be_recorded(self) -> bool:
        """Whether a CUDA graph can hold a decoding step. The plain twins read the cache's tensors, which move."""
        return self.rotate_and_store is not plain.rotate_and_store and self.attend_decode is not plain.attend_decode
