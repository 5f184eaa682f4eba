"""Each preset and part, against its formula computed one reply at a time."""

import statistics
from dataclasses import replace

import pytest
import tiny
import torch
from tiny_updates import MAX_NEW_TOKENS, TEMPERATURE, Setup, assert_same_gradient
from torch.testing import assert_close

from etude.algorithms.policy_losses import POLICY_LOSSES, LossInputs
from etude.config.algorithm import LOSSES, PresetConfig
from etude.errors import RunError, UserError

REWARDS = ((1, 0, 0.5, None), (0.2, 0.9, 0.4), (-1, 2))
LENGTHS = (1, 9, 4, 3, 12, 5, 2, 6)
TOKENS = sum(LENGTHS)


def normalised(*groups):
    return [(reward - statistics.mean(each)) / statistics.stdev(each) for each in groups for reward in each]


GRPO = normalised((1, 0, 0.5), (0.2, 0.9, 0.4), (-1, 2))
EACH_TOKEN = [reward for reward, n in zip((1, 0, 0.5, 0.2, 0.9, 0.4, -1, 2), LENGTHS, strict=True) for _ in range(n)]
MEAN, DEVIATION = statistics.mean(EACH_TOKEN), statistics.stdev(EACH_TOKEN)
# Each reply's advantage, and the weight of a token in a reply of n.
PRESETS = {
    "dr_grpo": ([0.5, -0.5, 0, -0.3, 0.4, -0.1, -1.5, 1.5], lambda n: 1 / (8 * MAX_NEW_TOKENS)),
    "dapo": (normalised((1, 0, 0.5), (0.2, -0.1, 0.4), (-1, 2)), lambda n: 1 / TOKENS),
    "gspo": (GRPO, lambda n: 1 / (8 * n)),
    "cispo": (GRPO, lambda n: 1 / TOKENS),
    "rloo": ([0.75, -0.75, 0, -0.45, 0.6, -0.15, -3, 3], lambda n: 1 / 8),
    "reinforce_pp": ([(r - MEAN) / DEVIATION for r in (1, 0, 0.5, 0.2, 0.9, 0.4, -1, 2)], lambda n: 1 / TOKENS),
    "remax": ([0.75, -0.25, 0.25, -0.05, 0.65, 0.15, -1.25, 1.75], lambda n: 1 / 8),
}


def scored(groups):
    return [episode.trajectories[0] for group in groups for episode in group.episodes if episode.reward is not None]


def logprobs(network, groups):
    return [tiny.one_at_a_time(network, [trajectory], TEMPERATURE) for trajectory in scored(groups)]


def before_actions(network, trajectory):
    """Logits and last states, by transformers alone."""
    found = network(input_ids=torch.tensor([trajectory.tokens]), output_hidden_states=True, use_cache=False)
    places = torch.tensor(trajectory.actions) - 1
    return found.logits[0, places], found.hidden_states[-1][0, places]


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
@pytest.mark.parametrize("kind", PRESETS)
@pytest.mark.sampled(every=5)
def test_a_presets_advantages_and_gradient(kind, micro_batch_tokens):
    setup, (advantages, weight) = Setup(micro_batch_tokens, kind=kind), PRESETS[kind]
    groups = setup.groups(REWARDS)
    if kind == "remax":
        groups = [replace(group, greedy=replace(group.episodes[0], reward=0.25)) for group in groups]
    pairs = zip(advantages, logprobs(setup.policy.network, groups), strict=True)
    wanted = setup.gradient_of(sum(-advantage * weight(len(each)) * each.sum() for advantage, each in pairs))
    found = [advantage for group in setup.learn(groups, 1).advantages for advantage in group]
    assert found == pytest.approx([*advantages[:3], 0, *advantages[3:]], abs=1e-5)
    assert_same_gradient(*setup.gradients, wanted)


def test_the_length_penalty_rises_over_the_last_share_of_the_limit():
    setup = Setup(advantage="centred", length_penalty=0.5)
    result = setup.learn(setup.groups([(0, 0, None, None), (0, 0, None), (0, 0)]), 1)
    assert [each[0] - each[1] for each in result.advantages] == pytest.approx([0.5, 1, 0])  # 9, 12 and 6 of 12 tokens


def test_a_masked_reply_leaves_the_denominator_but_not_the_baseline(notes):
    setup = Setup(mask_cut_off=True)
    groups = setup.groups(REWARDS)
    pairs = zip(GRPO, logprobs(setup.policy.network, groups), strict=True)
    wanted = setup.gradient_of(
        sum(-a * each.sum() for a, each in pairs if len(each) < MAX_NEW_TOKENS) / (TOKENS - MAX_NEW_TOKENS)
    )
    setup.learn(groups, 1)
    setup.learn([replace(groups[1], episodes=groups[1].episodes[1:2] * 2)], 2)
    assert_same_gradient(*setup.gradients, wanted)
    assert "every reply was cut off, and so masked, so there is no update" in notes.text


@pytest.mark.parametrize(("family", "tuner"), [("llama", "lora"), ("gemma3", "full"), ("gpt2", "lora")])
def test_the_entropy_bonus_teaches_even_where_rewards_are_equal(family, tuner):
    setup = Setup(20, family, tuner, entropy_coef=0.5)
    groups = setup.groups([(1,) * 4, (1,) * 3, (1,) * 2])
    logits = torch.cat([before_actions(setup.policy.network, trajectory)[0] for trajectory in scored(groups)])
    wanted = setup.gradient_of(-0.5 * torch.distributions.Categorical(logits=logits / TEMPERATURE).entropy().mean())
    setup.learn(groups, 1)
    assert_same_gradient(*setup.gradients, wanted)


def test_a_users_advantage_and_loss_see_one_group_and_one_reply():
    def loss(logprobs, old_logprobs, advantages):
        return -(advantages + 1) * logprobs * len(logprobs)

    setup = Setup(16, advantage=lambda rewards: [r == max(rewards) for r in rewards], loss=loss)
    groups = setup.groups(REWARDS)
    pairs = zip((2, 1, 1, 1, 2, 1, 1, 2), logprobs(setup.policy.network, groups), strict=True)
    wanted = setup.gradient_of(sum(-a * each.sum() * len(each) for a, each in pairs) / TOKENS)
    setup.learn(groups, 1)
    assert_same_gradient(*setup.gradients, wanted)


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ({"advantage": lambda rewards: rewards[:1]}, "a finite number for each reward"),
        ({"advantage": lambda rewards: 1 / 0}, "ZeroDivisionError"),
        ({"advantage": "nowhere.py:f"}, "algorithm.advantage: There is no file"),
        ({"loss": lambda new, old, advantages: new.sum()}, "a loss for each token"),
        ({"loss": lambda new, old, advantages: old}, "no gradient"),
    ],
)
def test_a_users_broken_function_is_found_before_any_step(part, said):
    with pytest.raises(UserError, match=said):
        Setup(**part)


def test_an_advantage_that_breaks_later_stops_the_run_before_the_update():
    setup = Setup(advantage=lambda rewards: [reward if reward >= 0 else float("nan") for reward in rewards])
    with pytest.raises(RunError, match="finite"):
        setup.learn(setup.groups(), 1)
    assert not setup.gradients


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ppo_against_a_plain_loop(family, micro_batch_tokens):
    setup = Setup(micro_batch_tokens, family, kind="ppo", gamma=0.9, lam=0.8, value_coef=0.5, kl_coef=0.3)
    head = setup.algorithm.state_dict()["critic"]
    tiny.disturb([*head.values(), *setup.policy.trainable().values()], 0.01)
    groups, network = setup.groups(REWARDS), setup.policy.network
    ours, theirs = logprobs(network, groups), logprobs(setup.start, groups)
    values = [before_actions(network, p)[1] @ head["critic.weight"] * 16 + head["critic.bias"] for p in scored(groups)]
    advantages, returns = [], []
    final_rewards = [reward for each in REWARDS for reward in each if reward is not None]
    for final, each, other, value in zip(final_rewards, ours, theirs, values, strict=True):
        rewards, value = (-0.3 * (each - other)).tolist(), [*value.tolist(), 0]
        rewards[-1] += final
        errors = [reward + 0.9 * value[t + 1] - value[t] for t, reward in enumerate(rewards)]
        advantages += [sum(0.72**k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
        returns += [sum(0.9**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(errors))]
    advantages, returns, values = torch.tensor(advantages), torch.tensor(returns), torch.cat(values)
    value_loss = (values - (advantages + values.detach())).square().mean() / 2
    loss = -((advantages - advantages.mean()) / advantages.std() * torch.cat(ours)).mean() + 0.5 * value_loss
    of_head, found = torch.autograd.grad(loss, head["critic.weight"], retain_graph=True)[0], []
    wanted = setup.gradient_of(loss)
    setup.learner.optimizer.register_step_pre_hook(lambda *_: found.append(head["critic.weight"].grad.clone()))
    metrics = setup.learn(groups, 1).metrics
    assert_same_gradient(*setup.gradients, wanted)
    assert_same_gradient(*found, of_head)
    assert metrics["value/loss"] == pytest.approx(value_loss.item(), rel=1e-4)
    explained = 1 - (returns - values).var() / returns.var()
    assert metrics["value/explained_variance"] == pytest.approx(explained.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "recurrent"])
def test_a_state_is_the_one_before_its_action_on_either_path(family):
    policy, groups = tiny.tuned(family, "full"), tiny.random_groups(0)
    wanted = torch.cat([before_actions(policy.network, trajectory)[1] for trajectory in tiny.flat(groups)])
    assert_close(policy.states(groups), wanted, atol=1e-4, rtol=1e-4)
    assert_close(policy.forward(groups, 1.0, states=True).states, wanted, atol=1e-4, rtol=1e-4)


def test_the_config_names_exactly_the_registered_losses():
    assert set(LOSSES) == set(POLICY_LOSSES)


PER_TOKEN_LOSSES = {
    "clip": (
        {"clip_low": 0.02, "clip_high": 0.1, "dual_clip": 1.05},
        lambda ratio, logprobs, advantage: (
            -(ratio.clamp(max=1.1) if advantage > 0 else ratio.clamp(0.98, 1.05)) * advantage
        ),
    ),
    "cispo": (
        {"cispo_cap": 1.05},
        lambda ratio, logprobs, advantage: -ratio.clamp(max=1.05).detach() * advantage * logprobs,
    ),
    "reinforce": ({}, lambda ratio, logprobs, advantage: -advantage * logprobs),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_its_formulas_gradient_once_the_ratios_have_moved(loss):
    settings, formula = PER_TOKEN_LOSSES[loss]
    setup = Setup(optim={"lr": 3e-5}, loss=loss, epochs=2, mismatch_cap=None, **settings)
    groups = setup.groups()
    advantages = setup.learn(groups, 1).advantages
    setup.policy.network.load_state_dict(setup.weights_at_update[1])
    terms = []
    for group, group_advantages in zip(groups, advantages, strict=True):
        for episode, advantage in zip(group.episodes, group_advantages, strict=True):
            if episode.reward is not None:
                logprobs = tiny.one_at_a_time(setup.policy.network, episode.trajectories, TEMPERATURE)
                ratio = (logprobs - torch.tensor(episode.trajectories[0].sampler_logprobs)).exp()
                terms.append(formula(ratio, logprobs, advantage))
    assert_same_gradient(setup.gradients[1], setup.gradient_of(torch.cat(terms).mean()))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("advantage", [2.0, -2.0])
def test_each_loss_is_its_formula_on_both_sides_of_every_bound(loss, advantage):
    settings, formula = PER_TOKEN_LOSSES[loss]
    ratio, old = torch.tensor([0.5, 0.99, 1.0, 1.03, 1.07, 3.0]), torch.full((6,), -2.0)
    inputs = LossInputs(old + ratio.log(), old, torch.full((6,), advantage), [6])
    found = POLICY_LOSSES[loss](inputs, PresetConfig(loss=loss, **settings))
    assert_close(found, formula(ratio, inputs.logprobs, advantage))


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_no_gradient_where_the_advantage_is_0(loss):
    logprobs, old = torch.tensor([-2.7, -2.0, -2.0, -0.9], requires_grad=True), torch.full((4,), -2.0)
    inputs = LossInputs(logprobs, old, torch.tensor([0.0, 0.0, 1.0, 0.0]), [2, 1, 1])
    POLICY_LOSSES[loss](inputs, PresetConfig(loss=loss, **PER_TOKEN_LOSSES[loss][0])).sum().backward()
    assert (logprobs.grad != 0).tolist() == [False, False, True, False]
