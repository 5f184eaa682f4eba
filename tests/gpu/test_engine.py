"""The CUDA engine against sampling by transformers' own code: the same tokens, with the same log-probs."""

import random
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
from several_turns import assert_is_transformers, assert_turns_equal_transformers

from etude.engines.cuda.engine import CudaEngine
from etude.engines.cuda.runner import ModelRunner
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.plain import PlainEngine
from etude.errors import RunError, UserError
from etude.kernels.inputs import PagedCache

STOPS = frozenset({tiny.END, 7, 8})


def started(policy, kind=CudaEngine, cache_tokens=10_000, max_batch=64, stops=STOPS):
    engine = kind(Vocabulary(stops, tiny.tokenizer().decode), cache_tokens, max_batch)
    engine.refresh(policy)
    return engine


def requests(sampling, shapes=((9, 3), (1, 2))):
    rng = random.Random(0)
    prompts = [tuple(rng.randrange(tiny.VOCABULARY) for _ in range(length)) for length, _ in shapes]
    seeds = [tuple(rng.getrandbits(63) for _ in range(samples)) for _, samples in shapes]
    return [Request(prompt, own, sampling) for prompt, own in zip(prompts, seeds, strict=True)]


def assert_same(found, wanted):
    assert [(one.tokens, one.stop) for one in found] == [(one.tokens, one.stop) for one in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.entropy == pytest.approx(theirs.entropy, abs=1e-3)


def assert_equals_plain(engine, policy, asked, stops=STOPS):
    found = tiny.flat(complete(engine, asked))
    assert_same(found, tiny.flat(complete(started(policy, PlainEngine, stops=stops), asked)))
    return found


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens in each span that is prefilled."""
    lengths, prefill = [], ModelRunner._prefill_together

    def counting(runner, batch):
        lengths.extend(len(one.span.tokens) - one.span.start for one in batch)
        return prefill(runner, batch)

    monkeypatch.setattr(ModelRunner, "_prefill_together", counting)
    return lengths


@pytest.mark.parametrize("family", tiny.FAMILIES_ON_KERNELS)
@pytest.mark.thorough
def test_each_family_equals_the_plain_engine(family, card):
    policy = tiny.tuned(family, device="cuda")
    found = assert_equals_plain(started(policy), policy, requests(SamplingParams(10, temperature=1.4)))
    assert max(len(one.tokens) for one in found) == 10


@pytest.mark.parametrize("family", tiny.FAMILIES_ON_TORCH_OPS)
@pytest.mark.sampled(every=7)
def test_each_family_on_torch_ops_equals_transformers_over_several_turns(family, plain_kernels):
    policy = tiny.tuned(family, device="cuda")
    assert_turns_equal_transformers(policy, started(policy, stops=frozenset()), turns=2)


@pytest.mark.parametrize("tuner", ["lora", pytest.param("full", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_one_graph_steps_experts_and_recurrent_states_under_new_weights(tuner, card):
    """Recording fails if a step waits for the device, and trying a step first must leave the states as they were."""
    policy, [asked] = tiny.tuned("qwen3.5-moe", tuner, device="cuda"), requests(SamplingParams(2), [(4, 1)])
    engine = started(policy, stops=frozenset())
    for _ in range(2):
        assert_is_transformers(policy, asked.prompt, complete(engine, [asked])[0][0])
        engine.release_weights()
        tiny.disturb(policy.trainable().values(), 0.02)
        engine.refresh(policy)
    assert len(engine._runner._graphs._graphs) == 1


@pytest.mark.thorough
def test_a_preempted_reply_gets_its_recurrent_states_back_and_keeps_its_routing(plain_kernels, prefilled):
    policy, [asked] = tiny.tuned("qwen3.5-moe", device="cuda"), requests(SamplingParams(66), [(9, 3)])
    [samples] = complete(started(policy, cache_tokens=3 * 64, stops=frozenset()), [asked])
    assert prefilled == [9, 64]
    for sample in samples:
        assert_is_transformers(policy, asked.prompt, sample)


@pytest.mark.thorough
def test_bfloat16_stays_near_the_model(card):
    policy, [asked] = tiny.tuned("qwen3", dtype="bfloat16", device="cuda"), requests(SamplingParams(8), [(9, 4)])
    [found] = complete(started(policy), [asked])
    plain = tiny.one_at_a_time(policy.network, [tiny.trajectory(asked.prompt, one.tokens) for one in found])
    assert (torch.tensor([value for one in found for value in one.logprobs]) - plain.cpu()).abs().mean() < 0.05


@pytest.mark.thorough
def test_prefixes_and_replies_of_several_pages_equal_the_plain_engine(card):
    policy, asked = tiny.tuned("qwen2", device="cuda"), requests(SamplingParams(3), [(150, 1)])
    engine = started(policy, stops=frozenset())
    [[first]] = complete(engine, [replace(asked[0], keep=True)])
    prompt = asked[0].prompt + first.tokens + asked[0].prompt[:59]
    later = Request(prompt, (1,), SamplingParams(4), continues=(first.handle, 0))
    assert_equals_plain(engine, policy, [later, *requests(SamplingParams(4), [(70, 18)])], frozenset())


@pytest.mark.parametrize(
    "tuner",
    [
        *("full", "lora", "lisa", "boft", "reft", {"kind": "vera", "rank": 4}, {"rank": 2, "use_dora": True}),
        *({"kind": "adalora", "init_r": 3, "target_r": 2}, {"kind": "fourierft", "n_frequency": 20, "scaling": 30}),
        *({"kind": "llama_pro", "num_new_blocks": 1}, {"rank": 2, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_one_graph_serves_new_weights_and_a_new_cache(tuner, card):
    """A graph that kept a tensor from before the refresh would draw from the old weights, or fail."""
    policy, asked = tiny.tuned("gemma3", tuner, device="cuda"), requests(SamplingParams(2), [(4, 2)])
    engine = started(policy)
    before = assert_equals_plain(engine, policy, asked)
    engine.release_weights()
    assert not engine._runner.cache.pages
    for weight in policy.trainable().values():
        weight.data = weight.data.clone()  # as the reference's swap does
    tiny.disturb(policy.trainable().values())
    engine.refresh(policy)
    assert assert_equals_plain(engine, policy, asked)[0].logprobs != pytest.approx(before[0].logprobs, abs=1e-3)
    assert len(engine._runner._graphs._graphs) == 1


@pytest.mark.thorough
def test_each_request_has_its_own_cuts_and_limits(card):
    policy = tiny.tuned(device="cuda")
    cuts = [{"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.4}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}, {}]
    samplings = [SamplingParams(2 + index % 3, 1.3, **cut) for index, cut in enumerate(cuts)] + [
        SamplingParams(4, 0, top_k=2)
    ]
    asked = [replace(request, sampling=one) for one in samplings for request in requests(one, [(3, 1)])]
    found = assert_equals_plain(started(policy, stops=frozenset()), policy, asked, frozenset())
    assert len({one.tokens[:2] for one in found}) > 2


def test_a_stop_string_ends_a_reply_in_the_middle_of_a_burst_and_a_watcher_sees_each_token(plain_kernels):
    engine, shape, seen = started(tiny.tuned(device="cuda"), stops=frozenset()), [(5, 1)], []
    [[free]] = complete(engine, requests(SamplingParams(20), shape))
    stop = tiny.tokenizer().decode(list(free.tokens[6:11]))
    [asked] = requests(SamplingParams(20, stop=("never", stop)), shape)
    [[sample]] = complete(engine, [replace(asked, watch=seen.append)])
    assert (sample.tokens, sample.stop) == (free.tokens[:11], "stop_string")
    assert complete(engine, [asked])[0][0].tokens == sample.tokens
    assert seen == [free.tokens[:length] for length in range(1, 11)]


@pytest.mark.thorough
def test_a_prompt_is_prefilled_and_stored_once_for_its_group(plain_kernels, prefilled):
    policy, asked = tiny.tuned(device="cuda"), requests(SamplingParams(9), [(200, 6), (70, 5)])
    engine = started(policy, max_batch=4)
    assert_equals_plain(engine, policy, asked)
    assert prefilled == [200, 70]
    assert engine._scheduler.pool.touched <= 1 + 4 + 2 + 4


@pytest.mark.thorough
def test_when_pages_run_short_replies_wait_or_are_preempted_and_come_out_the_same(plain_kernels, prefilled):
    policy, asked = tiny.tuned("qwen2", device="cuda"), requests(SamplingParams(70), [(9, 5)])
    engine = started(policy, cache_tokens=5 * 64, stops=frozenset())
    assert_equals_plain(engine, policy, asked, frozenset())
    assert prefilled == [9, 64]  # the prompt, and a reply that had given up its page
    assert engine._runner.cache.pages == 7


@pytest.mark.thorough
def test_a_card_with_less_free_than_the_budget_gets_a_smaller_cache(plain_kernels, monkeypatch, notes):
    grow, decode, failures = PagedCache.grow, ModelRunner._decode_step, iter([True])

    def grow_within_12(cache, pages):
        if pages > 12:
            raise torch.OutOfMemoryError("out of memory")
        grow(cache, pages)

    def decode_after_one_failure(runner, shape):
        if next(failures, False):
            raise torch.OutOfMemoryError("out of memory")
        decode(runner, shape)

    policy, asked = tiny.tuned(device="cuda"), requests(SamplingParams(12), [(9, 12), (70, 3)])
    engine = started(policy)
    monkeypatch.setattr(PagedCache, "grow", grow_within_12)
    monkeypatch.setattr(ModelRunner, "_decode_step", decode_after_one_failure)
    assert_equals_plain(engine, policy, asked)
    assert "Going on with a cache of" in notes.text
    with pytest.raises(RunError, match="Out of memory while sampling"):
        monkeypatch.setattr(PagedCache, "grow", lambda cache, pages: grow_within_12(cache, 99))
        complete(started(policy), asked)


def test_a_budget_too_small_for_one_reply_names_the_setting(plain_kernels):
    with pytest.raises(UserError, match=r"rollout\.engine\.cache_gb"):
        complete(started(tiny.tuned(device="cuda"), cache_tokens=20), requests(SamplingParams(16)))


def test_a_later_turn_prefills_only_what_is_new(plain_kernels, prefilled):
    policy, [asked] = tiny.tuned("qwen2", device="cuda"), requests(SamplingParams(11), [(70, 3)])
    engine = started(policy)
    [turns] = complete(engine, [replace(asked, keep=True)])
    prompts = [asked.prompt + turns[0].tokens + (5, 6), (*asked.prompt, 30, 31, 32), (30, *asked.prompt)]
    later = [Request(prompt, (1,), SamplingParams(5), continues=(0, n)) for n, prompt in enumerate(prompts)]
    assert_equals_plain(engine, policy, later)
    assert prefilled == [70, 71, 2, 3]


@pytest.mark.thorough
def test_interrupted_replies_go_on_as_they_would_have(plain_kernels, prefilled):
    policy, asked = tiny.tuned("mistral", device="cuda"), requests(SamplingParams(20), [(9, 3)])
    engine = started(policy, max_batch=2, stops=frozenset())
    engine.submit(asked[0])
    assert engine.step() == []
    begun = sorted(engine.interrupt(), key=lambda one: one.sample)
    assert [(len(one.tokens), one.stop) for one in begun] == [(8, None), (8, None), (0, None)]
    engine.refresh(policy)
    [found] = complete(engine, [replace(asked[0], resumes=tuple(begun))])
    assert prefilled == [9, 9, 8, 8]
    assert_same(found, complete(started(policy, PlainEngine, stops=frozenset()), asked)[0])


def test_logits_that_are_not_finite_stop_the_run(card):
    policy = tiny.tuned(device="cuda")
    next(iter(policy.trainable().values())).data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        complete(started(policy), requests(SamplingParams(1, top_p=0.9, top_k=5), [(2, 1)]))


@pytest.mark.parametrize(
    ("family", "tuner", "kind"),
    [
        ("llama-biased-scaled", "lora", "nf4"),
        ("mixtral", "lora", "int8"),
        ("llama", {"rank": 2, "use_dora": True}, "nf4"),
        ("llama", "boft", None),
        ("llama", {"kind": "vera", "rank": 4}, "int8"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_graphs_that_read_the_trainers_frozen_weights_follow_the_adapter(family, tuner, kind, card):
    policy, asked = tiny.tuned(family, tuner, device="cuda", quantize=kind), requests(SamplingParams(3), [(4, 2)])
    engine = started(policy, partial(CudaEngine, merge=False), stops=frozenset())
    before = assert_equals_plain(engine, policy, asked, frozenset())
    tiny.disturb(policy.trainable().values())
    engine.refresh(policy)
    assert assert_equals_plain(engine, policy, asked, frozenset())[0].logprobs != before[0].logprobs
    shapes = {buffer.shape for buffer in engine._runner.weights._buffers}
    assert not shapes & {(64, 32), (32, 32), (96, 32), (32, 48)}
