"""Rows that are meant for offline training are not taken for maths problems."""

import pytest

from etude.errors import UserError

PAIR = {"prompt": "Why?", "chosen": "It is the right thing to do.", "rejected": "No."}
CHAT = {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": PAIR["chosen"]}]}


@pytest.mark.parametrize(("row", "algorithm"), [(PAIR, "dpo"), (CHAT, "sft")])
def test_replies_to_learn_from_are_refused_under_the_default_algorithm(row, algorithm, runs, write, command):
    changes = {"data.train_files": str(write([row, row], "rows.jsonl")), "reward": "math"}
    with pytest.raises(UserError, match=f"algorithm.kind={algorithm}"):
        runs.train(changes)
    code, _, error = command("check", runs.yaml(changes))
    assert code == 2 and f"algorithm.kind={algorithm}" in error


@pytest.mark.parametrize(("row", "reward"), [(PAIR, None), (PAIR | {"answer": "4"}, "math")])
def test_such_rows_serve_as_prompts_if_the_reward_can_judge_them(row, reward, runs, write, command):
    changes = {"data.train_files": str(write([row, row], "rows.jsonl"))} | ({"reward": reward} if reward else {})
    assert command("check", runs.yaml(changes))[0] == 0
