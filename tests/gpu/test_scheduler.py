"""The CUDA engine's scheduler under random traffic. It needs no device."""

import random

import pytest

from etude.engines.cuda.pages import PADDING_PAGE
from etude.engines.cuda.scheduler import Scheduler
from etude.engines.interface import Request, SamplingParams, Vocabulary
from etude.engines.sequence import SequenceState
from etude.kernels.inputs import PAGE_SIZE

VOCABULARY = Vocabulary(frozenset({0}), str)


@pytest.mark.parametrize("seed", range(20))
def test_every_reply_finishes_and_always_finds_its_own_tokens_in_its_pages(seed):
    rng, budget = random.Random(seed), 400 + 100 * (seed % 4)
    scheduler, cache, requests, unfinished = Scheduler(budget, max_batch=1 + seed % 7), {}, [], set()

    def submit(prompt, samples, continues=None):
        sampling = SamplingParams(rng.randint(1, min(200, budget - len(prompt))))
        requests.append(Request(prompt, tuple(range(samples)), sampling, keep=len(prompt) < 150, continues=continues))
        scheduler.add([SequenceState(len(requests) - 1, sample, requests[-1], VOCABULARY) for sample in range(samples)])
        unfinished.update((len(requests) - 1, sample) for sample in range(samples))

    def text(most):
        return tuple(rng.randint(1, 99) for _ in range(rng.randint(1, most)))

    def places(pages, start, stop):
        return [(pages[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(start, stop)]

    def write_own(row):
        own = row.tokens[len(row.prefix.tokens) :]
        cache.update(zip(places(row.pages, row.cached, len(own)), own[row.cached :], strict=True))

    for _ in range(6):
        submit(text(200), rng.randint(1, 5))
    for _ in range(5000):
        if not unfinished:
            break
        schedule = scheduler.schedule()
        for prefix in schedule.new_prefixes:
            cache.update(zip(places(prefix.pages, 0, len(prefix.tokens)), prefix.tokens, strict=True))
        for row in schedule.admitted:
            write_own(row)
        assert len({row.slot for row in schedule.rows} - {0}) == len(schedule.rows)
        for row in schedule.rows:
            tokens = [rng.randrange(150) for _ in range(schedule.steps)]
            row.reply.add_several(tokens, tokens, tokens)
            write_own(row)
        for row in schedule.rows:
            seen = places(row.prefix.pages, 0, len(row.prefix.tokens)) + places(row.pages, 0, row.own_length)
            assert tuple(map(cache.get, seen)) == row.tokens
            assert all(PADDING_PAGE < page < scheduler.pool.limit for page, _ in seen)
        for reply in scheduler.retire():
            unfinished.remove(place := (reply.handle, reply.sample))
            if reply.request.keep and rng.random() < 0.7:
                past = (*reply.request.prompt, *reply.tokens)
                submit(past[: rng.choice([len(past), rng.randrange(len(past))])] + text(20), 1, place)
            else:
                scheduler.release(*place)
    assert not unfinished
    scheduler.empty_cache()
    assert scheduler.pool.free == scheduler.pool.limit - 1
