"""Replies that are interrupted, and go on later."""

import random
from dataclasses import replace

import pytest
import tiny
import tiny_vision
import torch
from torch.testing import assert_close

from etude.engines.cpu import engine as native
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.plain import PlainEngine

SAMPLING = SamplingParams(16, temperature=1.4)


def started(policy, kind=native.CpuEngine, cache_tokens=10_000, stops=frozenset({tiny.END, 7, 8})):
    engine = kind(Vocabulary(stops, str), cache_tokens, 64)
    engine.refresh(policy)
    return engine


def requests(sampling, shapes=((9, 5), (1, 3), (14, 1), (3, 6), (9, 2))):
    rng = random.Random(0)
    return [
        Request(tuple(rng.choices(range(tiny.VOCABULARY), k=length)), tuple(rng.sample(range(999), count)), sampling)
        for length, count in shapes
    ]


def advance(engine, asked, replies, steps):
    """Goes on with the unfinished `replies` for some steps, and interrupts. It updates them in place."""
    places = {}
    for request, own in zip(asked, replies, strict=True):
        if wanted := [index for index, reply in enumerate(own) if not (reply and reply.stop)]:
            seeds, begun = (tuple(part[index] for index in wanted) for part in (request.seeds, own))
            handle = engine.submit(replace(request, seeds=seeds, resumes=begun if all(begun) else ()))
            places |= {(handle, sample): (own, index) for sample, index in enumerate(wanted)}
    for done in [done for _ in range(steps) for done in engine.step()] + engine.interrupt():
        own, index = places.pop((done.handle, done.sample))
        own[index] = done
    assert not places


def unwritten(asked):
    return [[None] * len(request.seeds) for request in asked]


def assert_interruptions_change_nothing(policy, asked, **settings):
    engine, replies, passes = started(policy, **settings), unwritten(asked), 0
    while not all(reply and reply.stop for reply in tiny.flat(replies)):
        advance(engine, asked, replies, steps=3)
        engine.release_weights()
        engine.refresh(policy)
        passes += 1
    assert passes > 2
    for ours, unbroken in zip(tiny.flat(replies), tiny.flat(complete(engine, asked)), strict=True):
        assert (ours.tokens, ours.stop) == (unbroken.tokens, unbroken.stop)
        assert (*ours.logprobs, ours.entropy) == pytest.approx((*unbroken.logprobs, unbroken.entropy), abs=1e-4)


@pytest.mark.parametrize("cache_tokens", [10_000, 110], ids=["large_cache", "small_cache"])
@pytest.mark.parametrize("family", tiny.FAST)
@pytest.mark.sampled(every=7)
def test_under_the_same_weights_interruptions_change_no_token(family, cache_tokens, monkeypatch):
    if cache_tokens == 110:
        monkeypatch.setattr(native, "_PREFILL_TOKENS", 10)
    assert_interruptions_change_nothing(tiny.tuned(family), requests(SAMPLING), cache_tokens=cache_tokens)


def test_equal_replies_are_resumed_as_one():
    assert_interruptions_change_nothing(
        tiny.tuned("llama"), requests(SamplingParams(9, temperature=0)), stops=frozenset()
    )


@pytest.mark.parametrize("family", tiny_vision.FAST)
@pytest.mark.sampled(every=2)
def test_replies_about_pictures_keep_their_positions(family, model_of):
    seeing = tiny_vision.VisionSetup(model_of(family))
    prompts = map(seeing.renderer.render, tiny_vision.TASKS)
    asked = [Request(prompt.tokens, (1, 2), SamplingParams(8), images=prompt.images) for prompt in prompts]
    assert_interruptions_change_nothing(seeing.policy, asked)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_each_token_has_the_logprob_of_the_weights_that_drew_it(family):
    policy, asked = tiny.tuned(family), requests(SAMPLING)
    engine, replies = started(policy), unwritten(asked)
    expected = [[] for _ in tiny.flat(replies)]
    for _ in range(4):
        advance(engine, asked, replies, steps=4)
        paths = [tiny.trajectory(r.prompt, one.tokens) for r, own in zip(asked, replies, strict=True) for one in own]
        now = [tiny.one_at_a_time(policy.network, [path], SAMPLING.temperature).tolist() for path in paths]
        expected = [earlier + latest[len(earlier) :] for earlier, latest in zip(expected, now, strict=True)]
        tiny.disturb(policy.trainable().values())
        engine.refresh(policy)
    drawn = torch.tensor([value for reply in tiny.flat(replies) for value in reply.logprobs])
    assert_close(drawn, torch.tensor(tiny.flat(expected)), atol=1e-4, rtol=0)
    assert (drawn - torch.tensor(tiny.flat(now))).abs().mean() > 0.05


def test_resuming_takes_one_pass_for_the_prompts_and_one_for_the_replies(monkeypatch):
    asked, rows = requests(SAMPLING, [(9, 3), (7, 2)]), []
    engine, replies = started(tiny.tuned("llama"), stops=frozenset()), unwritten(asked)
    advance(engine, asked, replies, steps=6)
    decode = native.Decoder.__call__

    def counting(decoder, inputs, *rest):
        rows.append(len(inputs.tokens))
        return decode(decoder, inputs, *rest)

    monkeypatch.setattr(native.Decoder, "__call__", counting)
    advance(engine, asked, replies, steps=1)
    assert len(rows) == 2 and rows[0] == 9 + 7 and rows[1] <= 5 * 6
    assert {len(reply.tokens) for reply in tiny.flat(replies)} == {7}


def test_the_plain_engine_hands_back_what_waits_and_writes_half_written_replies_afresh():
    policy, asked = tiny.tuned("llama"), requests(SAMPLING)
    plain, replies = started(policy, PlainEngine), unwritten(asked)
    advance(started(policy), asked, replies, steps=2)
    advance(plain, asked, replies, steps=1)
    assert any(not reply.tokens for reply in tiny.flat(replies))
    advance(plain, asked, replies, steps=3)
    assert [one.tokens for one in tiny.flat(replies)] == [one.tokens for one in tiny.flat(complete(plain, asked))]
