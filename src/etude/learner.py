"""Micro-batches, the backward pass, clipping and the optimiser step. It knows no loss."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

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
Loss: TypeAlias = Callable[[Tensor, slice], Tensor]
"""From the log-probs of some of a batch's actions, and their place in it, their share of the batch's loss."""


def micro_batches(batch: Batch, cost: Callable[[Batch], int], budget: int) -> Iterator[MicroBatch]:
    """In order. A group is split, repeating its prompt, only if it is too large by itself."""
    pieces: list[list[Trajectory]] = []
    for group in batch:
        if cost([group]) <= budget:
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
    def __init__(self, policy: Policy, tuner: Tuner, config: OptimConfig, temperature: float) -> None:
        assert config.lr is not None and config.micro_batch_tokens is not None
        self.policy, self.tuner = policy, tuner
        self._parameters = policy.trainable()
        self.optimizer = torch.optim.AdamW(
            self._parameters.values(), config.lr, config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._max_norm = config.max_grad_norm
        self._temperature = temperature
        self._asked_budget = self.budget = config.micro_batch_tokens
        self.tally = Tally()

    def logprobs(self, batch: Batch) -> Tensor:
        """Without a gradient, and split as `backward` splits it, so that equal weights give equal numbers."""
        with torch.no_grad():
            return self._run(batch, loss=None)

    def backward(self, batch: Batch, loss: Loss) -> Tensor:
        """Accumulates the gradient of the whole batch's loss. Returns the log-probs."""

        def slopes() -> Tensor:
            logprobs = self.logprobs(batch).requires_grad_()
            return torch.autograd.grad(loss(logprobs, slice(None)), logprobs)[0]

        def backward_from(other: Batch, given: Tensor) -> None:
            self._run(other, lambda logprobs, part: logprobs @ given[part])

        self.tuner.before_gradient(PendingUpdate(batch, slopes, backward_from))
        return self._run(batch, loss)

    def step(self) -> float | None:
        """Applies the gradient, and returns its norm before clipping: None if it was not finite, and so dropped."""
        if (extra := self.tuner.extra_loss()) is not None:
            torch.autograd.backward(extra)
        parameters = [parameter for parameter in self._parameters.values() if parameter.requires_grad]
        for resting in self.optimizer.state.keys() - set(parameters):
            del self.optimizer.state[resting]
        for parameter in parameters:
            if parameter.grad is None:  # Adam passes over a missing gradient, but not over one that is zero
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if norm.isfinite():
            if self._max_norm is not None:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm)
            self.optimizer.step()
            self.tuner.after_update()
            self.optimizer.zero_grad()
            self.tally.updates += 1
            self.tally.skipped_in_a_row = 0
            return norm.item()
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

    def _run(self, batch: Batch, loss: Loss | None) -> Tensor:
        while True:
            try:
                parts = micro_batches(batch, self.policy.cost, self.budget)
                return torch.cat([self._run_one(part, loss) for part in parts])
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed pass's activations.
            self.policy.zero_grad()
            self._halve_budget(batch)

    def _run_one(self, part: MicroBatch, loss: Loss | None) -> Tensor:
        logprobs = self.policy.logprobs(part.groups, self._temperature)
        if loss is not None and logprobs.requires_grad:  # text alone does not reach a tower that alone trains
            loss(logprobs, part.actions).backward()
        return logprobs.detach()

    def _halve_budget(self, batch: Batch) -> None:
        parts = micro_batches(batch, self.policy.cost, self.budget)
        divisible = [self.policy.cost(part.groups) for part in parts if sum(map(len, part.groups)) > 1]
        if not divisible:
            raise RunError(
                "Out of memory with one reply at a time. Set optim.activation_checkpointing=true, "
                "or lower data.max_prompt_length or rollout.max_new_tokens."
            )
        self.budget = max(1, max(divisible) // 2)
        log.warning(f"Out of memory. Trying again with micro-batches of {self.budget} tokens.")
