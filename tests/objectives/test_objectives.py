import math
import operator

import pytest
import torch

from etude.objectives import (
    centred,
    explained_variance,
    gae,
    kl,
    leave_one_out,
    losses,
    normalised,
    preferences,
    whitened,
)


@pytest.mark.parametrize("reward", [0.2, 0.35, 0.1, -1e9 / 3])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert centred([reward] * size) == normalised([reward] * size) == leave_one_out([reward] * size) == [0.0] * size
    assert not whitened(torch.full((size,), reward)).any()


def test_a_missing_reward_stays_out_of_the_baseline():
    assert centred([-1, -0.5, None]) == [-0.25, 0.25, 0]
    assert normalised([None, None]) == normalised([None, 1]) == [0, 0]


def test_advantages_are_scaled_by_the_sample_deviation():
    assert normalised([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2), (1.5, 2, -2.6, 0), (0.5, 2, -1, -2), (0.5, -2, 1.6, 0), (1.5, -2, 3, 2)],
)
def test_clipping_stops_only_moves_that_have_gone_far_enough(ratio, advantage, loss, slope):
    ratio = torch.tensor(ratio, requires_grad=True)
    found = losses.clipped_surrogate(ratio, torch.tensor(advantage), low=0.2, high=0.3)
    found.backward()
    assert (found.item(), ratio.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize("difference", [100.0, -100.0])
def test_a_huge_log_ratio_gives_a_finite_loss_and_gradient(difference):
    logprobs, other = torch.tensor([difference], requires_grad=True), torch.zeros(1)
    total = losses.clipped_surrogate(losses.ratio(logprobs, other), -torch.ones(1), 0.2, 0.2)
    total = total + sum(estimate(logprobs, other) for estimate in kl.KL_ESTIMATORS.values())
    total.backward()
    assert total.isfinite() and logprobs.grad.isfinite()


def test_one_token_of_loss_4_and_three_of_loss_0():
    sums, lengths = [4, 0], [1, 3]
    for weighting, total in {"token": 1, "reply": 2, "fixed": 0.25, "sum": 2}.items():
        assert sum(map(operator.mul, sums, losses.token_weights(weighting, lengths, max_new_tokens=8))) == total


def test_the_mismatch_weight_is_capped():
    weights = losses.mismatch_weights(torch.tensor([0.1, 0.9]).log(), torch.tensor([0.2, 0.1]).log(), cap=2)
    assert weights.tolist() == pytest.approx([0.5, 2])


def test_the_estimators_average_to_the_divergence():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.45, 0.33, 0.22])
    exact = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (policy, reference))).item()
    means = {name: (policy @ one(policy.log(), reference.log())).item() for name, one in kl.KL_ESTIMATORS.items()}
    assert [means["k1"], means["k3"]] == pytest.approx([exact, exact], rel=1e-4)
    assert means["k2"] == pytest.approx(exact, rel=0.05)


def test_leaving_one_out_and_whitening():
    assert leave_one_out([1, 0, 0.5, None]) == pytest.approx([0.75, -0.75, 0, 0])
    assert whitened(torch.tensor([1.0, 3, 5])).tolist() == pytest.approx([-1, 0, 1], abs=1e-5)


def test_gae_by_hand_and_unchanged_by_padding():
    rewards, values = torch.tensor([0.0, 0, 1]), torch.tensor([0.5, 0.2, 0.4])
    # The errors are 0.9 x 0.2 - 0.5, 0.9 x 0.4 - 0.2 and 1 - 0.4, and each passes 0.45 of itself back.
    wanted = [-0.32 + 0.45 * (0.16 + 0.45 * 0.6), 0.16 + 0.45 * 0.6, 0.6]
    assert gae(rewards, values, gamma=0.9, lam=0.5).tolist() == pytest.approx(wanted)
    padded = (torch.cat([part, torch.zeros(2)]) for part in (rewards, values))
    assert gae(*padded, gamma=0.9, lam=0.5).tolist() == pytest.approx([*wanted, 0, 0])


def test_gae_looks_past_the_last_action_but_not_past_an_episodes_end():
    ends = torch.tensor([False, True, False])
    assert gae(torch.ones(3), torch.zeros(3), 0.5, 1, ends=ends, next_value=4).tolist() == [1.5, 1, 3]


def test_explained_variance():
    returns = torch.tensor([0.0, 2, 4])
    found = [explained_variance(values, returns) for values in (returns + 7, returns / 2, torch.ones(3))]
    assert found == pytest.approx([1, 0.75, 0])
    assert explained_variance(returns, torch.full((3,), 0.35)) is None


def value_and_slope(function, at):
    at = torch.tensor(at, requires_grad=True)
    found = function(at)
    return found.item(), torch.autograd.grad(found, at)[0].item()


ONE = torch.tensor(1.0)
BY_HAND = {
    "dual clip": (lambda r: losses.clipped_surrogate(r, -2 * ONE, 0.2, 0.2, dual=3), 5.0, (6, 0)),
    "below the dual clip": (lambda r: losses.clipped_surrogate(r, -2 * ONE, 0.2, 0.2, dual=3), 2.0, (4, 2)),
    "no dual clip for a gain": (lambda r: losses.clipped_surrogate(r, ONE, 0.2, 9, dual=3), 5.0, (-5, -1)),
    "cispo at its cap": (lambda p: losses.cispo(p, losses.ratio(p, -4 * ONE), 2 * ONE, 5), -1.0, (10, -10)),
    "cispo below it": (lambda p: losses.cispo(p, losses.ratio(p, -ONE), 2 * ONE, 5), -1.0, (2, -2)),
    "reinforce": (lambda p: losses.reinforce(p, 3 * ONE), -2.0, (6, -3)),
    "a value that went far enough": (lambda v: losses.value_loss(v, 0 * ONE, ONE, 0.2), 0.5, (0.32, 0)),
    "a value that went astray": (lambda v: losses.value_loss(v, 0 * ONE, ONE, 0.2), -0.5, (1.125, -1.5)),
    "an unclipped value": (lambda v: losses.value_loss(v, 0 * ONE, ONE), 0.5, (0.125, -0.5)),
    "odds of 3": (preferences.bradley_terry, math.log(3), (-math.log(0.75), -0.25)),
    "smoothed": (lambda gap: preferences.bradley_terry(gap, 0.25), math.log(3), (0.562335, 0)),
    "ipo": (lambda gap: preferences.ipo(gap, 0.1), 2.0, (9, -6)),
    "log odds": (preferences.log_odds, math.log(0.75), (math.log(3), 4)),
    "kto, good": (lambda s: preferences.kto(s, ONE.bool(), 1), 1 + math.log(3), (0.25, -0.1875)),
    "kto, bad": (lambda s: preferences.kto(s, ~ONE.bool(), 1), 1 + math.log(3), (0.75, 0.1875)),
}


@pytest.mark.parametrize("case", BY_HAND)
def test_a_loss_and_its_slope_by_hand(case):
    function, at, wanted = BY_HAND[case]
    assert value_and_slope(function, at) == pytest.approx(wanted, abs=1e-5)


def test_a_certain_reply_has_finite_odds():
    assert all(map(math.isfinite, value_and_slope(preferences.log_odds, 0.0)))


@pytest.mark.parametrize(("mean", "wanted"), [(True, [4, 4, 0.5]), (False, [16, 16, 0.5])])
def test_one_ratio_for_each_reply(mean, wanted):
    found = losses.reply_ratio(torch.tensor([2, 8, 0.5]).log(), torch.zeros(3), [2, 1], mean=mean)
    assert found.tolist() == pytest.approx(wanted)
