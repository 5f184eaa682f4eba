"""`etude eval`, `etude chat` and `etude.load`."""

import io
import json
import shutil
import string
from functools import partial
from pathlib import Path

import pytest
import tiny
from tiny_reward import digits
from tiny_runs import write_rows

import etude
from etude.api import evaluation
from etude.chat.tool_calls import ToolCall
from etude.runs.folder import RunFolder
from etude.runs.opening import open_run


@pytest.fixture
def run(run_with_an_early_best):
    return run_with_an_early_best


def test_eval_survives_its_checkpoint_being_pruned(run, command, monkeypatch):
    play = evaluation._roll_out
    prune = partial(shutil.rmtree, run.dir / "checkpoints", ignore_errors=True)
    monkeypatch.setattr(evaluation, "_roll_out", lambda *arguments: prune() or play(*arguments))
    assert json.loads(command("eval", run.dir, "--json")[1])["reward"]["mean"] == run.metrics[-1]["val/reward"]


def test_a_run_is_used_after_its_data_has_gone_and_its_base_has_moved(runs, command, tmp_path):
    run = runs.train({"model.path": tiny.save_model(tmp_path / "base")})
    shutil.move("base", "moved")
    Path("train.jsonl").unlink()
    assert command("export", run.dir, "out")[0] == 2
    assert command("export", run.dir, "out", "model.path=moved")[0] == 0
    assert command("eval", run.dir, "model.path=moved")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", ".", "out"], "not a run folder"),
        (["export", "run", "out", "--checkpoint", "7"], "Choose from: last, best, 1, 3"),
        (["eval", "run", "tuner.rank=2"], "tuner.rank has no effect here"),
        (["eval", "run", "data.val_files=absent.jsonl"], "absent.jsonl"),
        (["eval", "run/checkpoints/step-000001"], "run --checkpoint 1"),
        (["eval", "run", "rollout.group_size=2", "--samples=3"], "Keep one"),
        (["eval", "MODEL"], "data.val_files"),
        (["chat", "MODEL", "--checkpoint", "best"], "is for a run folder"),
        (["chat", "/no/such/run"], "/no/such/run"),
    ],
)
def test_a_mistake_exits_2(arguments, cause, run, command, tiny_model):
    code, _, error = command(*(tiny_model if word == "MODEL" else word for word in arguments))
    assert code == 2 and cause in error


def test_eval_of_a_run_gives_its_own_validation_scores_and_their_difference(run, command):
    scores = json.loads(command("eval", run.dir, "--json")[1])
    first, last = run.metrics[0]["val/reward"], run.metrics[-1]["val/reward"]
    assert first != last
    found = [part["reward"]["mean"] for part in (scores["start"], scores, scores["difference"])]
    assert found == pytest.approx([first, last, last - first])
    assert (scores["step"], scores["tasks"]) == (3, 5)
    table = command("eval", run.dir)[1]
    assert f"{last:.3f} (" in table and f"{last - first:+.3f} (" in table


@pytest.mark.thorough
def test_eval_of_a_model_gives_pass_at_k_for_each_source(runs, command, tiny_model):
    settings = ["data.val_files=[val.jsonl, train.jsonl]", f"reward={runs.base['reward']['path']}"]
    arguments = [tiny_model, *settings, "rollout.max_new_tokens=6", "--samples", "6", "--passing", "0.3"]
    scores = json.loads(command("eval", *arguments, "--json")[1])
    assert {name: own["tasks"] for name, own in scores["sources"].items()} == {"val.jsonl": 5, "train.jsonl": 8}
    passes = [scores[f"pass@{k}"] for k in (1, 2, 4, 6)]
    assert 0 < passes[0]["mean"] < passes[1]["mean"] < passes[2]["mean"] <= passes[3]["mean"]
    assert all(one["low"] < one["mean"] <= one["high"] for one in passes)
    assert "difference" not in scores
    assert "pass@6" in command("eval", *arguments)[1]


def test_a_run_that_did_not_move_differs_from_its_start_by_exactly_nothing(runs, command):
    scores = json.loads(command("eval", runs.train({"optim.lr": 1e-15}).dir, "--samples=4", "--json")[1])
    assert scores["difference"]["reward"] == {"mean": 0, "low": None, "high": None}
    assert scores["reward"]["low"] < scores["reward"]["high"]


def test_eval_of_a_run_with_a_python_reward_asks_for_one(runs, command):
    code, _, error = command("eval", runs.train({"reward": digits}).dir)
    assert code == 2 and "reward=file.py:function" in error


def test_chat_answers_each_line_as_the_run_did_and_survives_bad_ones(run, command, monkeypatch):
    first, second = RunFolder(run.dir).episodes("validation", 3)[:2]
    asked = [{"role": "user", "content": second["prompt"]}]
    history = [*asked, {"role": "assistant", "content": second["reply"]}, {"role": "user", "content": "and?"}]
    lines = [
        *(
            first["prompt"],
            "",
            "{broken",
            '{"messages": [{"role": "user"}]}',
            '"\\ud800"',
            json.dumps({"prompt": "x" * 3000}),
        ),
        *map(json.dumps, [{"messages": asked}, {"prompt": "and?"}, {"messages": history}]),
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    code, shown, _ = command("chat", run.dir, "--json", "rollout.max_new_tokens=6")
    answers = [json.loads(line) for line in shown.splitlines()]
    assert code == 0
    assert ["error" in answer for answer in answers] == [False, True, True, True, True, False, False, False]
    assert [answers[0]["reply"], answers[5]["reply"]] == [first["reply"], second["reply"]]
    assert answers[6] == answers[7]


@pytest.mark.parametrize("tuner", ["lora", "reft"])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.sampled(every=2)
def test_chat_streams_a_token_at_a_time(tuner, fast, runs, command, monkeypatch):
    from etude.api.chat import Chat

    run, seen = runs.train({"tuner": tuner, "model.fast_path": fast}), []
    logged = max(RunFolder(run.dir).episodes("validation", 3), key=lambda episode: len(episode["reply"]))
    asked = [{"role": "user", "content": logged["prompt"]}]
    reply = Chat(*open_run(run.dir), greedy=True).reply(asked, watch=seen.append)
    assert reply.reply == logged["reply"] and seen == [reply.reply[:length] for length in range(1, 6)]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{logged['prompt']}\n/reset\n{logged['prompt']}\n"))
    assert command("chat", run.dir, "rollout.max_new_tokens=6")[:2] == (0, f"{logged['reply']}\n" * 2)


@pytest.mark.parametrize("tools", [None, "calculator"])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.sampled(every=2)
def test_chat_streams_turns_as_json_and_goes_on_after_a_stop(tools, fast, runs, command, monkeypatch):
    call = ToolCall("calculator", {"expression": "6*7"})
    monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: [call])
    monkeypatch.setattr("etude.cli.chatting._SECONDS_BETWEEN_LINES", 0)
    turns = {"rollout.tools": tools, "rollout.max_turns": 2, "rollout.stop": list(string.ascii_letters[::3])}
    run = runs.train(turns | {"run.steps": 1, "model.fast_path": fast})
    asked = {"messages": [{"role": "user", "content": "1+2?"}]}
    requests = [asked, asked | {"stream": True, "stop_file": str(run.dir)}, asked | {"stream": True}]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(map(json.dumps, requests))))
    plain, stopped, *partial, whole = map(json.loads, command("chat", run.dir, "--json")[1].splitlines())
    assert stopped["stop"] == "stopped" and stopped["turns"] == partial[0]["turns"]
    assert whole == plain | {"turns": whole["turns"]} and whole["turns"][-1]["content"] == plain["reply"]
    assert [turn["content"] for turn in whole["turns"][1:-1]] == ["42"] * bool(tools)
    *earlier, last = partial[-1]["turns"]
    assert earlier == whole["turns"][:-1] and plain["reply"].startswith(last["content"].rstrip("\ufffd"))


def test_load_gives_a_plain_frozen_model(run):
    model, tokenizer = etude.load(run.dir, checkpoint=1)
    assert model.state_dict().keys() == tiny.network().state_dict().keys()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert tokenizer.chat_template == tiny.TEMPLATE


def test_eval_of_an_offline_run_takes_the_rows_that_it_held_out(runs, command, monkeypatch):
    def talk(number, reply):
        turns = [("user", f"{number}?"), ("assistant", "so"), ("user", "and?"), ("assistant", reply)]
        return [{"role": role, "content": content} for role, content in turns]

    rows = [{"prompt": f"{n}?", "chosen": talk(n, "1" * (n % 9 + 1)), "rejected": talk(n, "a")} for n in range(40)]
    data = {"data.train_files": write_rows(runs.folder / "pairs.jsonl", rows), "data.val_files": None}
    changes = {"algorithm": "dpo", "data.val_fraction": 0.2, "data.max_reply_length": 7, "run.steps": 1}
    folder = runs.train(data | changes).dir
    play, played = evaluation._roll_out, set()

    def noting(policy, plan, *rest):
        played.update(task.id for task in plan.validation)
        return play(policy, plan, *rest)

    monkeypatch.setattr(evaluation, "_roll_out", noting)
    code, _, notes = command("eval", folder)
    assert code == 0 and "trained on" not in notes
    assert played == {episode["task_id"] for episode in RunFolder(folder).episodes("validation", 1)}
    code, _, error = command("eval", folder, "data.val_fraction=0.5")
    assert code == 2 and "rows that were trained on" in error
    assert "Give data.val_files" in command("eval", folder, "data.train_files=train.jsonl")[2]


def test_eval_says_that_it_does_not_read_other_training_files(run, command):
    assert "data.train_files has no effect" in command("eval", run.dir, "data.train_files=val.jsonl")[2]


def test_chat_reads_json_as_utf_8_in_any_locale(run, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\u0141?\n".encode()), "cp1252"))
    code, shown, _ = command("chat", run.dir, "--json")
    assert code == 0 and "reply" in json.loads(shown.splitlines()[-1])
