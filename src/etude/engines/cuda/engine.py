"""An engine step in three parts: schedule, run, post-process."""

import logging
import math
from itertools import count

import torch

from etude.engines.cuda.pages import pages_for
from etude.engines.cuda.runner import Drawn, ModelRunner
from etude.engines.cuda.scheduler import Schedule, Scheduler
from etude.engines.interface import Completion, Request, Vocabulary, cache_too_small
from etude.engines.sampler import NOT_FINITE
from etude.engines.sequence import SequenceState
from etude.errors import Diverged
from etude.kernels.inputs import PAGE_SIZE
from etude.model.backend import explaining_out_of_memory, is_out_of_memory
from etude.model.policy import Policy

log = logging.getLogger("etude")


class CudaEngine:
    def __init__(self, vocabulary: Vocabulary, cache_tokens: int, max_batch: int, *, merge: bool = True) -> None:
        self._vocabulary, self._max_batch, self._merge = vocabulary, max_batch, merge
        self._budget_tokens = cache_tokens
        """Falls below what was asked for if the card turns out not to have that much free."""
        self._scheduler = Scheduler(cache_tokens, max_batch)
        self._runner: ModelRunner | None = None
        self._handles = count()
        self._most_pages = 0
        """The size that the cache has had, and is given again at once after an update."""

    @explaining_out_of_memory("copying the weights for sampling", "rollout.engine.merge_weights=false needs no copy.")
    @torch.inference_mode()
    def refresh(self, policy: Policy) -> None:
        self.release_weights()
        if self._runner and self._runner.policy is policy:
            self._runner.weights.load()
        else:
            self._runner = ModelRunner(policy, self._max_batch, self._scheduler.pool.limit, merge=self._merge)

    def release_weights(self) -> None:
        """Frees the cache. The weights stay, since the recorded steps read them where they lie."""
        if self._scheduler.running or self._scheduler.waiting:
            raise RuntimeError("The weights cannot change while replies are in flight.")
        self._empty_cache()

    def close(self) -> None:
        """Does nothing, as this engine has put nothing outside the process."""

    def submit(self, request: Request) -> int:
        if (longest := _longest(request)) > self._budget_tokens:
            raise cache_too_small(self._budget_tokens, longest)
        handle = next(self._handles)
        self._scheduler.add(
            [SequenceState(handle, sample, request, self._vocabulary) for sample in range(len(request.seeds))]
        )
        return handle

    def release(self, handle: int, sample: int) -> None:
        self._scheduler.release(handle, sample)

    def interrupt(self) -> list[Completion]:
        self._scheduler.empty_cache()
        unfinished = [sequence.reply.completion() for sequence in self._scheduler.waiting]
        self._scheduler.waiting.clear()
        return unfinished

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Adds a burst of tokens to every running reply, and to those that there is now room for."""
        if not self._scheduler.running and not self._scheduler.waiting:
            return []
        self._scheduler.reuses_turns = not (self._runner and self._runner.recurrent)
        schedule = self._scheduler.schedule()
        drawn = self._run(schedule)
        return self._post_process(schedule, drawn) if drawn else []

    def _run(self, schedule: Schedule) -> Drawn | None:
        """Returns None if memory ran out, in which case the work waits for the next step and a smaller cache."""
        assert self._runner is not None
        cache, pool = self._runner.cache, self._scheduler.pool
        wanted = cache.pages
        if pool.touched > cache.pages:
            wanted = self._most_pages if pool.touched <= self._most_pages else min(pool.limit, pool.touched * 3 // 2)
        try:
            if wanted > cache.pages:
                cache.grow(wanted)
            self._most_pages = wanted
            self._runner.prefill(schedule)
            return self._runner.decode(schedule.rows, schedule.steps)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and self._shrink_cache(wanted)):
                raise
            return None

    def _post_process(self, schedule: Schedule, drawn: Drawn) -> list[Completion]:
        for row, tokens, logprobs, entropies, routing in zip(schedule.rows, *drawn, strict=True):
            before = len(row.reply.tokens)
            row.reply.add_several(tokens, logprobs, entropies)
            row.reply.routing += routing[: len(row.reply.tokens) - before]
            if math.isnan(sum(entropies[: len(row.reply.tokens) - before])):
                raise Diverged(NOT_FINITE)
        return [reply.completion() for reply in self._scheduler.retire()]

    def _shrink_cache(self, failed_pages: int) -> bool:
        """Starts again with a quarter fewer pages. Returns False if the longest request would then not fit."""
        replies = [sequence.reply for sequence in (*self._scheduler.running, *self._scheduler.waiting)]
        budget = (failed_pages * 3 // 4 - 2) * PAGE_SIZE
        if pages_for(budget) < pages_for(max(_longest(reply.request) for reply in replies)):
            return False
        log.warning(f"Out of memory while sampling. Going on with a cache of {budget:,} tokens.")
        self._budget_tokens, self._most_pages = budget, 0
        self._empty_cache()
        for reply in replies:
            reply.rewind_rng()
        return True

    def _empty_cache(self) -> None:
        self._scheduler.empty_cache()
        waiting, self._scheduler = self._scheduler.waiting, Scheduler(self._budget_tokens, self._max_batch)
        self._scheduler.waiting = waiting
        if self._runner:
            self._runner.cache.free()


def _longest(request: Request) -> int:
    return len(request.prompt) + request.sampling.max_new_tokens
