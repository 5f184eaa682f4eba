"""With no `optim.lr`, RL steers the rate until an update's KL is a set share of the entropy."""

import copy
from statistics import fmean

import pytest
import tiny
import torch
from tiny_runs import cut_back
from tiny_updates import TEMPERATURE, Setup

import etude
from etude.algorithms.policy_gradient import PolicyGradient
from etude.config.loading import load_config
from etude.config.rollout import RolloutConfig
from etude.optim.steering import RateSteering, movement

STEERED = {"optim.lr": None}


def steered_rates(sensitivities, used=1.0):
    """The rate after each step, for a policy whose KL over its entropy is the sensitivity x the rate squared."""
    steering, rates = RateSteering(start=1.0, target=0.01), []
    for sensitivity in sensitivities:
        rate = used * steering.rate
        steering.observe({"updates/kl": 2 * sensitivity * rate**2, "entropy": 2.0}, rate)
        rates.append(steering.rate)
    return rates


def rates_of(result):
    return [line["lr"] for line in result.metrics if "lr" in line]


def test_a_small_move_measures_as_its_kl():
    torch.manual_seed(0)
    before = torch.randn(50).log_softmax(0)
    after = (before + 0.1 * torch.randn(50)).log_softmax(0)
    drawn = torch.multinomial(before.exp(), 200_000, replacement=True)
    assert movement(before[drawn], after[drawn]) == pytest.approx(
        (before.exp() * (before - after)).sum().item(), rel=0.05
    )


def test_the_rate_falls_at_once_rises_slowly_and_has_bounds():
    assert steered_rates([1.0] * 2) == pytest.approx([0.1, 0.1])
    assert steered_rates([0.01 / 9] * 4) == pytest.approx([1.5, 2.25, 3, 3])
    assert steered_rates([0.0] * 5)[-1] == 4 and steered_rates([1e9]) == [0.01]


def test_one_stray_measurement_at_most_halves_the_rate_and_a_lasting_change_is_followed():
    assert 0.05 < steered_rates([1.0, 1.0, 1e4])[-1] < 0.06
    assert steered_rates([1.0] + [25.0] * 20)[-1] == pytest.approx(0.02, rel=0.01)
    assert steered_rates([1e-9, 25.0])[-1] < 1  # however small the first measurement was


@pytest.mark.parametrize(
    ("gaps", "kl"),
    [
        ({"sampler/logprob_gap": 0.07}, 3 * 0.07**2),
        ({"sampler/logprob_gap": 0.4}, 0.02),
        ({"sampler/lag": 2, "sampler/logprob_gap": 0.4, "sampler/fresh_logprob_gap": 0.07}, 3 * 0.07**2),
    ],
    ids=["rounding", "a sampler that is far off", "lag"],
)
def test_the_rate_does_not_dwindle_when_rounding_alone_measures_above_the_target(gaps, kl):
    """These are a real run's figures: 1% of its entropy is 0.002, and rounding alone measured 0.005."""
    steering = RateSteering(start=1.0, target=0.01)
    for _ in range(100):
        steering.observe(gaps | {"updates/kl": 0.005 + 0.1 * steering.rate**2, "entropy": 0.2}, steering.rate)
        gaps.pop("sampler/fresh_logprob_gap", None)  # a step whose batch was already whole has none
    assert 0.005 + 0.1 * steering.rate**2 == pytest.approx(kl, rel=0.01)


def test_a_step_that_the_schedule_shrank_or_that_was_not_measured_changes_nothing():
    assert steered_rates([1.0] * 2, used=0.1) == [1, 1] and steered_rates([float("inf")]) == [1]
    assert steered_rates([1.0], used=0.8) == pytest.approx([0.1])


def test_the_kl_is_that_of_the_first_group_that_taught_between_the_weights_before_and_after():
    setup = Setup(entropy_coef=0.01)  # so that the group with equal rewards stays in the batch
    config = load_config({"model": {"path": "tiny"}, "algorithm": {"entropy_coef": 0.01}}, needs_tasks=False)
    rollout = RolloutConfig(temperature=TEMPERATURE)
    setup.algorithm = PolicyGradient(setup.learner, config.algorithm, rollout, measures_updates=True)
    groups = setup.groups(((1, 1, 1, 1), (0, 1, 0), (1, 0)))
    start = copy.deepcopy(setup.policy.network)
    measured = setup.learn(groups, 1).metrics["updates/kl"]
    paths = [episode.trajectories[0] for episode in groups[1].episodes]
    before, after = (tiny.one_at_a_time(network, paths, TEMPERATURE) for network in (start, setup.policy.network))
    assert measured == pytest.approx(movement(before, after), rel=1e-2) and measured > 1e-6


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_run_reaches_the_size_that_is_asked_for(runs, tuner):
    size = {"lora": 1e-6, "full": 1e-7}[tuner]
    result = runs.train(STEERED | {"tuner": tuner, "optim.update_size": size, "run.steps": 24})
    sizes = [line["updates/kl"] / line["entropy"] for line in result.metrics[14:] if "updates/kl" in line]
    assert size / 2 < fmean(sizes) < size * 2
    assert rates_of(result)[0] == load_config(result.dir).tuner.default_lr != rates_of(result)[-1]


@pytest.mark.thorough
def test_a_steered_run_resumes_exactly_and_its_plateau_still_cuts(runs):
    rates = rates_of(runs.assert_resumes_exactly(STEERED | {"optim.schedule.noise_range": None}))
    assert max(rates) > 1.5 * 3e-4 and rates[-1] < 0.6 * max(rates)


def test_a_given_rate_is_kept_also_by_a_resume_that_leaves_it_out(runs):
    runs.train({"run.steps": 2})
    result = runs.train(STEERED | {"run.steps": 4})
    assert rates_of(result) == [3e-3] * 4 and not any("updates/kl" in line for line in result.metrics)


def test_a_rate_that_is_given_on_a_resume_ends_the_steering(runs):
    folder = cut_back(runs.train(STEERED | {"run.steps": 4, "run.save_every": 1, "run.keep_last": 9}).dir, 2)
    assert rates_of(etude.train(load_config(folder, ["optim.lr=1e-5"]))) == pytest.approx([3e-4, 4.5e-4, 1e-5, 1e-5])


def test_an_offline_run_keeps_the_tuners_rate(runs):
    assert rates_of(runs.train(STEERED | runs.pairs() | {"algorithm": "dpo"})) == [3e-4] * 3
