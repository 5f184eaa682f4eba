"""The per-token losses that `algorithm.loss` can name. Each is one function, registered under its name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from etude.algorithms.user_functions import user_loss
from etude.config.algorithm import OnlineConfig
from etude.objectives import losses


@dataclass(frozen=True)
class LossInputs:
    """Holds the reply tokens of one micro-batch, laid end to end. Every tensor is [tokens], in float32."""

    logprobs: Tensor
    """The log-probs under the weights being trained. Only these carry a gradient."""
    old_logprobs: Tensor
    """The log-probs under the weights at the start of the step."""
    advantages: Tensor
    lengths: list[int]
    """How many of the tokens each reply has."""


PolicyLoss: TypeAlias = Callable[[LossInputs, OnlineConfig], Tensor]
"""Returns a loss for each token, as [tokens]. The caller adds the KL and entropy terms, and weights and sums them."""

POLICY_LOSSES: dict[str, PolicyLoss] = {}


def register_loss(name: str) -> Callable[[PolicyLoss], PolicyLoss]:
    """Registers a loss. Its name also goes in `LOSSES` in `config/algorithm.py`, which is read without torch."""
    return lambda loss: POLICY_LOSSES.setdefault(name, loss)


def policy_loss(name_or_code: str | Callable[..., Any]) -> PolicyLoss:
    """Returns the registered loss of that name, or else the user's own function, called on one reply at a time."""
    if name_or_code in POLICY_LOSSES:
        return POLICY_LOSSES[str(name_or_code)]
    of_one_reply = user_loss(name_or_code)

    def loss(inputs: LossInputs, config: OnlineConfig) -> Tensor:
        columns = (inputs.logprobs, inputs.old_logprobs, inputs.advantages)
        return torch.cat(list(map(of_one_reply, *(column.split(inputs.lengths) for column in columns))))

    return loss


def ratios(inputs: LossInputs, config: OnlineConfig) -> Tensor:
    """Returns each token's importance ratio: its own, or its reply's, as `algorithm.ratio` says."""
    if config.resolved.ratio == "token":
        return losses.ratio(inputs.logprobs, inputs.old_logprobs)
    return losses.reply_ratio(
        inputs.logprobs, inputs.old_logprobs, inputs.lengths, mean=config.resolved.ratio == "mean"
    )


@register_loss("clip")
def clip(inputs: LossInputs, config: OnlineConfig) -> Tensor:
    low, high = config.resolved.clip_low, config.resolved.clip_high
    return losses.clipped_surrogate(ratios(inputs, config), inputs.advantages, low, high, config.dual_clip)


@register_loss("cispo")
def cispo(inputs: LossInputs, config: OnlineConfig) -> Tensor:
    return losses.cispo(inputs.logprobs, ratios(inputs, config), inputs.advantages, config.cispo_cap)


@register_loss("reinforce")
def reinforce(inputs: LossInputs, config: OnlineConfig) -> Tensor:
    return losses.reinforce(inputs.logprobs, inputs.advantages)
