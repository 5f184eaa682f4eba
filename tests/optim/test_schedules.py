import json
import random
import statistics

import pytest
import torch

from etude import PlateauSchedule
from etude.config.optim import ConstantConfig, DecayConfig
from etude.optim.schedules import DecaySchedule, Schedule


def optimizer(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates or [1.0]])


def rates(of):
    return [group["lr"] for group in of.param_groups]


def plateau_rates(metrics, resume_after=None, rate=1.0, **settings):
    """The rate after each evaluation, with a step before each."""
    sgd, seen = optimizer(rate), []
    schedule = PlateauSchedule(sgd, **settings)
    for count, metric in enumerate(metrics, start=1):
        schedule.step()
        schedule.observe(metric)
        if count == resume_after:
            saved, sgd = json.dumps(schedule.state_dict()), optimizer(rate)
            schedule = PlateauSchedule(sgd, **settings)
            schedule.load_state_dict(json.loads(saved))
        seen += rates(sgd)
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_without_noise_plateau_equals_torchs(seed):
    rng = random.Random(seed)
    shared = {"mode": rng.choice(["min", "max"]), "patience": rng.randint(0, 4), "cooldown": rng.randint(0, 3)}
    shared["threshold"] = rng.choice([0, 1e-4, 0.05])
    factor, floor = rng.uniform(0.1, 0.9), rng.choice([0, 0.01])
    ours, theirs = optimizer(1.0, 0.3), optimizer(1.0, 0.3)
    schedule = PlateauSchedule(ours, decay_rate=factor, lr_min=floor, **shared)
    oracle = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=factor, min_lr=floor, eps=0, **shared)
    metric = 1.0
    for _ in range(100):
        metric *= rng.choice([1, rng.uniform(0.9, 1.1)])
        schedule.observe(metric)
        oracle.step(metric)
        assert rates(ours) == pytest.approx(rates(theirs), rel=1e-9, abs=0)
    assert rates(ours)[0] < 1


@pytest.mark.parametrize("resume_after", [None, 1, 2, 3, 4])
@pytest.mark.parametrize("flat", [0.5, 0.0, -1.0])
def test_patience_2_and_a_flat_metric_cut_at_evaluation_4(flat, resume_after, notes):
    assert plateau_rates([flat] * 5, resume_after, patience=2) == [1, 1, 1, 0.1, 0.1]
    assert notes.text.count("cut from 1 to 0.1") == 1


def test_a_tiny_cut_is_still_made():
    assert plateau_rates([1, 1], rate=1e-9, patience=0) == pytest.approx([1e-9, 1e-10], rel=1e-9, abs=0)


def test_a_missing_metric_is_reported_once_and_does_not_count(notes):
    assert plateau_rates([{"val/reward": 1}, {}, {}, {"val/reward": 1}], patience=0) == [1, 1, 1, 0.1]
    assert notes.text.count("found no val/reward") == 1


def test_warm_up_ends_at_the_base_rate_and_its_evaluations_do_not_count():
    found = plateau_rates([1] * 5, patience=0, warmup_steps=4, warmup_lr_init=0.2)
    assert found == pytest.approx([0.4, 0.6, 0.8, 1, 0.1])


@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_noise_is_bounded_never_accumulates_and_survives_a_resume(kind):
    noisy = {"noise_range": (10, 400), "noise_type": kind, "noise_pct": 0.5, "lr_min": 0.6, "patience": 10_000}
    found = plateau_rates([1] * 410, **noisy)
    assert set(found[:9] + found[399:]) == {1}
    assert min(found) == 0.6 and 1.45 < max(found) < 1.5
    assert statistics.median(found[200:399]) == pytest.approx(1, abs=0.1)
    assert (
        plateau_rates([1] * 410, resume_after=50, **noisy) == found != plateau_rates([1] * 410, noise_seed=1, **noisy)
    )


def test_the_noise_settings_each_have_their_effect():
    assert set(plateau_rates(range(20), noise_range=0, noise_pct=0)) == {1}
    assert statistics.stdev(plateau_rates(range(500), noise_range=0, noise_std=0.05)) == pytest.approx(0.05, rel=0.15)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0, 0.5, 1, 0.88284, 0.6, 0.31716, 0.2, 0.2]),
    ],
)
def test_the_other_schedules(kind, wanted):
    sgd, seen = optimizer(), []
    if kind == "constant":
        schedule = Schedule(sgd, ConstantConfig(warmup_steps=2))
    else:
        schedule = DecaySchedule(sgd, DecayConfig(kind=kind, warmup_steps=2, lr_min=0.2), horizon=6)
    for _ in wanted:
        seen += rates(sgd)
        schedule.step()
    assert seen == pytest.approx(wanted, abs=1e-5)


def test_another_metric_starts_a_new_record_and_keeps_the_cuts():
    first = PlateauSchedule(optimizer(), metric="a", patience=0, decay_rate=0.5)
    first.observe(100)
    first.observe(100)
    second = PlateauSchedule(resumed := optimizer(), metric="b", patience=0, decay_rate=0.5)
    second.load_state_dict(first.state_dict())
    for value in (1, 2, 3):
        second.observe(value)
    assert rates(resumed) == [0.5]


def test_warmup_ratio_is_a_share_of_the_steps_that_the_epochs_come_to(runs):
    run = runs.train({"run.epochs": 1.5, "optim.schedule": {"kind": "linear", "warmup_ratio": 0.3}})
    assert [line["lr"] / 3e-3 for line in run.metrics[1:]] == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.25])
    with pytest.raises(ValueError, match="Keep one"):
        runs.config({"optim.schedule": {"warmup_ratio": 0.1, "warmup_steps": 2}})
