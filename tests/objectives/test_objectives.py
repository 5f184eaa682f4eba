import operator

import pytest
import torch

from etude.objectives import kl, losses
from etude.objectives.advantages import centred, normalised


@pytest.mark.parametrize("reward", [0.2, 0.35, 0.1, -1e9 / 3])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert centred([reward] * size) == normalised([reward] * size) == [0.0] * size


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
    assert sum(map(operator.mul, sums, losses.token_mean_weights(lengths))) == 1
    assert sum(map(operator.mul, sums, losses.reply_mean_weights(lengths))) == 2


def test_the_mismatch_weight_is_capped():
    weights = losses.mismatch_weights(torch.tensor([0.1, 0.9]).log(), torch.tensor([0.2, 0.1]).log(), cap=2)
    assert weights.tolist() == pytest.approx([0.5, 2])


def test_the_estimators_average_to_the_divergence():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.45, 0.33, 0.22])
    exact = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (policy, reference))).item()
    means = {name: (policy @ one(policy.log(), reference.log())).item() for name, one in kl.KL_ESTIMATORS.items()}
    assert [means["k1"], means["k3"]] == pytest.approx([exact, exact], rel=1e-4)
    assert means["k2"] == pytest.approx(exact, rel=0.05)
