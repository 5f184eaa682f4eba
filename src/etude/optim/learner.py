"""Micro-batches, the backward pass, clipping and the optimiser step. It knows no loss."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from etude.config.optim import OptimConfig
from etude.distributed.ranks import ALONE, Ranks
from etude.distributed.shards import is_sharded, local, split_like, total_norm
from etude.errors import Abandoned, Diverged, RankLost, RunError, Unsaveable
from etude.model.backend import explaining_out_of_memory, is_out_of_memory
from etude.model.determinism import Determinism
from etude.model.policy import Policy
from etude.optim.adam8bit import AdamW8bit
from etude.optim.balance import ExpertBalance
from etude.optim.micro_batches import Batch, MicroBatch, count_actions, micro_batches
from etude.tuners.base import PendingUpdate, Tuner
from etude.types import Trajectory

log = logging.getLogger("etude")

MAX_NON_FINITE_IN_A_ROW = 3


Forward: TypeAlias = Callable[[Batch], Tensor]
"""A forward pass that gives a row of outputs for each action. By default, that is the action's log-prob."""
Loss: TypeAlias = Callable[[Tensor, slice], Tensor]
"""Takes the outputs for some of a batch's actions and their place in it, and returns their share of its loss."""


@dataclass
class UpdateCounts:
    updates: int = 0
    skipped: int = 0
    """How many updates were skipped because their gradient was not finite."""
    skipped_in_a_row: int = 0

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.skipped, self.skipped_in_a_row = (
            state["updates"],
            state["skipped"],
            state["skipped_in_a_row"],
        )


class Learner:
    def __init__(
        self,
        policy: Policy,
        tuner: Tuner,
        config: OptimConfig,
        temperature: float,
        *,
        whole_groups: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        """With `whole_groups`, no group is split, for a loss that needs all of a group's replies at once."""
        assert config.micro_batch_tokens is not None
        self.policy, self.tuner, self._ranks = policy, tuner, ranks
        self._parameters = dict(policy.trainable())
        self.optimizer = _optimizer(list(self._parameters.values()), config)
        self._max_norm = config.max_grad_norm
        self._logprobs = partial(policy.logprobs, temperature=temperature)
        self._whole_groups = whole_groups
        self._asked_budget = self.budget = config.micro_batch_tokens
        self.counts = UpdateCounts()
        self.balance = ExpertBalance(policy, ranks)
        self._determinism = Determinism(policy.backend.device)

    def add_parameters(self, parameters: dict[str, nn.Parameter], rate: float) -> None:
        """Adds parameters that are not the policy's, with their own learning rate and their own clipping."""
        self._parameters |= parameters
        self.optimizer.add_param_group({"params": list(parameters.values()), "lr": rate})

    def outputs(self, batch: Batch, forward: Forward | None = None) -> Tensor:
        """Runs a forward pass with no gradient. It is split as `backward` splits it, so the numbers are equal."""
        with torch.no_grad():
            return self._run(batch, forward, loss=None)

    def backward(self, batch: Batch, loss: Loss, forward: Forward | None = None, *, policy: bool = True) -> Tensor:
        """Takes the gradient of the batch's loss, and returns the outputs. With `policy` off, only a critic trains."""

        def output_grads() -> Tensor:
            outputs = self.outputs(batch, forward).requires_grad_()
            return torch.autograd.grad(loss(outputs, slice(0, len(outputs))), outputs)[0]

        def backward_from(other: Batch, given: Tensor) -> None:
            self._run(other, forward, lambda outputs, part: torch.sum(outputs * given[part]))

        if not policy:
            return self._run(batch, forward, loss)
        self.tuner.before_gradient(PendingUpdate(batch, output_grads, backward_from))
        self.optimizer.zero_grad()
        if self.balance.has_loss:
            with self.balance.counting():
                self.outputs(batch, forward)
        # Gradients that the backward pass allocated would fragment the memory that the next pass needs.
        _gradients([one for one in self._parameters.values() if one.requires_grad and not is_sharded(one)])
        with self.balance.measuring():
            return self._run(batch, forward, loss)

    def step(self, *, policy: bool = True) -> float | None:
        """Applies the gradient, and returns its norm before clipping. One that is not finite is dropped: None."""
        if policy and (extra := self.tuner.extra_loss()) is not None:
            torch.autograd.backward(extra)
        for resting in [parameter for parameter in self.optimizer.state if not parameter.requires_grad]:
            del self.optimizer.state[resting]
        groups = self.optimizer.param_groups[0 if policy else 1 :]
        gradients = [_gradients([one for one in group["params"] if one.requires_grad]) for group in groups]
        norms = [total_norm(group_grads, self._ranks) for group_grads in gradients]
        if all(norm.isfinite() for norm in norms):
            if self._max_norm is not None:
                for group_grads, norm in zip(gradients, norms, strict=True):
                    torch._foreach_mul_(list(map(local, group_grads)), (self._max_norm / (norm + 1e-6)).clamp(max=1.0))
            self.optimizer.step()
            if policy:
                self.tuner.after_update()
            self.optimizer.zero_grad()
            self.counts.updates += 1
            self.counts.skipped_in_a_row = 0
            return norms[0].item()
        self.optimizer.zero_grad()
        self.counts.skipped += 1
        self.counts.skipped_in_a_row += 1
        if self.counts.skipped_in_a_row >= MAX_NON_FINITE_IN_A_ROW:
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
            "tally": self.counts.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores Adam's moments and the micro-batch size. The rates and betas stay as the config has them."""
        saved = state["optimizer"]
        by_index = {  # copies, or the checkpoint's file would stay mapped after it is pruned
            index: {key: split_like(moment, parameter).clone() for key, moment in saved[name].items()}
            for index, (name, parameter) in enumerate(self._parameters.items())
            if name in saved
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": by_index})
        if state["budget"]["asked"] == self._asked_budget:
            self.budget = state["budget"]["used"]
        self.counts.load_state_dict(state["tally"])

    def _run(self, batch: Batch, forward: Forward | None, loss: Loss | None) -> Tensor:
        """Divides the groups among the ranks. Every rank gets all the outputs, and the sum of the gradients."""
        ranks, shards, forward_pass = self._ranks, self.policy.shards, forward or self._logprobs
        costs = [self.policy.cost([group]) for group in batch] if ranks.size > 1 else [1] * len(batch)
        share = ranks.own_share(costs)
        if ranks.size == 1 and not shards.split:
            return torch.cat(ranks.each(lambda: self._run_retrying(batch, share, forward_pass, loss)))
        shards.release()
        # A sharded pass is a string of collectives, so a rank that fails in one cannot wait to tell the others.
        done = self._run_in_step(batch, share, forward_pass, loss) if shards.split else None
        shards.release()  # or the next pass would read weights from before an update

        def own_outputs() -> list[Tensor]:
            outputs = self._run_retrying(batch, share, forward_pass, loss) if done is None else done
            lengths = [count_actions(batch[index]) for index in share]
            return [part.clone() for part in torch.cat(outputs).cpu().split(lengths)] if share else []

        outputs = torch.cat(ranks.joined(costs, own_outputs)).to(self.policy.backend.device)
        if ranks.size > 1:
            self._agree(summing=loss is not None)
        return outputs

    def _agree(self, summing: bool) -> None:
        """Agrees on the micro-batch size across ranks, and all-reduces the gradients.

        A rank may have no gradient for a weight, as for a vision encoder when it had no image.
        """
        weights = dict.fromkeys([*self.policy.parameters(), *self._parameters.values()])
        whole = [weight for weight in weights if summing and weight.requires_grad and not is_sharded(weight)]
        told = self._ranks.gather(lambda: (self.budget, [weight.grad is not None for weight in whole]))
        self.budget = min(budget for budget, _ in told)
        reached = [weight for weight, *has in zip(whole, *(rank_has for _, rank_has in told), strict=True) if any(has)]
        self._ranks.sum(_gradients(reached))

    def _run_retrying(self, batch: Batch, share: list[int], forward: Forward, loss: Loss | None) -> list[Tensor]:
        while True:
            try:
                with self._determinism.enforced():
                    return [_run_one(part, forward, loss, self.balance) for part in self._split(batch, share)]
            except RuntimeError as error:
                if not ((too_large := is_out_of_memory(error)) or self._determinism.gives_up_on(error)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's activations.
            self.balance.forget()
            self.policy.zero_grad()
            self.optimizer.zero_grad()
            if too_large:
                self._halve_budget(self._split(batch, share))

    def _run_in_step(self, batch: Batch, share: list[int], forward: Forward, loss: Loss | None) -> list[Tensor]:
        """Runs a sharded pass. A rank with fewer micro-batches than another adds passes that have no effect."""
        parts = self._split(batch, share)
        passes = max(self._ranks.gather(lambda: len(parts)))
        token = self.policy.harmless_token
        filler = [[Trajectory((token, token), (1,), ())]]
        try:
            explaining = explaining_out_of_memory("in a sharded update", "Lower optim.micro_batch_tokens.")
            with explaining, self._determinism.enforced(strict=False):  # a sharded pass cannot be tried again
                outputs = []
                for index in range(passes):
                    self._ranks.gather(lambda: None)  # here, the ranks can abandon the step together
                    if index < len(parts):
                        outputs.append(_run_one(parts[index], forward, loss, self.balance))
                    else:
                        with self.balance.ignoring():
                            idle = forward(filler)
                        if loss is not None and idle.requires_grad:
                            torch.autograd.backward(idle.sum() * 0)
        except Abandoned:
            self.policy.shards.release()
            raise
        except RankLost:
            raise
        except RunError as error:  # the other ranks are in the middle of their pass, and cannot save
            raise Unsaveable(str(error)) from error
        return outputs

    def _split(self, batch: Batch, share: list[int]) -> list[MicroBatch]:
        return list(micro_batches(batch, self.policy.cost, self.budget, self._whole_groups, share))

    def _halve_budget(self, split: list[MicroBatch]) -> None:
        parts = [part.groups for part in split]
        divisible = [part for part in parts if len(part) > 1 or (len(part[0]) > 1 and not self._whole_groups)]
        if not divisible:
            unit, reply = (
                ("row", "data.max_reply_length") if self._whole_groups else ("reply", "rollout.max_new_tokens")
            )
            raise RunError(
                f"Out of memory with one {unit} at a time. Set optim.activation_checkpointing=true or, on a GPU, "
                f"optim.offload_activations=true. Otherwise lower data.max_prompt_length or {reply}."
            )
        self.budget = max(1, max(map(self.policy.cost, divisible)) // 2)
        log.warning(f"Out of memory. Trying again with micro-batches of {self.budget} tokens.")


def _optimizer(parameters: list[nn.Parameter], config: OptimConfig) -> torch.optim.Optimizer:
    assert config.lr is not None
    if config.optimizer == "adamw_8bit":
        return AdamW8bit(parameters, config.lr, config.betas, config.weight_decay)
    alike = len(set(map(is_sharded, parameters))) == 1  # a fused step takes one kind of tensor
    return torch.optim.AdamW(
        parameters, config.lr, config.betas, weight_decay=config.weight_decay, fused=alike, foreach=False
    )


def _run_one(part: MicroBatch, forward: Forward, loss: Loss | None, balance: ExpertBalance) -> Tensor:
    outputs = forward(part.groups)
    if loss is not None and outputs.requires_grad:  # text alone does not reach a vision encoder, if only that trains
        stretches = outputs.split([stretch.stop - stretch.start for stretch in part.actions])
        torch.stack([*map(loss, stretches, part.actions), *balance.take_losses()]).sum().backward()
    return outputs.detach()


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradients, with zeros for missing ones. Adam skips a missing gradient, but not one that is zero."""
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return gradients
