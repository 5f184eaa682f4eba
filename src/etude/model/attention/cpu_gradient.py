"""The backward pass of attention as plain batched products, which a CPU runs several times faster than its kernel."""

import torch
from torch import Tensor

_QUERIES_PER_BLOCK = 128


def with_offset(rows: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """Appends two columns that sum to -offset, so that a product with `with_ones(other)` is rows . other - offset.

    A product sums in float32 and rounds once. Subtracting inside it keeps the difference exact where it is small,
    which is where it matters; subtracting from a rounded bfloat16 product would not.
    """
    coarse = offset.to(dtype)
    return torch.cat([rows.to(dtype), -coarse[..., None], (coarse - offset).to(dtype)[..., None]], dim=-1)


def with_ones(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.cat([rows.to(dtype), rows.new_ones(*rows.shape[:-1], 2, dtype=dtype)], dim=-1)


def attention_gradient(
    query: Tensor, key: Tensor, value: Tensor, grad: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients in the query, key and value, each [batch, heads, length, width].

    With P = exp(scale Q Kᵀ - logsumexp) and D = sum(grad x output) for each query:

        dV = Pᵀ grad      dS = P x (grad Vᵀ - D)      dQ = scale dS K      dK = scale dSᵀ Q

    `query` carries logsumexp / scale and `grad` carries D, by `with_offset`. `key` and `value` are `with_ones`.
    """
    heads, length, width = key.shape[:2], query.shape[2], key.shape[3] - 2
    # Heads that share a key head count as more queries: [batch x key heads, length, sharers, width].
    query, grad = (x.unflatten(1, (heads[1], -1)).transpose(2, 3).flatten(0, 1) for x in (query, grad))
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    grad_query = query.new_empty(*query.shape[:3], width)
    grad_key, grad_value = torch.zeros(2, *key.shape[:2], width)
    block = _QUERIES_PER_BLOCK * (1 if causal else max(1, 1024 // key.shape[1]))
    for start in reversed(range(0, length, block)):  # the largest first, so that each fits where the last one lay
        stop = min(start + block, length)
        seen = slice(stop if causal else None)
        q, g = (x[:, start:stop].contiguous().flatten(1, 2) for x in (query, grad))
        k, v = key[:, seen].contiguous(), value[:, seen].contiguous()
        weights = (q @ k.mT).mul_(scale).exp_()
        if causal:
            future = torch.ones(stop - start, stop - start, dtype=torch.bool).triu_(1)
            weights.unflatten(1, (stop - start, -1))[..., start:].masked_fill_(future[:, None], 0)
        grad_value[:, seen] += weights.mT @ g[..., :width].contiguous()
        grads = weights.mul_(g @ v.mT)
        grad_key[:, seen] += grads.mT @ q[..., :width].contiguous()
        grad_query[:, start:stop] = (grads @ k[..., :width].contiguous()).unflatten(1, (stop - start, -1))
    grad_query = grad_query.mul_(scale).unflatten(0, heads).transpose(2, 3).flatten(1, 2)
    return grad_query, grad_key.mul_(scale).unflatten(0, heads), grad_value.unflatten(0, heads)
