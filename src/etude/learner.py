"""Micro-batches, the backward pass, clipping and the optimiser step. It knows no loss."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from etude.config.optim import OptimConfig
from etude.errors import Diverged, RunError
from etude.model.backend import is_out_of_memory
from etude.model.policy import Policy
from etude.tuners.base import PendingUpdate, Tuner
from etude.types import Trajectory

log = logging.getLogger("etude")
T = TypeVar("T")

MAX_NON_FINITE_IN_A_ROW = 3


@dataclass(frozen=True)
class MicroBatch:
    groups: list[list[Trajectory]]
    actions: slice
    """Where its actions lie among those of the whole batch."""


Batch: TypeAlias = Sequence[Sequence[Trajectory]]
Read: TypeAlias = Callable[[Batch], Tensor]
"""The forward pass, which gives a row of outputs for each action. By default that is its log-prob."""
Loss: TypeAlias = Callable[[Tensor, slice], Tensor]
"""From the outputs for some of a batch's actions, and their place in it, their share of the batch's loss."""


def lying_in(part: slice, lengths: Sequence[int]) -> slice:
    """Which of some runs of actions, laid end to end, make up `part`."""
    ends = list(accumulate(lengths))
    return slice(bisect_right(ends, part.start), bisect_right(ends, part.stop))


def micro_batches(
    batch: Batch, cost: Callable[[Batch], int], budget: int, whole_groups: bool = False
) -> Iterator[MicroBatch]:
    """In order. A group is split, repeating its prompt, only if it is too large by itself."""
    pieces: list[list[Trajectory]] = []
    for group in batch:
        if whole_groups or cost([group]) <= budget:
            pieces.append(list(group))
        else:
            pieces += _fill(group, lambda part: cost([part]) <= budget)
    start = 0
    for groups in _fill(pieces, lambda part: cost(part) <= budget):
        count = sum(len(trajectory.actions) for group in groups for trajectory in group)
        yield MicroBatch(groups, slice(start, start + count))
        start += count


def _fill(items: Sequence[T], fits: Callable[[list[T]], bool]) -> list[list[T]]:
    parts: list[list[T]] = []
    for item in items:
        if parts and fits([*parts[-1], item]):
            parts[-1].append(item)
        else:
            parts.append([item])
    return parts


@dataclass
class Tally:
    updates: int = 0
    skipped: int = 0
    """For a gradient that was not finite."""
    skipped_in_a_row: int = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Learner:
    def __init__(
        self, policy: Policy, tuner: Tuner, config: OptimConfig, temperature: float, *, whole_groups: bool = False
    ) -> None:
        """`whole_groups` is for a loss that needs all of a group's replies at once."""
        assert config.lr is not None and config.micro_batch_tokens is not None
        self.policy, self.tuner = policy, tuner
        self._parameters = dict(policy.trainable())
        self.optimizer = torch.optim.AdamW(
            self._parameters.values(), config.lr, config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._max_norm = config.max_grad_norm
        self._logprobs = partial(policy.logprobs, temperature=temperature)
        self._whole_groups = whole_groups
        self._asked_budget = self.budget = config.micro_batch_tokens
        self.tally = Tally()

    def add_parameters(self, parameters: dict[str, nn.Parameter], rate: float) -> None:
        """That are not the policy's. They have a rate of their own, and are clipped apart."""
        self._parameters |= parameters
        self.optimizer.add_param_group({"params": list(parameters.values()), "lr": rate})

    def outputs(self, batch: Batch, read: Read | None = None) -> Tensor:
        """Without a gradient, and split as `backward` splits it, so that equal weights give equal numbers."""
        with torch.no_grad():
            return self._run(batch, read, loss=None)

    def backward(self, batch: Batch, loss: Loss, read: Read | None = None, *, policy: bool = True) -> Tensor:
        """Takes the gradient of the whole batch's loss, and returns the outputs. `policy` is whether that trains."""

        def slopes() -> Tensor:
            outputs = self.outputs(batch, read).requires_grad_()
            return torch.autograd.grad(loss(outputs, slice(0, len(outputs))), outputs)[0]

        def backward_from(other: Batch, given: Tensor) -> None:
            self._run(other, read, lambda outputs, part: torch.sum(outputs * given[part]))

        if policy:
            self.tuner.before_gradient(PendingUpdate(batch, slopes, backward_from))
            self.optimizer.zero_grad()
        return self._run(batch, read, loss)

    def step(self, *, policy: bool = True) -> float | None:
        """Applies the gradient, and returns its norm before clipping: None if it was not finite, and so dropped."""
        if policy and (extra := self.tuner.extra_loss()) is not None:
            torch.autograd.backward(extra)
        for resting in [parameter for parameter in self.optimizer.state if not parameter.requires_grad]:
            del self.optimizer.state[resting]
        groups = self.optimizer.param_groups[0 if policy else 1 :]
        trained = [[parameter for parameter in group["params"] if parameter.requires_grad] for group in groups]
        for parameter in (parameter for own in trained for parameter in own):
            if parameter.grad is None:  # Adam passes over a missing gradient, but not over one that is zero
                parameter.grad = torch.zeros_like(parameter)
        norms = [torch.nn.utils.get_total_norm([parameter.grad for parameter in own]) for own in trained]
        if all(norm.isfinite() for norm in norms):
            if self._max_norm is not None:
                for own, norm in zip(trained, norms, strict=True):
                    torch.nn.utils.clip_grads_with_norm_(own, self._max_norm, norm)
            self.optimizer.step()
            if policy:
                self.tuner.after_update()
            self.optimizer.zero_grad()
            self.tally.updates += 1
            self.tally.skipped_in_a_row = 0
            return norms[0].item()
        self.optimizer.zero_grad()
        self.tally.skipped += 1
        self.tally.skipped_in_a_row += 1
        if self.tally.skipped_in_a_row >= MAX_NON_FINITE_IN_A_ROW:
            raise Diverged(
                f"{MAX_NON_FINITE_IN_A_ROW} gradients in a row were not finite. None of them was applied. "
                "Lower optim.lr, or look for extreme rewards."
            )
        log.warning("A gradient was not finite, so that update is skipped.")
        return None

    def state_dict(self) -> dict[str, Any]:
        moments = self.optimizer.state
        return {
            "optimizer": {name: moments[p] for name, p in self._parameters.items() if p in moments},
            "budget": {"asked": self._asked_budget, "used": self.budget},
            "tally": self.tally.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates and betas stay as the config has them."""
        saved = state["optimizer"]
        by_index = {index: saved[name] for index, name in enumerate(self._parameters) if name in saved}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": by_index})
        if state["budget"]["asked"] == self._asked_budget:
            self.budget = state["budget"]["used"]
        self.tally.load_state_dict(state["tally"])

    def _run(self, batch: Batch, read: Read | None, loss: Loss | None) -> Tensor:
        while True:
            try:
                return torch.cat([_run_one(part, read or self._logprobs, loss) for part in self._split(batch)])
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed pass's activations.
            self.policy.zero_grad()
            self.optimizer.zero_grad()
            self._halve_budget(batch)

    def _split(self, batch: Batch) -> Iterator[MicroBatch]:
        return micro_batches(batch, self.policy.cost, self.budget, self._whole_groups)

    def _halve_budget(self, batch: Batch) -> None:
        parts = [part.groups for part in self._split(batch)]
        divisible = [part for part in parts if len(part) > 1 or (len(part[0]) > 1 and not self._whole_groups)]
        if not divisible:
            unit, reply = (
                ("row", "data.max_reply_length") if self._whole_groups else ("reply", "rollout.max_new_tokens")
            )
            raise RunError(
                f"Out of memory with one {unit} at a time. Set optim.activation_checkpointing=true, "
                f"or lower data.max_prompt_length or {reply}."
            )
        self.budget = max(1, max(map(self.policy.cost, divisible)) // 2)
        log.warning(f"Out of memory. Trying again with micro-batches of {self.budget} tokens.")


def _run_one(part: MicroBatch, read: Read, loss: Loss | None) -> Tensor:
    outputs = read(part.groups)
    if loss is not None and outputs.requires_grad:  # text alone does not reach a tower that alone trains
        loss(outputs, part.actions).backward()
    return outputs.detach()
