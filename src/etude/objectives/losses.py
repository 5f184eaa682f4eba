"""Per-token losses, and the weights that sum them into one."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """p / p_other, bounded so that it stays finite."""
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def reply_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """For replies that lie end to end. Not by `index_add`, whose order on a GPU changes from call to call."""
    return torch.stack([part.sum() for part in values.split(list(lengths))])


def reply_ratio(logprobs: Tensor, old_logprobs: Tensor, lengths: Sequence[int], *, mean: bool) -> Tensor:
    """For each token, the product of its reply's ratios, or their geometric mean."""
    sums = reply_sums(logprobs - old_logprobs, lengths)
    counts = torch.tensor(lengths).to(logprobs.device, non_blocking=logprobs.is_cuda)
    ratios = ratio(sums / counts if mean else sums, sums.new_zeros(()))
    return ratios.repeat_interleave(counts, output_size=len(logprobs))


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None) -> Tensor:
    """-min(r A, clamp(r, 1 - low, 1 + high) A). With `dual`, at most -dual A where A is negative."""
    bounded = ratios if dual is None else ratios.where(advantages >= 0, ratios.clamp(max=dual))
    return -torch.minimum(bounded * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def cispo(logprobs: Tensor, ratios: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """-sg(min(r, cap)) A log p."""
    return reinforce(logprobs, advantages) * ratios.clamp(max=cap).detach()


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """-A log p."""
    return -advantages * logprobs


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None = None) -> Tensor:
    """Half the larger squared error: of the value, or of the value kept within `clip` of the old one."""
    near = values if clip is None else old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2


def mismatch_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for tokens having been drawn from the sampler's rounding of the policy."""
    return ratio(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def token_weights(weighting: str, lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """The weight of each token of each reply."""
    if weighting == "reply":
        return [1 / (len(lengths) * length) for length in lengths]
    total = {"token": sum(lengths), "fixed": len(lengths) * max_new_tokens, "sum": len(lengths)}[weighting]
    return [1 / total] * len(lengths)
