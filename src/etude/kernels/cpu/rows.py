"""Row-wise kernels: RMSNorm, SwiGLU, rotary embeddings and softmax. None saves more than its inputs for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.cpu.library import Kernels, kernels_for


def rms_norm(hidden: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Applies RMSNorm to `hidden` [..., width], with the float32 weight `gain` [width]."""
    if (kernels := kernels_for(hidden)) is None:
        return functional.rms_norm(hidden.float(), gain.shape, gain, epsilon).to(hidden.dtype)
    return _run(_Norm, kernels, hidden.contiguous(), gain, float(epsilon))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up. Both inputs are [rows, width]."""
    kernels = kernels_for(gate)
    if kernels is None or (gate.stride(), gate.dtype) != (up.stride(), up.dtype) or gate.stride(1) != 1:
        return functional.silu(gate) * up
    return _run(_Swiglu, kernels, gate, up)


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Applies rotary embeddings to `heads` [rows, heads, head_dim].

    `cos` and `signed_sin` are [rows, 1, head_dim], and the first half of `signed_sin` is negated.
    """
    if (kernels := kernels_for(heads)) is None or not heads.dtype == cos.dtype == signed_sin.dtype:
        return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), signed_sin)
    return _run(_Rotation, kernels, heads, cos.contiguous(), signed_sin.contiguous())


def softmax_(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites `logits` [rows, vocabulary] with their probabilities, without a gradient.

    Returns each row's largest logit, normaliser and entropy.
    A log-prob is (logit - largest) / temperature - normaliser.
    """
    if (kernels := kernels_for(logits)) and logits.is_contiguous():
        facts = torch.empty(len(logits), 3, dtype=torch.float32)
        kernels("softmax", logits, facts, *logits.shape, float(temperature))
        return facts[:, 0], facts[:, 1], facts[:, 2]
    largest = logits.amax(-1).float()
    logprobs = (logits - largest[:, None]).div_(temperature).log_softmax(-1)
    normaliser = -logprobs.amax(-1)
    logprobs.clamp_(min=torch.finfo(torch.float32).min)  # so that 0 x -inf never arises
    probabilities = logprobs.exp()
    logits.copy_(probabilities)
    return largest, normaliser, -probabilities.mul_(logprobs).sum(-1)


def _run(function: Any, kernels: Kernels, *arguments: Any) -> Tensor:
    """Runs a kernel, and skips autograd when gradients are off: its overhead exceeds a decoding step's kernel."""
    result: Tensor = (function.apply if torch.is_grad_enabled() else function.forward)(kernels, *arguments)
    return result


class _KeepingInputs(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.kernels, ctx.last = inputs[0], None if isinstance(inputs[-1], Tensor) else inputs[-1]
        ctx.save_for_backward(*(one for one in inputs if isinstance(one, Tensor)))


class _Norm(_KeepingInputs):
    @staticmethod
    def forward(kernels: Kernels, hidden: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        assert gain.shape == hidden.shape[-1:] and gain.dtype == torch.float32
        outputs = torch.empty_like(hidden)
        kernels("norm", hidden, gain, outputs, hidden.numel() // len(gain), len(gain), epsilon)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gain = ctx.saved_tensors
        outputs, sizes = torch.empty_like(hidden), (hidden.numel() // len(gain), len(gain))
        ctx.kernels("norm_gradient", hidden, gain, grad.contiguous(), outputs, *sizes, ctx.last)
        if not ctx.needs_input_grad[2]:
            return None, outputs, None, None
        normed = functional.rms_norm(hidden.float(), gain.shape, eps=ctx.last)
        return None, outputs, normed.mul_(grad).flatten(0, -2).sum(0), None


class _Swiglu(_KeepingInputs):
    @staticmethod
    def forward(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        outputs = gate.new_empty(gate.shape)
        kernels("swiglu", gate, up, gate.stride(0), outputs, *gate.shape)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        ctx.kernels("swiglu_gradient", gate, up, gate.stride(0), grad.contiguous(), *grads, *gate.shape)
        return None, *grads


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(kernels: Kernels, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        assert cos.shape == signed_sin.shape == (len(heads), 1, heads.shape[2])
        heads, outputs = with_whole_rows(heads), heads.new_empty(heads.shape)
        kernels("rotate", heads, heads.stride(0), cos, signed_sin, outputs, *heads.shape)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.kernels = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, signed_sin = ctx.saved_tensors
        return None, _Rotation.forward(ctx.kernels, grad, cos, signed_sin.roll(cos.shape[-1] // 2, -1)), None, None


def with_whole_rows(heads: Tensor) -> Tensor:
    """Returns `heads` [rows, heads, head_dim] with each row contiguous. There may still be gaps between rows."""
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()
