"""Each trainer's data layout with its own kind of reward file, from the command line to the logged episodes."""

import json

import pytest
from tiny_runs import record, write_rows

import etude

PAIRS = [(f"{a}+1?", str(a + 1)) for a in range(4)]
# Each reward pays the reply's length plus 100 times the gold answer, so that a mixed-up pairing shows.
CASES = {
    "etude": (
        lambda question, answer: {"question": question, "answer": f"add them\n#### {answer}"},
        "def score(reply, task):\n    return len(reply) + 100 * int(task.answer)",
    ),
    "verl": (
        lambda question, answer: {
            "prompt": [{"role": "user", "content": question}],
            "data_source": "sums",
            "reward_model": {"ground_truth": answer},
            "extra_info": {"unit": 100},
        },
        "def score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': len(solution_str) + extra_info['unit'] * int(ground_truth)}",
    ),
    "easyr1": (
        lambda question, answer: {"problem": question, "answer": answer},
        "REWARD_TYPE = 'batch'\ndef score(reward_inputs):\n"
        "    return [{'overall': len(one['response']) + 100 * int(one['ground_truth'])} for one in reward_inputs]",
    ),
    "trl": (
        lambda question, answer: {"prompt": [{"role": "user", "content": question}], "solution": answer},
        "async def score(completions, solution, **kwargs):\n"
        "    return [len(turns[0]['content']) + 100 * int(gold) for turns, gold in zip(completions, solution)]",
    ),
    "swift": (
        lambda question, answer: {"messages": [{"role": "user", "content": question}], "solution": answer},
        "class score:\n    def __call__(self, completions, solution, **kwargs):\n"
        "        return [len(text) + 100 * int(gold) for text, gold in zip(completions, solution)]",
    ),
}


@pytest.mark.parametrize("convention", CASES)
@pytest.mark.sampled(every=2)
def test_files_written_for_another_trainer_just_run(convention, runs, command, tiny_model, tmp_path):
    row, source = CASES[convention]
    write_rows(tmp_path / "rows.jsonl", [row(*pair) for pair in PAIRS])
    (tmp_path / "math.py").write_text(source)
    settings = [f"model.path={tiny_model}", "data.train_files=rows.jsonl", "reward=math.py:score"]
    code, shown, _ = command("check", *settings)
    assert code == 0 and f"{convention} convention" in shown
    assert command("train", *settings, "rollout.max_new_tokens=8", "run.steps=1", "run.dir=run")[0] == 0
    episodes = [json.loads(line) for line in (tmp_path / "run/episodes/step-000001.jsonl").read_text().splitlines()]
    assert len(episodes) == 64
    for episode in episodes:
        question = episode["prompt"] if isinstance(episode["prompt"], str) else episode["prompt"][0]["content"]
        assert episode["reward"] == len(episode["reply"]) + 100 * int(dict(PAIRS)[question])


def test_errors_that_persist_save_the_run_and_a_mended_one_goes_on(runs, tmp_path):
    source = "def score(completions, trainer_state, **kwargs):\n    {}\n    return [len(text) for text in completions]"
    (tmp_path / "reward.py").write_text(source.format("assert trainer_state.global_step < 2, 'the service is down'"))
    changes = {"reward": f"{tmp_path}/reward.py:score", "run.steps": 8}
    with pytest.raises(etude.RunError, match="the service is down"):
        runs.train(changes)
    status = json.loads((tmp_path / "run/status.json").read_text())
    assert (status["state"], status["step"]) == ("failed", 4) and "line 2" in status["error"]
    before = record(tmp_path / "run", step=4)["metrics"]
    assert [line["reward/errors"] for line in before[1:]] == [0, 0, 8, 8]
    assert "reward/mean" not in before[-1]
    (tmp_path / "reward.py").write_text(source.format("pass"))
    assert record(runs.train(changes).dir)["metrics"][:5] == before


def test_a_reward_that_fails_only_on_the_trial_replies_still_trains(runs, notes):
    def only_short_replies(reply, task):
        assert len(reply) <= 6
        return len(reply)

    assert runs.train({"reward": only_short_replies}).step == 3
    assert "failed on the trial reply" in notes.text


def test_check_shows_the_worked_solution_that_a_trl_reward_gets(runs, write, command):
    rows = write_rows(
        runs.folder / "gsm8k.jsonl", [{"question": f"{n}+24?", "answer": "48+24\n#### 72"} for n in "123"]
    )
    reward = write("def reward(completions, answer, **kwargs):\n    return [0.0] * len(answer)")
    code, out, _ = command("check", runs.yaml({"data.train_files": rows, "data.val_files": None, "reward": reward}))
    assert code == 0 and r"gets answer='48+24\n#### 72'" in out and "Its answer: 72" not in out
