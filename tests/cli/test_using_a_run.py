"""`etude export`, `etude eval` and `etude chat`."""

import io
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from tiny_runs import digits, write_rows

import etude
from etude.api import evaluation
from etude.runs.folder import RunFolder
from etude.runs.opening import open_run
from etude.tuners.adapters import AdapterTuner


def greedy_reply(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([chat["input_ids"]]), max_new_tokens=6, do_sample=False)
    return tokenizer.decode(tokens[0, len(chat["input_ids"]) :], skip_special_tokens=True)


@pytest.fixture
def run(runs):
    """Its best checkpoint is its first."""
    falling = {"optim.schedule": {"kind": "linear"}, "run.best_metric": "lr", "optim.lr": 0.03}
    return runs.train(falling | {"run.eval_every": 1})


@pytest.mark.parametrize(("choice", "step"), [([], 3), (["--checkpoint", "best"], 1), (["--checkpoint=1"], 1)])
def test_plain_transformers_gives_the_replies_that_the_run_logged(choice, step, run, command):
    assert command("export", run.dir, "out", *choice)[0] == 0
    logged = {step: RunFolder(run.dir).episodes("validation", step) for step in (1, 3)}
    assert logged[1] != logged[3]
    assert [greedy_reply("out", one["prompt"]) for one in logged[step]] == [one["reply"] for one in logged[step]]
    assert f"steps: {step}" in Path("out/README.md").read_text()


def test_the_export_carries_the_runs_template_and_a_card_without_local_paths(runs, command, tmp_path):
    Path("chat.jinja").write_text("say " + tiny.TEMPLATE)
    run = runs.train({"data.chat_template": str(tmp_path / "chat.jinja"), "data.format_prompt": None})
    assert command("export", run.dir, "out", "data.system_prompt=``` <b>be brief")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template.startswith("say ")
    card = Path("out/README.md").read_text()
    assert "````yaml\nsystem prompt: '``` <b>be brief'\n````" in card
    assert "train.jsonl" in card and str(tmp_path.parent) not in card


def test_a_precision_can_be_asked_for_and_rounding_that_swamps_the_training_is_reported(runs, command):
    run = runs.train({"optim.lr": 1e-6})
    for options, file in ((["--adapter"], "adapter_model"), ([], "model")):
        code, _, notes = command("export", run.dir, "out", "--dtype", "bfloat16", "--overwrite", *options)
        assert code == 0 and ("--dtype float32" in notes) == (not options)
        assert {tensor.dtype for tensor in load_file(f"out/{file}.safetensors").values()} == {torch.bfloat16}
    assert not Path("out/adapter_config.json").exists()


def test_nothing_is_overwritten_unasked_and_some_things_never(run, runs, command, tiny_model):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    assert command("export", run.dir, "out")[0] == 0
    for arguments, cause in [
        (["out"], "add --overwrite"),
        (["notes", "--overwrite"], "not a model's folder"),
        (["notes/mine.txt", "--overwrite"], "not a model's folder"),
        ([run.dir, "--overwrite"], "holds the run"),
        ([tiny_model, "--overwrite"], "starting model"),
        (["notes/mine.txt/out"], "Cannot write"),
    ]:
        code, _, error = command("export", run.dir, *arguments)
        assert code == 2 and cause in error
    Path("out/checkpoint-10").mkdir()
    assert "also holds the folder checkpoint-10" in command("export", run.dir, "out", "--overwrite")[2]
    second = runs.train({"model.path": str(run.dir)}, "second")
    assert "starting model" in command("export", second.dir, tiny_model, "--overwrite")[2]
    assert Path("notes/mine.txt").read_text() == "keep"


def test_an_empty_working_folder_is_filled_and_not_replaced(run, command, monkeypatch):
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert command("export", run.dir, ".")[0] == 0
    assert Path("model.safetensors").exists()


def test_a_bfloat16_gemma_passes_the_exports_check(runs, command, tmp_path):
    model = tiny.save_model(tmp_path / "gemma", "gemma3", hidden_size=40)  # whose root bfloat16 rounds by 0.2%
    assert command("export", runs.train({"model.path": model, "model.dtype": "bfloat16"}).dir, "out")[0] == 0


def test_eval_survives_its_checkpoint_being_pruned(run, command, monkeypatch):
    play = evaluation._roll_out
    prune = partial(shutil.rmtree, run.dir / "checkpoints", ignore_errors=True)
    monkeypatch.setattr(evaluation, "_roll_out", lambda *arguments: prune() or play(*arguments))
    assert json.loads(command("eval", run.dir, "--json")[1])["reward"]["mean"] == run.metrics[-1]["val/reward"]


def test_an_export_that_computes_something_else_is_not_written(run, command, monkeypatch):
    assert command("export", run.dir, "out")[0] == 0
    before = Path("out/model.safetensors").read_bytes()
    monkeypatch.setattr("etude.model.adapted.AdaptedLinear.weight", property(lambda layer: layer.base.weight))
    files = AdapterTuner.peft_files
    monkeypatch.setattr(
        AdapterTuner, "peft_files", lambda tuner, config, t: files(tuner, config | {"lora_alpha": 1}, t)
    )
    for options in ([], ["--adapter"]):
        code, _, error = command("export", run.dir, "out", "--overwrite", *options)
        assert code == 1 and "logits differ" in error
    assert Path("out/model.safetensors").read_bytes() == before
    assert not list(Path().glob("out/.*"))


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
def test_chat_streams_a_token_at_a_time(tuner, fast, runs, command, monkeypatch):
    from etude.api.chat import Chat

    run, seen = runs.train({"tuner": tuner, "model.fast_path": fast}), []
    logged = max(RunFolder(run.dir).episodes("validation", 3), key=lambda episode: len(episode["reply"]))
    asked = [{"role": "user", "content": logged["prompt"]}]
    reply = Chat(*open_run(run.dir), greedy=True).reply(asked, watch=seen.append)
    assert reply.reply == logged["reply"] and seen == [reply.reply[:length] for length in range(1, 6)]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{logged['prompt']}\n/reset\n{logged['prompt']}\n"))
    assert command("chat", run.dir, "rollout.max_new_tokens=6")[:2] == (0, f"{logged['reply']}\n" * 2)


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
    assert "rows that were trained on" in command("eval", folder, "data.val_fraction=0.5")[2]
    assert command("eval", folder, "data.train_files=train.jsonl")[0] == 0


def test_eval_says_that_it_does_not_read_other_training_files(run, command):
    assert "data.train_files has no effect" in command("eval", run.dir, "data.train_files=val.jsonl")[2]


def test_chat_reads_json_as_utf_8_in_any_locale(run, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\u0141?\n".encode()), "cp1252"))
    code, shown, _ = command("chat", run.dir, "--json")
    assert code == 0 and "reply" in json.loads(shown.splitlines()[-1])
