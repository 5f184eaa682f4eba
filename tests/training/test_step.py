"""What a step passes on to its parts, as seen from a whole run."""

import json

import pytest

NARROWEST = {"rollout.top_k": 1, "rollout.top_p": 1e-6, "rollout.min_p": 1}


def test_the_tuner_is_told_of_each_step_and_its_metrics_are_logged(runs):
    adalora = {"kind": "adalora", "init_r": 4, "target_r": 1, "tinit": 0, "tfinal": 0, "delta_t": 1}
    lines = runs.train({"tuner": adalora, "data.val_files": None}).metrics
    ranks = [line["tuner/rank"] for line in lines]
    assert 4 > ranks[0] > ranks[1] > ranks[2] == 1


@pytest.mark.parametrize(("cut", "alike"), [({}, False), *(({k: v}, True) for k, v in NARROWEST.items())], ids=str)
def test_each_cut_in_the_config_reaches_the_engine(cut, alike, runs):
    folder = runs.train(cut | {"run.steps": 1, "data.rollout_batch_size": 1, "data.val_files": None}).dir
    replies = {json.loads(line)["reply"] for line in (folder / "episodes/step-000001.jsonl").read_text().splitlines()}
    assert (len(replies) == 1) is alike
