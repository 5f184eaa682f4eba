"""Per-token losses, and the weights that sum them into one loss.

In the formulas, r is a token's probability ratio and A is its advantage.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Returns p / p_other for each token, clamped so that it stays finite."""
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def reply_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Sums `values` [tokens] over each reply, giving [replies].

    The replies lie end to end. `index_add` is avoided because its order of summation on a GPU changes from call to
    call.
    """
    return torch.stack([part.sum() for part in values.split(list(lengths))])


def reply_ratio(logprobs: Tensor, old_logprobs: Tensor, lengths: Sequence[int], *, mean: bool) -> Tensor:
    """Returns for each token the product of its reply's ratios, or with `mean` their geometric mean, as [tokens]."""
    sums = reply_sums(logprobs - old_logprobs, lengths)
    counts = torch.tensor(lengths).to(logprobs.device, non_blocking=logprobs.is_cuda)
    ratios = ratio(sums / counts if mean else sums, sums.new_zeros(()))
    return ratios.repeat_interleave(counts, output_size=len(logprobs))


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None) -> Tensor:
    """Returns PPO's clipped loss, -min(r A, clamp(r, 1 - low, 1 + high) A), for each token.

    With `dual`, the loss is at most -dual A where A is negative.
    """
    bounded = ratios if dual is None else ratios.where(advantages >= 0, ratios.clamp(max=dual))
    return -torch.minimum(bounded * advantages, bounded.clamp(1 - low, 1 + high) * advantages)


def cispo(logprobs: Tensor, ratios: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """Returns the CISPO loss, -min(r, cap) A log p, for each token. No gradient flows through r."""
    return reinforce(logprobs, advantages) * ratios.clamp(max=cap).detach()


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Returns the REINFORCE loss, -A log p, for each token."""
    return -advantages * logprobs


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None = None) -> Tensor:
    """Returns PPO's value loss: half the larger of two squared errors.

    One is the error of `values`, and the other that of `values` clipped to within `clip` of `old_values`.
    """
    near = values if clip is None else old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2


def mismatch_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Returns truncated importance weights, which correct for the gap between the sampler and the trainer."""
    return ratio(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def token_weights(weighting: str, lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """Returns one weight for each reply, by which the loss of each of its tokens is multiplied."""
    if weighting == "reply":
        return [1 / (len(lengths) * length) for length in lengths]
    total = {"token": sum(lengths), "fixed": len(lengths) * max_new_tokens, "sum": len(lengths)}[weighting]
    return [1 / total] * len(lengths)
