"""The per-token tensors of an online update. Each is [tokens], with the replies' tokens laid end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.advantages import Reply
from etude.kernels.inputs import upload
from etude.optim.micro_batches import lying_in


class TokenOutputs(NamedTuple):
    """Holds what a forward pass gives. What the algorithm does not use is 0."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor

    def stacked(self) -> Tensor:
        """Returns one [tokens, 3] tensor, which is the form that the learner splits and gathers."""
        return torch.stack(self, dim=1)

    @classmethod
    def unstacked(cls, outputs: Tensor) -> "TokenOutputs":
        return cls(*outputs.unbind(1))


@dataclass(frozen=True)
class TokenTargets:
    """Holds all that the loss compares the outputs with. It is fixed before a minibatch is split."""

    lengths: list[int]
    """How many of the tokens each trajectory has."""
    minibatch_tokens: int
    weights: Tensor
    """Each token's weight in the minibatch's loss."""
    advantages: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None
    """None if the step has only one update, whose own log-probs are then the old ones."""
    ref_logprobs: Tensor | None
    teacher_logprobs: Tensor | None
    old_values: Tensor | None
    returns: Tensor | None

    @classmethod
    def of(cls, replies: Sequence[Reply], device: torch.device) -> "TokenTargets":
        def on_device(parts: Iterable[Tensor | None]) -> Tensor | None:
            known = [part for part in parts if part is not None]
            return upload(torch.cat(known), device) if known else None

        trajectories = [(reply.weight, trajectory) for reply in replies for trajectory in reply.episode.trajectories]
        lengths = [len(trajectory.actions) for _, trajectory in trajectories]
        sampled = np.concatenate([trajectory.sampler_logprobs for _, trajectory in trajectories])
        return cls(
            lengths=lengths,
            minibatch_tokens=sum(lengths),
            weights=upload(np.repeat([weight for weight, _ in trajectories], lengths), device, torch.float32),
            advantages=upload(torch.cat([reply.advantages for reply in replies]), device),
            sampler_logprobs=upload(sampled, device, torch.float32),
            old_logprobs=on_device(reply.old_logprobs for reply in replies),
            ref_logprobs=on_device(reply.ref_logprobs for reply in replies),
            teacher_logprobs=on_device(reply.teacher_logprobs for reply in replies),
            old_values=on_device(reply.old_values for reply in replies),
            returns=on_device(reply.returns for reply in replies),
        )

    def __getitem__(self, part: slice) -> "TokenTargets":
        """Returns the targets of a stretch of whole trajectories."""
        tensors = {name: value[part] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, lengths=self.lengths[lying_in(part, self.lengths)], **tensors)  # type: ignore[arg-type]
