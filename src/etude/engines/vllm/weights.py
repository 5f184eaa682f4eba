"""Writes the policy to a folder that a server can load."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from etude.errors import RunError
from etude.kernels.lazy import dense
from etude.model.loading import sketch_network, without_progress_bars
from etude.model.policy import Policy

_MARKED_PAIRS, _MARK_SCALE = 8, 100


def has_tied_head(policy: Policy) -> bool:
    return bool(_plain_network(policy).all_tied_weights_keys)


def tokens_to_mark(policy: Policy) -> tuple[range, range]:
    """Returns two adjacent ranges of ordinary tokens, each of which `write_merged` can mark."""
    middle = len(policy.network.get_input_embeddings().weight) // 2
    return range(middle - 2 * _MARKED_PAIRS, middle), range(middle, middle + 2 * _MARKED_PAIRS)


@torch.no_grad()
def write_merged(policy: Policy, folder: Path, *, with_tied_head: bool = False, marked: Sequence[int] = ()) -> None:
    """Writes the merged weights. The policy goes on training, so it is only read.

    The embeddings of the `marked` tokens become long vectors in opposite pairs. A head that is tied to them then
    makes one of those tokens the most likely, after any prompt whose embeddings are not all 0.
    """
    network, dtype, plain = policy.network, policy.backend.dtype, _plain_network(policy)
    tied = plain.all_tied_weights_keys
    tensors = {name: dense(attrgetter(name)(network)) for name in plain.state_dict()}
    for name, source in tied.items():
        head = tensors.pop(name)
        if head is not tensors[source] and not torch.equal(head, tensors[source]):
            raise RunError(
                f"The tuner has changed {name} apart from {source}, and vLLM ties the two. "
                "Leave the head out of tuner.target_modules, or use the native engine."
            )
    state = {name: tensor.to("cpu", dtype if tensor.is_floating_point() else None) for name, tensor in tensors.items()}
    for name, source in tied.items():
        if marked:
            state[source], rows = state[source].clone(), list(marked)
            state[source][rows[::2]] *= _MARK_SCALE
            state[source][rows[1::2]] = -state[source][rows[::2]]
        if with_tied_head:
            state[name] = state[source].clone()
    with without_progress_bars():
        plain.save_pretrained(folder, state_dict={name: tensor.contiguous() for name, tensor in state.items()})


def _plain_network(policy: Policy) -> Any:
    """Returns the policy's network with no tuner and no weights."""
    return sketch_network(policy.network.config, policy.backend.dtype)
