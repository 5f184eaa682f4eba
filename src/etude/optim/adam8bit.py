"""AdamW with its two moments in a byte each, which takes a quarter of the memory.

A block of a matrix's row has one float32 scale, its largest size. A byte holds a moment's size on a logarithmic scale
of 16 octaves below that: in 7 bits and a sign for the first moment, and in 8 bits for the second moment's root.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from etude.distributed.shards import first_row, local

_BLOCK, _OCTAVES = 256, 16
_VALUES_AT_ONCE = 1 << 20
_MOMENTS = {"exp_avg": (torch.int8, 127), "exp_avg_sq": (torch.uint8, 255)}
"""Each moment's dtype, and the code of a block's largest size."""
_STORED = torch.float8_e4m3fn
"""The dtype that the codes are labelled with, since torch saves sharded tensors only of floating types."""


class AdamW8bit(torch.optim.Optimizer):
    """Vectors keep float32 moments. Blocks lie within rows, so that the state can be sharded as the weights are."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float):
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": 1e-8})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                state = self.state[parameter] = self.state[parameter] or _start(parameter)
                state["step"] += 1
                rows = max(1, _VALUES_AT_ONCE // math.prod(parameter.shape[1:]))
                for start in range(0, len(local(parameter)), rows):
                    weights, grads = (local(one)[start : start + rows] for one in (parameter, parameter.grad))
                    moments = {key: local(one)[start : start + rows] for key, one in state.items() if key != "step"}
                    place = (first_row(parameter) + start) * math.prod(parameter.shape[1:])
                    _update(weights, grads, moments, group, int(state["step"]), place)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the moments as they are, where torch would cast them to their weights' dtype."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in state_dict["state"].items():
            device = parameters[index].device
            self.state[parameters[index]] = {
                key: one if key == "step" else one.to(device) for key, one in state.items()
            }


def _start(parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros(())}
    if parameter.dim() == 1:
        return state | {name: torch.zeros_like(parameter) for name in _MOMENTS}
    block = math.gcd(parameter.shape[-1], _BLOCK)
    firsts = parameter[..., :: block if block >= 32 else parameter.shape[-1]]
    for name in _MOMENTS:
        state[name] = torch.zeros_like(parameter, dtype=_STORED, memory_format=torch.contiguous_format)
        state[f"{name}_scale"] = torch.zeros_like(firsts, memory_format=torch.contiguous_format)
    return state


def _update(
    weights: Tensor, grads: Tensor, moments: dict[str, Tensor], group: dict[str, Any], step: int, place: int
) -> None:
    """Updates some rows of a weight. `place` is the index of their first value in the whole weight."""
    (first_beta, second_beta), rate = group["betas"], group["lr"]
    mean, root = (_decoded(moments, name) for name in _MOMENTS)
    mean = mean.lerp(grads, 1 - first_beta)
    root = root.square().lerp_(grads.square(), 1 - second_beta).sqrt_()
    spread = (root / math.sqrt(1 - second_beta**step)).add_(group["eps"])
    weights.mul_(1 - rate * group["weight_decay"]).addcdiv_(mean, spread, value=-rate / (1 - first_beta**step))
    # A step moves the second moment by far less than one code, so rounding to the nearest would never change it.
    # This sequence is spread evenly over [0, 1) for each value, and needs no generator.
    places = torch.arange(place, place + weights.numel(), device=weights.device).view(weights.shape)
    dither = (places * 2654435769 + step * 3242174889).bitwise_and_(2**32 - 1).float() / 2**32
    for name, values in zip(_MOMENTS, (mean, root), strict=True):
        _encode(moments, name, values, dither)


def _decoded(moments: dict[str, Tensor], name: str) -> Tensor:
    if (scales := moments.get(f"{name}_scale")) is None:
        return moments[name]
    dtype, top = _MOMENTS[name]
    codes = moments[name].view(dtype).float().unflatten(-1, (scales.shape[-1], -1))
    sizes: Tensor = ((codes.abs() - top) * (_OCTAVES / top)).exp2_()
    return sizes.mul_(codes.sign()).mul_(scales[..., None]).flatten(-2)


def _encode(moments: dict[str, Tensor], name: str, values: Tensor, dither: Tensor) -> None:
    if (scales := moments.get(f"{name}_scale")) is None:
        moments[name].copy_(values)
        return
    (dtype, top), sizes = _MOMENTS[name], values.abs().unflatten(-1, (scales.shape[-1], -1))
    scales.copy_(sizes.amax(-1))
    levels = sizes.div_(scales[..., None].clamp(min=1e-37)).log2_().flatten(-2).mul_(top / _OCTAVES).add_(top)
    # A tiny first moment may become 0. A tiny second one may not, since the update is divided by it.
    codes = levels.add_(dither).floor_().clamp_(int(name == "exp_avg_sq"), top).mul_(values.sign())
    moments[name].view(dtype).copy_(codes)
