"""A small trial of each operation at a model's own sizes, which gives the same tensors whoever computes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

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
    rows_per_group,
    upload,
)
from etude.kernels.ops import Ops
from etude.kernels.quantized import Quantized

_PAGES = 6
_PAGE_TABLE = (3, 1, 0, 4, 2, 5) * 4


@dataclass(frozen=True)
class ModelSizes:
    """All that decides which kernels a model compiles."""

    width: int
    inner: int
    vocabulary: int
    attention: AttentionSpec
    gelu: bool = False
    norms_heads: bool = False
    cap: float | None = None
    sinks: bool = False
    experts: int = 0
    delta_heads: tuple[int, int, int, int] | None = None
    """The gated delta rule's key heads, value heads, key_dim and value_dim."""
    quantized: bool = False


class Trials:
    """Has a method for each field of `Ops`. It returns that operation's outputs, and their gradients if it has any."""

    def __init__(self, sizes: ModelSizes, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes, self._dtype, self._device = sizes, dtype, device
        self._specs = (sizes.attention, replace(sizes.attention, window=20))

    def run(self, name: str, operation: Callable[..., Any]) -> list[Tensor]:
        self._generator = torch.Generator().manual_seed(0)
        with torch.inference_mode(False), torch.enable_grad():
            return [result.detach() for result in getattr(self, name)(operation)]

    def add_norm(self, operation: Callable[..., Any]) -> list[Tensor]:
        hidden, residual, norm = self._normal(5, self._sizes.width), self._normal(5, self._sizes.width), self._norm()
        total, normed = operation(hidden, residual, norm)
        return self._with_gradients([total, operation(normed, None, norm)[1]], [hidden, residual, norm.gain])

    def gated(self, operation: Callable[..., Any]) -> list[Tensor]:
        gate_up = self._normal(5, 2 * self._sizes.inner)
        return self._with_gradients([operation(gate_up, self._sizes.gelu)], [gate_up])

    def rotate(self, operation: Callable[..., Any]) -> list[Tensor]:
        qkv, spec, rotary, norms = self._to_rotate()
        outputs = [operation(qkv, spec, rotary, norms), operation(qkv, spec, None, norms)]
        return self._with_gradients(outputs, [qkv, *(norm.gain for norm in norms or ())])

    @torch.no_grad()
    def rotate_and_store(self, operation: Callable[..., Any]) -> list[Tensor]:
        cache, slots = self._cache(), self._ints([70, 3, 200, 64, 63])
        before = cache.layers[1].clone()
        return [operation(*self._to_rotate(), cache, 1, slots), cache.layers[1] - before]

    def attend_packed(self, operation: Callable[..., Any]) -> list[Tensor]:
        prefix, alone = Run(0, 135, 0, seen_until=203), Run(203, 3, 203, seen_until=206)
        replies = [Run(135, 67, 135, 0, 135, seen_until=202), Run(202, 1, 202, 0, 135, seen_until=203)]
        qkv, runs = self._qkv(206), Runs([prefix, *replies, alone], self._device)
        sinks = self._sinks()
        return self._with_gradients([operation(qkv, spec, runs, *sinks) for spec in self._specs], [qkv, *sinks])

    @torch.no_grad()
    def attend_prefill(self, operation: Callable[..., Any]) -> list[Tensor]:
        runs = Runs([Run(0, 70, 0), Run(70, 9, 2, 0, 200, past=188)], self._device, _PAGE_TABLE)
        qkv, cache = self._qkv(79), self._cache()
        return [operation(qkv, spec, runs, cache, 1, *self._sinks()) for spec in self._specs]

    @torch.no_grad()
    def attend_decode(self, operation: Callable[..., Any]) -> list[Tensor]:
        """One prefix and one reply are long enough for a program to loop over three tiles."""
        together = min(2, rows_per_group(self._specs[0], self._dtype))
        shared = [(first, together, 0, 600) for first in range(0, 2, together)]
        groups = self._ints([*shared, (2, 1, 0, 0), (0, 0, 0, 0)])
        batch = DecodeBatch(self._ints(_PAGE_TABLE), self._ints([2, 4, 5]), self._ints([66, 1, 1100]), groups)
        qkv, cache = self._qkv(3), self._cache()
        return [operation(qkv, spec, batch, cache, 1, *self._sinks()) for spec in self._specs]

    def sample(self, operation: Callable[..., Any]) -> list[Tensor]:
        """A few tokens hold nearly all the weight, so that rounding cannot change a draw."""
        logits, cap = self._logits(8).mul_(0.1), self._sizes.cap
        logits -= 0.7 * (cap or 20)
        logits[:, :: logits.shape[1] // 7 + 1] += 1.4 * (cap or 20)
        sharp = min(1.0, (cap or 20) / 20)
        cuts = [(0, 0, 1, 0), (sharp, 3, 1, 0), (sharp, 0, 0.6, 0), (sharp, 0, 1, 0.8), *[(sharp, 5, 0.7, 0.1)] * 4]
        uniforms, results = upload(torch.linspace(0.93, 0.04, 8), self._device), []
        for settings, cutting in ((cuts, True), ([(row[0], 0, 1, 0) for row in cuts], False)):
            batch = SamplingBatch(upload(settings, self._device, torch.float32), uniforms, cutting)
            tokens, *facts = operation(logits, batch, cap)
            results += [tokens.long(), *facts]
        return results

    def logprobs(self, operation: Callable[..., Any]) -> list[Tensor]:
        return list(operation(*self._to_score()))

    def logit_gradients(self, operation: Callable[..., Any]) -> list[Tensor]:
        given, grads = self._to_score(), self._normal(2, 3).detach().float()
        return [operation(*given, Ops().logprobs(*given), upstream, self._dtype) for upstream in (None, grads)]

    def dequantize(self, operation: Callable[..., Any]) -> list[Tensor]:
        return [operation(codes, 2100, self._dtype) for codes in self._codes(2100)]

    @torch.no_grad()
    def grouped_matmul(self, operation: Callable[..., Any]) -> list[Tensor]:
        """It is tried with few rows and with many, with matrices laid out both ways or quantised, and with a total."""
        width, results = self._sizes.width, []
        for ends in self._expert_ends():
            plain = self._normal(len(ends), 72, width)
            for right in (plain, *(Quantized.of(one, plain.shape, self._dtype) for one in self._codes(plain.numel()))):
                reduced = operation(self._normal(ends[-1], width), right.mT, self._ints(ends))
                total = self._normal(ends[-1], width).detach()
                results += [reduced, operation(reduced, right, self._ints(ends), total)]
        return results

    @torch.no_grad()
    def grouped_outer(self, operation: Callable[..., Any]) -> list[Tensor]:
        return [
            operation(self._normal(ends[-1], 8), self._normal(ends[-1], self._sizes.width), self._ints(ends))
            for ends in self._expert_ends()
        ]

    @torch.no_grad()
    def delta_step(self, operation: Callable[..., Any]) -> list[Tensor]:
        if self._sizes.delta_heads is None:
            return []
        key_heads, heads, key_dim, value_dim = self._sizes.delta_heads
        states = self._normal(4, heads, key_dim, value_dim).detach().float()
        query, key, gates = (
            self._normal(2, key_heads, key_dim),
            self._normal(2, key_heads, key_dim),
            self._normal(2, 2, heads),
        )
        inputs = (query, key, self._normal(2, heads, value_dim), -gates[0].float().abs(), gates[1].sigmoid())
        return [operation(states, upload([2, 0], self._device), upload([2, 3], self._device), *inputs), states]

    def _expert_ends(self) -> list[list[int]]:
        """Returns two ways to deal rows to the experts, in both of which most get none. A dense model has no way."""
        idle = self._sizes.experts - 2
        return [[0] * (idle // 2) + [3] * (idle - idle // 2 + 1) + [rows] for rows in (21, 16 * idle + 70) if idle >= 0]

    def _codes(self, count: int) -> list[Codes]:
        """Returns `count` values in each kind of code: 4 bits, 8 bits, and signed bytes. Most models need none."""
        if not self._sizes.quantized:
            return []
        data = upload(torch.randint(256, (count,), generator=self._generator, dtype=torch.uint8), self._device)
        scales, table = (self._normal(size).detach().float() for size in (-(-count // 64), 256))
        scales = scales.abs() + 1  # so that a fault in any block shows
        kinds = ((data[: count // 2], table[:16]), (data, table), (data, None))
        return [Codes(codes, scales, entries, 64) for codes, entries in kinds]

    def _sinks(self) -> list[Tensor]:
        return [self._normal(self._specs[0].num_heads)] if self._sizes.sinks else []

    def _normal(self, *shape: int) -> Tensor:
        return upload(torch.randn(shape, generator=self._generator), self._device, self._dtype).requires_grad_()

    def _ints(self, values: Sequence[Any]) -> Tensor:
        return upload(values, self._device, torch.int32)

    def _norm(self, width: int | None = None) -> Norm:
        return Norm(self._normal(width or self._sizes.width), 1e-6, 1.0)

    def _qkv(self, rows: int) -> Tensor:
        spec = self._specs[0]
        return self._normal(rows, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)

    def _to_rotate(self) -> tuple[Tensor, AttentionSpec, Rotary, tuple[Norm, Norm] | None]:
        spec = self._specs[0]
        angles = self._normal(5, spec.head_dim // 2).detach().float()
        norms = (self._norm(spec.head_dim), self._norm(spec.head_dim)) if self._sizes.norms_heads else None
        return self._qkv(5), spec, Rotary(angles.cos(), angles.sin()), norms

    def _cache(self) -> PagedCache:
        cache = PagedCache(self._specs, self._dtype, self._device)
        cache.grow(_PAGES)
        for layer in cache.layers:
            layer.copy_(self._normal(_PAGES * PAGE_SIZE, *layer.shape[1:]))
        return cache

    def _logits(self, rows: int) -> Tensor:
        logits = 3 * torch.randn(rows, self._sizes.vocabulary, generator=self._generator)
        logits[:, 1] = -torch.inf
        return upload(logits, self._device)

    def _to_score(self) -> tuple[Tensor, Tensor, float, float | None]:
        return self._logits(3), upload([0, 2, self._sizes.vocabulary - 1], self._device), 0.7, self._sizes.cap

    def _with_gradients(self, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        grads = [self._normal(*output.shape).detach() for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]
