"""Quick checks at load, against the model's own forward pass."""

import random
from typing import Any

import torch
from torch import Tensor

from etude.model.backend import Backend
from etude.model.decoder import why_unfit
from etude.model.policy import Policy
from etude.types import Trajectory

# Mean absolute differences in log-prob. Rounding gives about a tenth of these; a wrong layer gives far more.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


@torch.no_grad()
def why_not_fast(policy: Policy) -> str | None:
    if reason := why_unfit(policy.network.config):
        return reason
    try:
        packed = policy.packed_logprobs([_probe(policy.network)], temperature=1.0)
    except (AttributeError, TypeError, RuntimeError) as error:
        return f"its layers are not laid out as expected ({error})"
    gap = differs(packed, own_logprobs(policy.network, policy.backend), policy.backend)
    return None if gap is None else f"it differs from the model's own pass by {gap:.2g}"


@torch.no_grad()
def own_logprobs(network: Any, backend: Backend) -> Tensor:
    return Policy(network, backend, fast=False).padded_logprobs(_probe(network), temperature=1.0)


def differs(logprobs: Tensor, other: Tensor, backend: Backend) -> float | None:
    """The mean gap, if it is more than rounding."""
    gap = (logprobs - other).abs().mean().item()
    return None if gap <= _TOLERANCE[backend.dtype] else gap


def _probe(network: Any) -> list[Trajectory]:
    rng, vocabulary = random.Random(0), network.config.get_text_config().vocab_size
    prompt, *replies = ([rng.randrange(vocabulary) for _ in range(length)] for length in (8, 9, 6))
    return [Trajectory((*prompt, *reply), tuple(range(8, 8 + len(reply))), ()) for reply in replies]
