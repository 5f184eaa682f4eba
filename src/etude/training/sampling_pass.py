"""Advances the queue's unfinished replies under one version of the weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from etude.distributed.ranks import Ranks
from etude.engines.interface import SAMPLING_OUT_OF_MEMORY, Completion, Request
from etude.model.backend import explaining_out_of_memory
from etude.optim.micro_batches import count_actions
from etude.training.actor import Actor, sampling_cost
from etude.training.queue import FinishedGroup, OpenGroup, QueuedBatch, Reply
from etude.types import Group, Trajectory

_ENOUGH_TOKENS = 32  # so that one token's rounding cannot stop a run

_Places: TypeAlias = dict[int, tuple[int, int]]
"""Maps the index of each submitted reply in its group to its handle and sample in the engine."""


class SamplingPass:
    """Submits every unfinished reply when it is made, the oldest batch first. The ranks share the groups.

    Every rank must make the same calls, and `end` gives each of them the whole queue.
    """

    def __init__(self, queue: Sequence[QueuedBatch], actor: Actor, ranks: Ranks) -> None:
        actor.refresh()
        self._queue, self._ranks, self._rollout = queue, ranks, actor.rollout
        self._sampling, self._version = actor.sampling, actor.steps_learned
        unfinished = [
            (index, self._within_limit(group))
            for index, batch in enumerate(queue)
            for group in batch.groups
            if isinstance(group, OpenGroup)
        ]
        limit = self._sampling.max_new_tokens
        self._costs = [
            sampling_cost(group.task, sum(limit - len(reply.tokens) for reply in group.replies if not reply.stop))
            for _, group in unfinished
        ]
        self._local_groups: list[tuple[OpenGroup, _Places]] = []
        self._in_flight: set[tuple[int, int]] = set()
        self._awaited: set[tuple[int, int]] = set()
        """The replies in flight that belong to the first batch."""
        self._written: dict[tuple[int, int], Completion] = {}
        ranks.each(lambda: self._submit([unfinished[index] for index in ranks.own_share(self._costs)]))

    def finish_first_batch(self) -> None:
        """Steps the engines until the first batch is whole.

        The ranks step together, so that one whose share of that batch ends early goes on with the later batches,
        and how far it gets does not depend on timing.
        """
        while any(self._ranks.gather(self._step)):
            pass

    def end(self) -> tuple[QueuedBatch, ...]:
        """Interrupts the engines, and returns the queue with all that they wrote."""
        advanced = iter(self._ranks.joined(self._costs, self._interrupt))
        return tuple(
            replace(batch, groups=tuple(next(advanced) if isinstance(one, OpenGroup) else one for one in batch.groups))
            for batch in self._queue
        )

    def fresh_tokens(self) -> list[list[Trajectory]]:
        """Returns a group or a few from each rank, with only the tokens of this pass as actions. Call `end` first.

        They are for checking the engines, so resumed groups come first: those have passed through the most code.
        """
        return [group for of_rank in self._ranks.gather(self._own_fresh_tokens) for group in of_rank]

    def _within_limit(self, group: OpenGroup) -> OpenGroup:
        """Cuts off the replies that have no room left, because a resume has lowered `rollout.max_new_tokens`."""
        limit = self._sampling.max_new_tokens
        replies = (replace(r, stop="length") if not r.stop and len(r.tokens) >= limit else r for r in group.replies)
        return replace(group, replies=tuple(replies))

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _submit(self, groups: Sequence[tuple[int, OpenGroup]]) -> None:
        for batch, group in groups:
            prompt = group.prompt or self._rollout.renderer.render(group.task)
            wanted = {index: reply for index, reply in enumerate(group.replies) if not reply.stop}
            places = {}
            if replies := wanted.values():
                begun = tuple(map(Reply.as_completion, replies)) if any(reply.tokens for reply in replies) else ()
                seeds = tuple(reply.seed for reply in replies)
                request = Request(prompt.tokens, seeds, self._sampling, images=prompt.images, resumes=begun)
                handle = self._rollout.engine.submit(request)
                places = {index: (handle, sample) for sample, index in enumerate(wanted)}
            self._local_groups.append((replace(group, prompt=prompt), places))
            self._in_flight.update(places.values())
            self._awaited.update(places.values() if batch == 0 else ())

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _step(self) -> bool:
        """Steps this rank's engine, and returns whether it still has replies of the first batch to write."""
        self._record(self._rollout.engine.step() if self._in_flight else [])
        return bool(self._awaited)

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _interrupt(self) -> list[OpenGroup | FinishedGroup]:
        self._record(self._rollout.engine.interrupt())
        return [self._advanced(group, places) for group, places in self._local_groups]

    def _record(self, completions: Sequence[Completion]) -> None:
        written = {(one.handle, one.sample): one for one in completions}
        self._written |= written
        self._in_flight.difference_update(written)
        self._awaited.difference_update(written)

    def _advanced(self, group: OpenGroup, places: _Places) -> OpenGroup | FinishedGroup:
        replies = tuple(
            reply.continued(self._written[places[index]], self._version) if index in places else reply
            for index, reply in enumerate(group.replies)
        )
        if not all(reply.stop for reply in replies):
            return replace(group, replies=replies)
        assert group.prompt is not None
        episodes = tuple(
            self._rollout.episode(group.prompt, reply.as_completion(), self._sampling, reply.first_version)
            for reply in replies
        )
        return FinishedGroup(Group(group.task, episodes), sum(reply.version_sum for reply in replies))

    def _own_fresh_tokens(self) -> list[list[Trajectory]]:
        def preference(entry: tuple[OpenGroup, _Places]) -> tuple[bool, int]:
            group, places = entry
            before = sum(len(group.replies[index].tokens) for index in places)
            return before > 0, sum(len(self._written[place].tokens) for place in places.values()) - before

        groups: list[list[Trajectory]] = []
        for group, places in sorted(self._local_groups, key=preference, reverse=True):
            if sum(map(count_actions, groups)) >= _ENOUGH_TOKENS:
                break
            groups += filter(None, [self._fresh_trajectories(group, places)])
        return groups

    def _fresh_trajectories(self, group: OpenGroup, places: _Places) -> list[Trajectory]:
        assert group.prompt is not None
        trajectories = []
        for index, place in places.items():
            written = self._written[place]
            kept = group.replies[index].tokens_kept_in(written)
            if (trajectory := written.trajectory(group.prompt.tokens, group.prompt.images, kept)).actions:
                trajectories.append(trajectory)
        return trajectories
