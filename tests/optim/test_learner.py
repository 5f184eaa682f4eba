"""The algorithm and the learner together, against the formula computed one reply at a time."""

from dataclasses import replace

import pytest
import tiny
import torch
from tiny_updates import SHAPES, Setup, assert_same_gradient
from torch.testing import assert_close

from etude.errors import RunError
from etude.optim.micro_batches import micro_batches


@pytest.mark.parametrize(("family", "tuner"), [("llama", "lora"), ("mistral", "full"), ("gpt2", "lora")])
@pytest.mark.parametrize("weighting", ["token", "reply"])
def test_the_gradient_is_the_formulas_at_any_micro_batch_size(family, tuner, weighting):
    setups = [Setup(budget, family, tuner, weighting=weighting) for budget in (1, 16, 30, 1000)]
    groups = setups[0].groups()
    wanted = setups[0].formula(groups, per_reply=weighting == "reply")
    for setup in setups:
        setup.learn(groups, 1)
        assert_same_gradient(*setup.gradients, wanted)


@pytest.mark.parametrize("place", ["loss", "reward"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_kl_penalty_is_against_the_starting_policy(place, tuner):
    setup = Setup(20, tuner=tuner, kl_coef=0.3, kl_in=place)
    assert setup.learn(setup.groups(), 1).metrics["kl"] == 0
    tiny.disturb(setup.policy.trainable().values(), 0.01)
    wanted = setup.formula(setup.groups(), **{f"kl_in_{place}": 0.3})
    assert setup.learn(setup.groups(), 2).metrics["kl"] != 0
    assert_same_gradient(setup.gradients[1], wanted)


def test_a_moving_reference_follows_on_its_steps_alone():
    setup = Setup(kl_coef=0.1, reference={"decay": 0.75, "every": 2})
    start = setup.weights()
    setup.learn(setup.groups(), 1)
    assert setup.algorithm.state_dict()["reference"]["shadow"] is None
    setup.learn(setup.groups(), 2)
    ref_weight = torch.cat([part.flatten() for part in setup.algorithm.state_dict()["reference"]["shadow"].values()])
    assert_close(ref_weight, 0.75 * start + 0.25 * setup.weights())


@pytest.mark.parametrize(("target", "factor"), [(1e-9, 1.02), (1e3, 0.98)])
def test_the_adaptive_coefficient_moves_towards_its_target(target, factor):
    setup = Setup(kl_coef=0.1, kl_target=target)
    used = [setup.learn(setup.groups(), step).metrics["kl_coef"] for step in (1, 2, 3)]
    assert used[0] == 0.1
    assert used[2] / used[1] == pytest.approx(factor)


def test_one_update_is_one_pass_over_each_informative_prompt_and_reply():
    setup = Setup()
    setup.learn(setup.groups(), 1)
    # The first group's third reply is at the mean, and its fourth has no reward. A last token is no input.
    assert setup.tokens_per_pass == [(7 + 0 + 8) + (12 + 1 + 5)]


def test_a_group_is_split_only_when_it_is_too_large_alone():
    policy, batch = tiny.tuned(), tiny.random_groups(0, SHAPES)
    parts = list(micro_batches(batch, policy.cost, budget=18))
    assert [[len(group) for group in part.groups] for part in parts] == [[3], [1], [2], [1], [2]]
    assert [part.actions[0].stop for part in parts] == [14, 16, 31, 36, 44]
    (part,) = micro_batches(batch, policy.cost, budget=99, only=[0, 2])
    assert part.groups == [batch[0], batch[2]] and part.actions == [slice(0, 16), slice(36, 44)]


def test_later_updates_are_clipped_against_the_policy_that_sampled():
    setup = Setup(epochs=3, optim={"lr": 0.02})
    groups = setup.groups()
    wanted = setup.formula(groups)
    metrics = setup.learn(groups, 1).metrics
    assert len(setup.gradients) == 3
    assert_same_gradient(setup.gradients[0], wanted)
    assert metrics["sampler/logprob_gap"] < 1e-5
    unclipped = Setup(epochs=3, optim={"lr": 0.02}, clip_low=0.999, clip_high=1e6)
    unclipped.learn(groups, 1)
    assert not torch.allclose(setup.gradients[1], unclipped.gradients[1], atol=1e-3)


def test_tokens_are_weighted_for_the_samplers_error():
    setup = Setup()
    wanted = setup.formula(setup.groups()) * torch.tensor(-0.2).exp()
    assert setup.learn(setup.groups(sampler_error=0.2), 1).metrics["sampler/logprob_gap"] == pytest.approx(
        0.2, abs=1e-5
    )
    assert_same_gradient(*setup.gradients, wanted)


def test_a_sampler_far_from_the_trainer_stops_the_run_before_the_update():
    setup = Setup()
    with pytest.raises(RunError, match="max_logprob_gap"):
        setup.learn(setup.groups(sampler_error=0.6), 1)
    assert not setup.gradients


def test_with_no_reward_at_all_there_is_no_update(notes):
    setup = Setup()
    setup.learn(setup.groups([[None] * 4, [None] * 3, [None] * 2]), 1)
    assert not setup.gradients
    assert "no update" in notes.text


def test_a_rate_of_one_millionth_moves_a_weight_of_one_in_a_bfloat16_run():
    setup = Setup(tuner="full", dtype="bfloat16", optim={"lr": 1e-6})
    gain = setup.policy.network.model.norm.weight
    gain.data.fill_(1.0)
    setup.learn(setup.groups(), 1)
    assert (gain - 1).abs().max().item() == pytest.approx(1e-6, rel=0.1)


def test_the_gradient_is_clipped_and_its_norm_reported_as_it_was():
    setup = Setup(optim={"max_grad_norm": 0.01})
    wanted = setup.formula(setup.groups()).norm().item()
    assert setup.learn(setup.groups(), 1).metrics["grad_norm"] == pytest.approx(wanted, rel=1e-4)
    assert setup.gradients[0].norm().item() == pytest.approx(0.01, rel=1e-3)


def test_gradients_that_are_not_finite_are_skipped_counted_and_at_last_fatal():
    setup = Setup()
    start, parameter = setup.weights(), next(iter(setup.policy.trainable().values()))
    fault = parameter.register_hook(lambda grad: grad * torch.nan)
    assert not any(setup.learn(setup.groups(), n).metrics for n in (1, 2))
    assert setup.learner.counts.skipped == 2
    assert torch.equal(setup.weights(), start)
    fault.remove()
    setup.learn(setup.groups(), 3)
    assert setup.weights().isfinite().all() and not torch.equal(setup.weights(), start)
    parameter.register_hook(lambda grad: grad * torch.inf)
    setup.learn(setup.groups(), 4)
    setup.learn(setup.groups(), 5)
    with pytest.raises(RunError, match="3 gradients in a row"):
        setup.learn(setup.groups(), 6)


def run_out_of_memory_above(setup, rows):
    def allocate(layer, inputs):
        if inputs[0].numel() > rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    setup.policy.network.get_input_embeddings().register_forward_pre_hook(allocate)


def test_out_of_memory_halves_the_micro_batch_and_gives_the_same_gradient():
    setup = Setup(micro_batch_tokens=18)
    groups = setup.groups()
    wanted = setup.formula(groups)
    run_out_of_memory_above(setup, 17)  # the first micro-batch fits, and has left a gradient when the second fails
    setup.learn(groups, 1)
    assert_same_gradient(*setup.gradients, wanted)
    resumed = Setup(micro_batch_tokens=18).learner
    resumed.load_state_dict(setup.learner.state_dict())
    assert resumed.budget == setup.learner.budget == 9


def test_out_of_memory_on_one_reply_names_the_remedy():
    setup = Setup()
    groups = setup.groups()
    run_out_of_memory_above(setup, 3)
    with pytest.raises(RunError, match="activation_checkpointing"):
        setup.learn(groups, 1)


def test_the_gap_stops_a_run_only_on_replies_that_the_present_weights_wrote():
    setup = Setup()
    stale = setup.groups(sampler_error=0.6)
    assert setup.learn(stale, 2).metrics["sampler/logprob_gap"] == pytest.approx(0.6, abs=1e-4)
    [*stale, last] = setup.groups(sampler_error=0.6)
    fresh = replace(last, episodes=tuple(replace(episode, policy_version=2) for episode in last.episodes))
    with pytest.raises(RunError, match="max_logprob_gap"):
        setup.learn([*stale, fresh], 3)
