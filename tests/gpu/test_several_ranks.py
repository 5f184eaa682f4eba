"""The GPU's trainer and engine in two processes, against one."""

from functools import partial

import pytest
import torch
from fused_on_cpu import train_fused
from tiny_runs import assert_same_within_rounding

from etude.api.launch.here import everywhere, with_followers
from etude.distributed.ranks import ALONE

SHARD = {"run.shard": True, "data.rollout_batch_size": 3, "optim.micro_batch_tokens": 20, "algorithm.kl_coef": 0.1}
CASES = [
    {"rollout.max_lag": 1},
    SHARD,
    SHARD | {"tuner": "full", "optim.activation_checkpointing": True},
    SHARD | {"tuner": {"kind": "lisa", "activated_layers": 1, "step_interval": 1}},
    SHARD | {"tuner": "reft"},
]


@pytest.mark.emulated
@pytest.mark.thorough
def test_two_ranks_on_a_cpu_learn_what_one_does(runs):
    with with_followers(2, "cpu") as ranks:
        for index, changes in enumerate(CASES):
            two = everywhere(ranks, partial(train_fused, runs.config(changes, f"two-{index}")))
            assert_same_within_rounding(two.folder, train_fused(runs.config(changes, f"one-{index}"), ALONE).folder)


@pytest.mark.card
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_learn_what_one_does(shard, gpu_runs):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    two = gpu_runs.train({"tuner": "full", "run.processes": 2, "run.shard": shard}, "two")
    assert_same_within_rounding(two.dir, gpu_runs.train({"tuner": "full"}).dir)
