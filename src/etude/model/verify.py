"""Decides at load whether a model takes the fast path, by comparing it with the model's own forward pass."""

import random

import torch

from etude.model.decoder import why_unfit
from etude.model.policy import Policy
from etude.types import Trajectory

# Mean absolute differences in log-prob. Rounding gives about a tenth of these; a wrong layer gives far more.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


@torch.no_grad()
def why_not_fast(policy: Policy) -> str | None:
    if reason := why_unfit(policy.network.config):
        return reason
    group = _probe(policy.network.get_input_embeddings().num_embeddings)
    try:
        packed = policy.packed_logprobs([group], temperature=1.0)
    except (AttributeError, TypeError, RuntimeError) as error:
        return f"its layers are not laid out as expected ({error})"
    gap = (packed - policy.padded_logprobs(group, temperature=1.0)).abs().mean().item()
    return None if gap <= _TOLERANCE[policy.backend.dtype] else f"it differs from the model's own pass by {gap:.2g}"


def _probe(vocabulary: int) -> list[Trajectory]:
    rng = random.Random(0)
    prompt, *replies = ([rng.randrange(vocabulary) for _ in range(length)] for length in (8, 9, 6))
    return [Trajectory((*prompt, *reply), tuple(range(8, 8 + len(reply))), ()) for reply in replies]
