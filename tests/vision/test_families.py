"""Each family's log-probs, gradients and samples, against the model's own pass."""

import dataclasses
import weakref

import pytest
import tiny
import torch
from tiny_vision import FAST, PLAIN, TASKS, VisionSetup, noise, placeholders
from torch.testing import assert_close

from etude.engines.cpu.engine import CpuEngine
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.plain import PlainEngine
from etude.errors import UserError
from etude.model.vision.parts import parts_of
from etude.types import Task, Trajectory

EVERY_PART = {"freeze_vit": False, "freeze_aligner": False}
TUNINGS = {
    "language": {},
    "aligner": {"kind": "full", "freeze_llm": True, "freeze_aligner": False},
    "tower": {"kind": "lora", "freeze_llm": True, "freeze_vit": False},
    "everything": {"kind": "full", **EVERY_PART},
}


def assert_equals_plain_pass(seeing):
    groups = seeing.groups()
    ours, plain = seeing.policy.logprobs(groups, 0.7), seeing.one_at_a_time(TASKS, groups, 0.7)
    assert_close(ours, plain, atol=1e-4, rtol=1e-5)
    ours, plain = tiny.gradient(seeing.policy, ours), tiny.gradient(seeing.policy, plain)
    assert plain.norm() > 0.01
    assert (ours - plain).norm() < 1e-4 * plain.norm()


def sample(seeing, tasks=TASKS, samples=3, temperature=1.0, **sizes):
    kind = CpuEngine if seeing.policy.fast else PlainEngine
    engine = kind(Vocabulary(frozenset([tiny.END]), str), **{"cache_tokens": 9999, "max_batch": 99} | sizes)
    engine.refresh(seeing.policy)
    prompts = list(map(seeing.renderer.render, tasks))
    requests = [
        Request(p.tokens, tuple(range(samples)), SamplingParams(8, temperature), images=p.images) for p in prompts
    ]
    return [
        [
            Trajectory(p.tokens + c.tokens, tiny.trajectory(p.tokens, c.tokens).actions, c.logprobs, p.images)
            for c in completions
        ]
        for p, completions in zip(prompts, complete(engine, requests), strict=True)
    ]


def assert_sampler_agrees(seeing, **sizes):
    groups = sample(seeing, **sizes)
    sampled = torch.tensor([logprob for path in tiny.flat(groups) for logprob in path.sampler_logprobs])
    with torch.no_grad():
        assert_close(sampled, seeing.one_at_a_time(TASKS, groups), atol=1e-4, rtol=1e-5)


def count_tower_passes(seeing):
    passes = []
    seeing.policy.network.get_encoder(modality="image").register_forward_hook(lambda *_: passes.append(1))
    return passes


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("family", FAST + PLAIN)
@pytest.mark.sampled(every=42)
def test_logprobs_gradients_and_samples_equal_a_plain_pass_before_and_after_an_update(family, tuning, model_of):
    seeing = VisionSetup(model_of(family), {"tuner": TUNINGS[tuning]})
    assert seeing.policy.fast == (family in FAST)
    for _ in range(2):
        assert_sampler_agrees(seeing)
        assert_equals_plain_pass(seeing)
        tiny.disturb(seeing.policy.trainable().values(), 0.02)


@pytest.mark.parametrize("family", FAST)
@pytest.mark.sampled(every=5)
def test_a_fast_family_on_the_plain_path(family, model_of):
    seeing = VisionSetup(model_of(family), {"model.fast_path": False})
    assert_sampler_agrees(seeing)
    assert_equals_plain_pass(seeing)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_recomputing_activations_changes_nothing(family, model_of):
    changes = {"tuner": EVERY_PART, "optim.activation_checkpointing": True}
    assert_equals_plain_pass(VisionSetup(model_of(family), changes))


def test_replies_that_wait_for_room_keep_their_positions(model_of):
    assert_sampler_agrees(VisionSetup(model_of("qwen2_5_vl")), max_batch=2)


@pytest.mark.parametrize("family", FAST)
@torch.no_grad()
def test_the_same_text_with_another_picture_shares_no_prefix(family, model_of):
    seeing = VisionSetup(model_of(family))
    first, other = seeing.groups(TASKS[:2])
    twins = [first[1], dataclasses.replace(first[1], images=other[0].images)]
    alone = [seeing.policy.logprobs([[path]], 1.0) for path in twins]
    assert (alone[0] - alone[1]).abs().max() > 1e-2
    assert_close(seeing.policy.logprobs([twins], 1.0), torch.cat(alone), atol=1e-4, rtol=0)
    assert seeing.policy.cost([twins]) == 2 * seeing.policy.cost([twins[:1]])


@pytest.mark.parametrize("tuning", ["language", "aligner"])
@pytest.mark.parametrize("family", FAST)
@pytest.mark.sampled(every=5)
def test_a_frozen_tower_runs_once_for_each_distinct_picture(family, tuning, model_of):
    seeing = VisionSetup(model_of(family), {"tuner": TUNINGS[tuning]})
    passes = count_tower_passes(seeing)
    for _ in range(2):
        seeing.policy.logprobs(sample(seeing), 1.0).sum().backward()
    assert len(passes) == 3


@pytest.mark.parametrize("family", PLAIN)
@pytest.mark.sampled(every=2)
def test_on_the_plain_path_it_runs_once_for_each_prompts_pictures(family, model_of):
    seeing = VisionSetup(model_of(family))
    passes = count_tower_passes(seeing)
    for _ in range(2):
        seeing.policy.logprobs(sample(seeing), 1.0).sum().backward()
    assert len(passes) == 3


def test_the_cache_keeps_to_its_bound_and_changes_no_result(model_of):
    tasks = [Task("?", images=[noise(seed)]) for seed in range(12)]
    roomy, tight = (VisionSetup(model_of("llava"), {"model.image_cache_gb": size}) for size in (1, 5000 / 2**30))
    assert sample(roomy, tasks) == sample(tight, tasks)
    assert 0 < tight.policy.encoder._cache.bytes <= 5000 < roomy.policy.encoder._cache.bytes
    picture = roomy.renderer.render(Task("?", images=[noise(99)])).images[0]
    roomy.policy.encoder.features(picture)
    picture = weakref.ref(picture)
    assert picture() is None  # with its file's bytes, which the bound does not count


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.sampled(every=2)
def test_a_placeholder_is_never_sampled_however_likely(family, tuner, model_of):
    seeing = VisionSetup(model_of(family), {"tuner": tuner})
    head, banned = seeing.policy.network.get_output_embeddings(), placeholders(seeing.policy.network)
    head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    head.weight.data[banned] *= 30
    with torch.no_grad():
        logits = seeing.policy.policy(torch.arange(tiny.VOCABULARY)[None])
        assert torch.isin(logits.argmax(-1), torch.tensor(banned)).any()
        for temperature in (0, 1):
            groups = sample(seeing, samples=8, temperature=temperature)
            assert not {path.tokens[action] for path in tiny.flat(groups) for action in path.actions} & set(banned)
        sampled = torch.tensor([logprob for path in tiny.flat(groups) for logprob in path.sampler_logprobs])
        assert_close(seeing.policy.logprobs(groups, 1.0), sampled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAST + PLAIN)
@pytest.mark.parametrize(("part", "named"), [("llm", "text_model|language_model|lm_head"), ("vit", "vis")])
@pytest.mark.sampled(every=5)
def test_only_the_parts_that_are_not_frozen_train(family, part, named, model_of):
    frozen = {f"freeze_{name}": name != part for name in ("llm", "vit", "aligner")}
    for kind in ("lora", "full"):
        policy = VisionSetup(model_of(family), {"tuner": {"kind": kind} | frozen}).policy
        assert policy.trainable()
        for name in policy.trainable():
            assert any(word in name for word in named.split("|"))
            assert not any(word in name for word in ("merger", "connector", "projector"))
    assert set(parts_of(policy.network).values()) == {"llm", "vit", "aligner"}


def test_a_target_in_a_frozen_part_names_the_setting(model_of):
    with pytest.raises(UserError, match=r"no linear layer's name ends in fc1.*freeze_vit"):
        VisionSetup(model_of("idefics3"), {"tuner.target_modules": "fc1"})


def test_a_fast_path_that_misplaces_images_is_found_at_load(model_of, monkeypatch, notes):
    monkeypatch.setattr("etude.model.inputs.MULTI_AXIS_FAMILIES", ())
    assert not VisionSetup(model_of("qwen2_5_vl")).policy.fast
    assert "differs from the model's own pass" in notes.text
