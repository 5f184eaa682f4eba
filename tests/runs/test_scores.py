import itertools
import random
from statistics import fmean

import pytest

from etude.runs.scores import mean_interval, pass_at, share_interval, summarise
from etude.types import Episode, Group, Task


def groups(*rewards):
    return [Group(Task("?"), tuple(Episode((), (), "", "eos", 0, reward=one) for one in own)) for own in rewards]


@pytest.mark.parametrize(("passed", "k"), list(itertools.product(range(6), range(1, 6))))
def test_pass_at_k_is_the_mean_over_all_subsets(passed, k):
    outcomes = [True] * passed + [False] * (5 - passed)
    assert pass_at(k, passed, 5) == pytest.approx(fmean(map(any, itertools.combinations(outcomes, k))))


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (4, 3.182), (7, 2.447), (11, 2.228), (121, 1.980)])
def test_students_interval_has_the_tabulated_width(count, quantile):
    interval = mean_interval([count] + [0] * (count - 1))  # a mean of 1, with a standard error of 1
    assert interval == pytest.approx({"mean": 1, "low": 1 - quantile, "high": 1 + quantile}, abs=2e-3)


def test_wilsons_interval():
    assert share_interval([1] * 8 + [0] * 2) == pytest.approx({"mean": 0.8, "low": 0.4902, "high": 0.9433}, abs=1e-4)
    assert share_interval([0] * 10) == pytest.approx({"mean": 0, "low": 0, "high": 0.2775}, abs=1e-4)


def test_the_paired_interval_covers_the_true_gain_and_is_narrower_than_either_scores():
    rng, covered = random.Random(0), []
    for _ in range(300):
        levels = [rng.uniform(0, 5) for _ in range(20)]
        before, after = (groups(*([level + rng.gauss(gain, 0.2)] for level in levels)) for gain in (0, 0.1))
        scores = summarise(after, before, passing=1)
        gain, own = scores["difference"]["reward"], scores["reward"]
        covered.append(gain["low"] < 0.1 < gain["high"])
        assert gain["high"] - gain["low"] < own["high"] - own["low"]
    assert 0.91 < fmean(covered) < 0.98


def test_a_reply_without_a_reward_fails_and_counts_as_the_worst():
    scores = summarise(groups([1, None], [None, None], [0, 0]), groups([-1, 0], [1, 1], [None, None]), passing=1)
    assert (scores["unscored"], scores["reward"]["mean"], scores["pass@2"]["mean"]) == (3, -1 / 3, 1 / 3)
    assert [scores["difference"][name]["mean"] for name in ("reward", "pass@1")] == pytest.approx([-1 / 6, -1 / 6])


def test_a_gain_on_few_tasks_is_neither_certain_nor_past_what_is_possible():
    def gain(*after):
        return summarise(groups(*after), groups([0], [0]), passing=1)["difference"]["reward"]

    assert gain([1], [1]) == {"mean": 1, "low": None, "high": None}
    assert gain([1], [0]) == {"mean": 0.5, "low": -1, "high": 1}


def test_weights_that_sum_to_just_below_one_still_pass():
    assert summarise(groups([0.7 + 0.2 + 0.1], [0.999]), None, 1.0)["pass@1"]["mean"] == 0.5
