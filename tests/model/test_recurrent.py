"""Recurrent layers in a pack: over many chunks, with each prompt run once, and with no leak between sequences."""

import pytest
import tiny
import torch

from etude.model.recurrent.delta_rule import DeltaRule

LONG = ((150, (70, 1, 130, 2)), (1, (65, 2)), (64, (1,)), (2, (3,)))


@pytest.mark.parametrize(("family", "recompute"), [("qwen3.5", False), ("qwen3.5", True), ("lfm2", False)])
def test_runs_of_many_chunks_and_runs_shorter_than_the_convolution_equal_the_plain_pass(family, recompute):
    tiny.assert_equals_plain_pass(tiny.tuned(family, "full", recompute=recompute), tiny.random_groups(0, LONG))


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
def test_groups_that_share_their_start_or_nothing_equal_the_plain_pass(family):
    opening = list(range(5, 25))
    groups = [[tiny.trajectory([*opening, 30 + at], [7, 8, 9, end]) for end in (1, 2)] for at in range(3)]
    groups += [[tiny.trajectory([first, 4], [6, 7]) for first in (1, 2)]]
    tiny.assert_equals_plain_pass(tiny.tuned(family), groups)


def test_a_prompt_is_scanned_once_for_all_its_replies(monkeypatch):
    lengths, scan = [], DeltaRule.scan
    monkeypatch.setattr(
        DeltaRule, "scan", lambda op, runs, *rest: lengths.append(list(runs.lengths)) or scan(op, runs, *rest)
    )
    tiny.tuned("qwen3.5").logprobs(tiny.random_groups(1, [(40, (5, 6, 7))]), 1.0)
    assert lengths == [[40], [4, 5, 6]]


def test_a_state_that_decays_at_once_gives_finite_and_equal_gradients():
    policy = tiny.tuned("qwen3.5", "full")
    policy.network.model.layers[0].linear_attn.A_log.data = torch.tensor([-3.0, 0.0, 3.0, 4.0])
    tiny.assert_equals_plain_pass(policy, tiny.random_groups(0, [(20, (9, 3))]))
