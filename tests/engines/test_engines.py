import random
from collections import Counter
from functools import cache

import pytest
import tiny
import torch
from several_turns import assert_turns_equal_transformers
from torch.testing import assert_close

from etude.engines.cpu import engine as native
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.plain import PlainEngine
from etude.engines.sampler import choose
from etude.errors import RunError, UserError
from etude.model.loading import stop_tokens

STOPS = frozenset({tiny.END, 7, 8, 9, 10})  # several, so that replies end at many lengths


def started(policy, kind=None, cache_tokens=10_000, max_batch=64, stops=STOPS):
    kind = kind or (native.CpuEngine if policy.fast else PlainEngine)
    engine = kind(Vocabulary(stops, tiny.tokenizer().decode), cache_tokens, max_batch)
    engine.refresh(policy)
    return engine


def adapted(family, dtype="float32"):
    model = tiny.network(family).to(getattr(torch, dtype))
    tiny.attach(model, {"rank": 2})
    policy = tiny.policy(model, dtype, fast=family in tiny.FAST)
    tiny.disturb(policy.trainable().values(), 0.02)
    return policy


def requests(sampling, shapes=((9, 5), (1, 3), (14, 1), (3, 6), (9, 2))):
    rng = random.Random(0)
    return [
        Request(
            tuple(rng.randrange(tiny.VOCABULARY) for _ in range(length)),
            tuple(rng.getrandbits(32) for _ in range(samples)),
            sampling,
        )
        for length, samples in shapes
    ]


@torch.no_grad()
def gaps(policy, asked, answers):
    """How far each sampled token's log-prob is from a plain pass's. Equal replies share that pass."""

    @cache
    def plain(request, tokens):
        path = tiny.trajectory(request.prompt, tokens)
        return tiny.one_at_a_time(policy.network, [path], request.sampling.temperature or 1.0)

    samples = [(request, sample) for request, group in zip(asked, answers, strict=True) for sample in group]
    return torch.cat([torch.tensor(one.logprobs) - plain(request, one.tokens) for request, one in samples]).abs()


def tokens_of(answers):
    return [sample.tokens for sample in tiny.flat(answers)]


@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_logprobs_equal_a_plain_pass_with_a_large_cache_and_a_small_one(family):
    policy, asked = adapted(family), requests(SamplingParams(16, temperature=1.4))
    answers = tiny.flat(complete(started(policy, cache_tokens=size), asked) for size in (10_000, 110))
    assert [len(group) for group in answers] == [5, 3, 1, 6, 2] * 2
    for of_one_cache in (answers[: len(asked)], answers[len(asked) :]):
        assert len({len(tokens) for tokens in tokens_of(of_one_cache)}) > 2
    assert gaps(policy, asked * 2, answers).max() < 1e-4
    for sample in tiny.flat(answers):
        assert not STOPS & set(sample.tokens[:-1])
        assert sample.stop == ("eos" if sample.tokens[-1] in STOPS else "length")
        assert sample.stop == "eos" or len(sample.tokens) == 16


@pytest.mark.parametrize("kernels", ["1", "0"], ids=["kernels", "twins"])
@pytest.mark.parametrize("family", tiny.FAMILIES_ON_TORCH_OPS)
@pytest.mark.sampled(every=7)
def test_later_turns_go_on_from_the_cache_and_equal_transformers(family, kernels, monkeypatch):
    monkeypatch.setenv("ETUDE_KERNELS", kernels)
    policy, restore, restored = adapted(family), native.Cache.restore, []
    monkeypatch.setattr(native.Cache, "restore", lambda *given: restored.append(restore(*given)))
    assert_turns_equal_transformers(policy, started(policy, stops=frozenset()))
    assert len(restored) == 4


@pytest.mark.parametrize("family", ["mistral", "gpt-oss", "qwen3.5-moe"])
@pytest.mark.parametrize("hardware", [True, False], ids=["native", "upcast"])
def test_bfloat16_stays_near_the_model(hardware, family, monkeypatch):
    monkeypatch.setattr("etude.model.backend.has_fast_bfloat16", lambda device: hardware)
    policy, asked = adapted(family, "bfloat16"), requests(SamplingParams(16))
    assert gaps(policy, asked, complete(started(policy), asked)).mean() < (0.05 if family == "mistral" else 0.1)


def test_a_sample_depends_on_its_seed_alone():
    policy, asked = adapted("llama"), requests(SamplingParams(16, temperature=1.4))
    together = tokens_of(complete(started(policy), asked))
    assert len(set(together)) > 12
    assert tokens_of(complete(started(policy, max_batch=1), asked)) == together
    assert tokens_of(complete(started(policy, cache_tokens=90), asked)) == together
    assert tokens_of(complete(started(policy), asked[::-1])[::-1]) == together
    assert tokens_of(complete(started(policy, PlainEngine), asked)) == together


def test_each_prompt_is_prefilled_once_and_the_cache_keeps_to_its_budget(monkeypatch):
    prefilled, capacities, batch_sizes = [], [], []

    class WatchedCache(native.Cache):
        def prefilling(self, slots, lengths):
            prefilled.extend(lengths)
            capacities.append(self.capacity)
            return super().prefilling(slots, lengths)

        def places(self, slots, prompt_lengths, offsets):
            batch_sizes.append((len(slots), len(set(offsets))))
            return super().places(slots, prompt_lengths, offsets)

    monkeypatch.setattr(native, "Cache", WatchedCache)
    complete(started(adapted("llama"), cache_tokens=110), requests(SamplingParams(16, temperature=1.4)))
    assert prefilled == [9, 1, 14, 3, 9]
    assert max(capacity.tokens for capacity in capacities) <= 110
    assert max(rows for rows, _ in batch_sizes) == capacities[0].rows < 6
    assert max(ages for _, ages in batch_sizes) > 1  # a waiting reply entered beside running ones
    assert batch_sizes[-1][0] < capacities[0].rows  # and finished ones left


def test_a_request_that_arrives_in_mid_flight_and_does_not_fit_waits_its_turn():
    policy = adapted("llama")
    small, large = requests(SamplingParams(4), [(2, 2)])[0], requests(SamplingParams(12), [(20, 3)])[0]
    engine = started(policy, stops=frozenset())
    engine.submit(small)
    engine.step()
    handle = engine.submit(large)
    finished = [sample for _ in range(30) for sample in engine.step()]
    assert len(finished) == 5
    assert gaps(policy, [large], [[sample for sample in finished if sample.handle == handle]]).max() < 1e-4


def test_a_budget_too_small_for_one_reply_names_the_setting():
    with pytest.raises(UserError, match=r"rollout\.engine\.cache_gb"):
        complete(started(adapted("llama"), cache_tokens=20), requests(SamplingParams(16)))


def test_refresh_takes_up_new_weights_and_never_writes_to_the_trainers():
    policy, asked = adapted("llama"), requests(SamplingParams(8))
    engine = started(policy)
    tiny.disturb(policy.trainable().values())
    before = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    assert gaps(policy, asked, complete(engine, asked)).mean() > 0.1
    engine.refresh(policy)
    assert gaps(policy, asked, complete(engine, asked)).max() < 1e-4
    assert_close(policy.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_equals_transformers_and_inherits_no_sampling_setting(family):
    model, asked = tiny.network(family), requests(SamplingParams(12, temperature=0), [(6, 1)])
    prompt = torch.tensor([asked[0].prompt])
    expected = model.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=None)[0, 6:].tolist()
    model.generation_config.update(repetition_penalty=5.0, suppress_tokens=expected[:1], num_beams=2, top_k=1)
    engine = started(tiny.policy(model, fast=family in tiny.FAST), stops=frozenset())
    assert tokens_of(complete(engine, asked)) == [tuple(expected)]


def test_stop_tokens_are_the_union_of_all_sources():
    model = tiny.network(eos_token_id=5)
    model.generation_config.eos_token_id = [7, 9]
    assert stop_tokens(model, tiny.tokenizer()) == {tiny.END, 5, 7, 9}


@pytest.mark.parametrize("kind", [native.CpuEngine, PlainEngine])
def test_a_stop_string_may_span_tokens(kind):
    engine, shape = started(adapted("llama"), kind, stops=frozenset()), [(5, 1)]
    free = tokens_of(complete(engine, requests(SamplingParams(20), shape)))[0]
    stop = tiny.tokenizer().decode(list(free[6:9]))
    [[sample]] = complete(engine, requests(SamplingParams(20, stop=("never", stop)), shape))
    assert (sample.tokens, sample.stop) == (free[:9], "stop_string")


def test_sampled_frequencies_and_entropy_match_the_distribution():
    model, prompt, count = tiny.network(), (5, 6, 7), 6000
    engine = started(tiny.policy(model), max_batch=2000, stops=frozenset())
    samples = complete(engine, [Request(prompt, tuple(range(count)), SamplingParams(2, temperature=0.8))])[0]
    continuations = torch.tensor([(*prompt, token) for token in range(tiny.VOCABULARY)])
    first, second = (model(input_ids=continuations).logits[:, -2:] / 0.8).softmax(-1).unbind(1)
    expected, seen = (first[0, :, None] * second).flatten() * count, torch.zeros(tiny.VOCABULARY**2)
    for (one, two), times in Counter(sample.tokens for sample in samples).items():
        seen[one * tiny.VOCABULARY + two] = times
    common = expected >= 5
    chi_square, freedom = ((seen - expected) ** 2 / expected)[common].sum(), common.sum()
    assert freedom > 100
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5
    entropy = torch.special.entr(first[0]).sum() + torch.special.entr(second[samples[0].tokens[0]]).sum()
    assert samples[0].entropy == pytest.approx(entropy.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("cut", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 5000}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.45}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"min_p": 0.6, "top_p": 0.8}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_cuts_shape_the_draws_but_not_the_logprobs(cut, shares):
    places, probabilities = [3, 255, 256, 900], torch.tensor([0.1, 0.4, 0.2, 0.3])
    logits = torch.full((1001, 1000), -torch.inf)
    logits[:, places] = probabilities.log()
    tokens, logprobs, _ = choose(logits.clone(), SamplingParams(1, **cut), torch.linspace(0, 1, 1001))
    assert set(tokens.tolist()) == {place for place, share in zip(places, shares, strict=True) if share}
    assert [(tokens == place).float().mean().item() for place in places] == pytest.approx(shares, abs=0.003)
    assert_close(logprobs, logits[0, tokens])


@pytest.mark.parametrize("top_p", [0.1, 0.9])
def test_a_nucleus_of_any_width_is_drawn_from_to_its_edge(top_p):
    logits = -torch.arange(10_000.0)[None] * 1e-5
    edge = (logits.softmax(-1).cumsum(-1) < top_p).sum().item()
    assert choose(logits, SamplingParams(1, top_p=top_p), torch.tensor([1.0]))[0].item() == edge


def test_logits_that_are_not_finite_stop_the_run():
    policy = adapted("llama")
    next(iter(policy.trainable().values())).data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        complete(started(policy), requests(SamplingParams(4)))
