"""What each Triton kernel computes, in plain torch. A kernel that differs from its twin is replaced by it."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from etude.kernels.inputs import (
    PAGE_SIZE,
    AttentionSpec,
    Codes,
    DecodeBatch,
    Norm,
    PagedCache,
    Rotary,
    Run,
    Runs,
    SamplingBatch,
)
from etude.kernels.lazy import dense

_KEYS_AT_ONCE = 1 << 16


def add_norm(hidden: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Returns `hidden + residual` and its RMS norm, all [rows, width]."""
    total = hidden if residual is None else hidden + residual
    return total, _normed(total, norm).to(total.dtype)


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    """Returns activation(gate) x up for [rows, 2 x inner] inputs. The activation is SiLU, or the tanh form of GELU."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return ((functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up).to(gate_up.dtype)


def rotate(qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: tuple[Norm, Norm] | None) -> Tensor:
    """Returns `qkv` with its queries and keys normed and rotated, where the layer does either."""
    *heads, values = qkv.float().split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
    first, second = torch.cat(list(map(_normed, heads, norms)) if norms else heads, dim=1).chunk(2, dim=2)
    if rotary:
        cos, sin = rotary.cos[:, None], rotary.sin[:, None]
        first, second = first * cos - second * sin, second * cos + first * sin
    return torch.cat([torch.cat([first, second], dim=2), values], dim=1).to(qkv.dtype)


def rotate_and_store(
    qkv: Tensor,
    spec: AttentionSpec,
    rotary: Rotary | None,
    norms: tuple[Norm, Norm] | None,
    cache: PagedCache,
    layer: int,
    slots: Tensor,
) -> Tensor:
    """Does what `rotate` does, and writes each row's keys and values to its slot of the cache. `slots` is [rows]."""
    qkv = rotate(qkv, spec, rotary, norms)
    cache.layers[layer].index_copy_(0, slots.long(), qkv[:, spec.num_heads :])
    return qkv


def attend_packed(qkv: Tensor, spec: AttentionSpec, runs: Runs, sinks: Tensor | None = None) -> Tensor:
    """Attends each row to its prefix and its own past, which are rows of `qkv`. Returns [rows, heads, head_dim].

    `sinks` is [heads]: for each head, the score of one more key, whose value is 0.
    """

    def seen(run: Run) -> Tensor:
        parts = ((run.prefix, run.prefix_length), (run.own_start, run.length))
        return torch.cat([qkv[start : start + length, spec.num_heads :] for start, length in parts])

    return torch.cat([_attend_run(qkv, spec, run, seen(run), sinks) for run in runs.runs])


def attend_prefill(
    qkv: Tensor, spec: AttentionSpec, runs: Runs, cache: PagedCache, layer: int, sinks: Tensor | None = None
) -> Tensor:
    """Attends as `attend_packed` does, but to keys and values in the cache, where those of `qkv` already are."""

    def seen(run: Run) -> Tensor:
        assert runs.page_table is not None
        parts = ((run.prefix, run.prefix_length), (run.own_start, run.past + run.length))
        slots = [_slots(runs.page_table, start, torch.arange(length, device=qkv.device)) for start, length in parts]
        return cache.layers[layer][torch.cat(slots)]

    return torch.cat([_attend_run(qkv, spec, run, seen(run), sinks) for run in runs.runs])


def attend_decode(
    qkv: Tensor, spec: AttentionSpec, batch: DecodeBatch, cache: PagedCache, layer: int, sinks: Tensor | None = None
) -> Tensor:
    """Attends one new token of each sequence to all of that sequence in the cache. Returns [rows, heads, head_dim]."""
    prefix, prefix_lengths = batch.groups[:, 2:].repeat_interleave(batch.groups[:, 1], dim=0).T[:, :, None]
    last = prefix_lengths + batch.own_lengths[:, None] - 1
    depths = torch.arange(int(last.max()) + 1, device=qkv.device)
    seen = (depths <= last) & (last - depths < spec.window)
    depths = torch.minimum(depths, last)  # a slot that was never written may hold NaN, which no mask would hide
    in_prefix = depths < prefix_lengths
    starts, offsets = (
        prefix.where(in_prefix, batch.own_start[:, None]),
        depths.where(in_prefix, depths - prefix_lengths),
    )
    slots = _slots(batch.page_table, starts, offsets)
    rows = max(1, _KEYS_AT_ONCE // slots.shape[1])
    outputs = [
        _attention(queries[:, None], cache.layers[layer][own_slots], own_seen[:, None], spec, sinks)[:, 0]
        for queries, own_slots, own_seen in zip(*(part.split(rows) for part in (qkv, slots, seen)), strict=True)
    ]
    return torch.cat(outputs)


def sample(logits: Tensor, batch: SamplingBatch, cap: float | None) -> Tensor:
    """Draws a token from each row of float32 `logits`, which are -inf for banned tokens and not yet soft-capped.

    Returns [3, rows] in float32: the token, its log-prob before any cut, and the entropy of that distribution.
    """
    temperature, top_k, top_p, min_p = batch.settings.T[:, :, None]
    every = _logprobs(logits, temperature.where(temperature > 0, 1.0), cap)
    weights = every.exp()
    entropies = torch.special.entr(weights).sum(1)
    if batch.cuts:
        likeliest = weights.sort(descending=True).values
        least = likeliest.gather(1, top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1]).long() - 1)
        likeliest = likeliest * (likeliest >= least)
        kept = (likeliest.cumsum(1) - likeliest < top_p * likeliest.sum(1, keepdim=True)).sum(1, keepdim=True)
        least = torch.maximum(least, likeliest.gather(1, (kept - 1).clamp(min=0)) * (top_p < 1))
        weights = weights * (weights >= torch.maximum(least, min_p * likeliest[:, :1]))
    running = weights.cumsum(1)
    passed = (running <= batch.uniforms[:, None] * running[:, -1:]) & (running < running[:, -1:])
    tokens = passed.sum(1).where(temperature[:, 0] > 0, every.argmax(1))
    return torch.stack([tokens.float(), every.gather(1, tokens[:, None])[:, 0], entropies])


def logprobs(logits: Tensor, tokens: Tensor, temperature: float, cap: float | None) -> Tensor:
    """Returns [3, rows]: the log-prob of each row's token, the row's entropy, and the log of its normaliser."""
    every = _logprobs(logits, temperature, cap)
    picked, entropies = every.gather(1, tokens[:, None])[:, 0], torch.special.entr(every.exp()).sum(1)
    return torch.stack([picked, entropies, (_capped(logits, cap) / temperature).logsumexp(1)])


def logit_gradients(
    logits: Tensor,
    tokens: Tensor,
    temperature: float,
    cap: float | None,
    found: Tensor,
    grads: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Returns a gradient in the logits, as [rows, vocabulary] in `dtype`. `found` is what `logprobs` gave.

    `grads` is [2, rows]: the gradients in the log-probs and in the entropies. With None, they are 1 and 0.
    """
    every = _logprobs(logits, temperature, cap)
    probabilities = every.exp()
    result = (-probabilities).scatter_(1, tokens[:, None], -found[0, :, None].expm1())
    if grads is not None:
        in_entropy = torch.special.entr(probabilities) - probabilities * found[1, :, None]
        result = result * grads[0, :, None] + in_entropy * grads[1, :, None]
    if cap is not None:
        result = result * (1 - torch.tanh(logits / cap).square())
    return (result / temperature).to(dtype)


def dequantize(codes: Codes, count: int, dtype: torch.dtype) -> Tensor:
    """Returns the first `count` quantised values, as [count]."""
    data = codes.data if codes.bits == 8 else torch.stack([codes.data >> 4, codes.data & 15], dim=1).flatten()
    values = data.view(torch.int8).float() if codes.table is None else codes.table.index_select(0, data.int())
    blocks = functional.pad(values[:count], (0, -count % codes.block)).view(-1, codes.block)
    return (blocks * codes.scales[:, None]).flatten()[:count].to(dtype)


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, total: Tensor | None = None) -> Tensor:
    """Multiplies each expert's rows of `left` [rows, depth] by its matrix in `right` [experts, depth, columns].

    The rows are sorted by expert, and `ends` is [experts] in int32: the row after each one's last. The result has the
    dtype of `left`, and is added to `total` if that is given. `right` may be quantised.
    """
    product = functional.grouped_mm(_aligned(left), _aligned(dense(right.to(left.dtype))), offs=ends)
    return product.contiguous() if total is None else total.add_(product)


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns leftᵀ right over each expert's rows, as [experts, left's columns, right's columns] in float32."""
    return functional.grouped_mm(_aligned(left).T, _aligned(right), offs=ends).float().contiguous()


def delta_step(states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
    """Takes one step of the gated delta rule for each row, and returns [rows, heads, value_dim].

        S = exp(log_decay) S      S += strength k (v - Sᵀ k)ᵀ      output = Sᵀ q / sqrt(key_dim)

    A row's S is read from its entry of `reads` in `states` [slots, heads, key_dim, value_dim], and written to its
    entry of `writes`. The inputs are q and k, which are [rows, key heads, key_dim] and get unit length here, then v as
    [rows, heads, value_dim], and log_decay and strength as [rows, heads].
    """
    query, key, value, log_decay, strength = (one.float() for one in inputs)
    query, key = (unit_heads(one, value.shape[1])[:, :, None] for one in (query, key))
    state = states.index_select(0, reads) * log_decay.exp()[..., None, None]
    state = torch.addcmul(state, key.mT, (value[:, :, None] - key @ state) * strength[..., None, None])
    states.index_copy_(0, writes, state)
    outputs: Tensor = (query @ state)[:, :, 0] * key.shape[-1] ** -0.5
    return outputs.to(inputs[2].dtype)


def unit_heads(heads: Tensor, count: int) -> Tensor:
    """Scales each head of [rows, heads, dim] to length 1, and repeats each in place until there are `count`."""
    unit = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit[:, :, None].expand(-1, -1, count // heads.shape[1], -1).flatten(1, 2)


def attention_by_scores(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Attends over [batch, heads, length, head_dim] inputs, with the cap and the sinks that torch's function lacks."""
    scores = _capped((queries @ keys.mT).float() * spec.scale, spec.cap).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def _aligned(matrices: Tensor) -> Tensor:
    """Returns the same values with rows or columns that start at multiples of 16 bytes, as `grouped_mm` needs."""
    unit, (least, most) = 16 // matrices.element_size(), sorted(matrices.stride()[-2:])
    if least == 1 and most % unit == 0:
        return matrices
    width = matrices.shape[-1]
    return matrices.new_empty(*matrices.shape[:-1], width + -width % unit)[..., :width].copy_(matrices)


def _normed(states: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(states.float(), norm.gain.shape, norm.gain.float() + norm.offset, norm.eps)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.where(logits.isneginf(), torch.tanh(logits / cap) * cap)


def _logprobs(logits: Tensor, temperature: Tensor | float, cap: float | None) -> Tensor:
    return (_capped(logits, cap) / temperature).log_softmax(1)


def _slots(page_table: Tensor, start: Tensor | int, offsets: Tensor) -> Tensor:
    return page_table[start + offsets // PAGE_SIZE].long() * PAGE_SIZE + offsets % PAGE_SIZE


def _attend_run(qkv: Tensor, spec: AttentionSpec, run: Run, keys_and_values: Tensor, sinks: Tensor | None) -> Tensor:
    """The run's queries are the last tokens of `keys_and_values`, which is [length, 2 x kv heads, head_dim]."""
    depths = torch.arange(len(keys_and_values), device=qkv.device)
    distances = depths[-run.length :, None] - depths
    seen = (distances >= 0) & (distances < spec.window)
    return _attention(qkv[None, run.start : run.start + run.length], keys_and_values[None], seen[None], spec, sinks)[0]


def _attention(qkv: Tensor, keys_and_values: Tensor, seen: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    """Takes [batch, length, heads, head_dim] states and a [batch, queries, keys] mask."""
    keys, values = keys_and_values.transpose(1, 2).repeat_interleave(spec.group_size, dim=1).chunk(2, dim=1)
    queries = qkv[:, :, : spec.num_heads].transpose(1, 2)
    if sinks is not None or spec.cap:
        return attention_by_scores(queries, keys, values, seen[:, None], spec, sinks).transpose(1, 2)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN would build a plan for each shape
        outputs = functional.scaled_dot_product_attention(queries, keys, values, seen[:, None], scale=spec.scale)
    return outputs.transpose(1, 2)
