"""`etude export`."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from etude.loading.reward_models import Classifier, TrainedReward
from etude.runs.folder import RunFolder
from etude.system.removal import RECORD
from etude.tuners.adapters import AdapterTuner


def greedy_reply(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([chat["input_ids"]]), max_new_tokens=6, do_sample=False)
    return tokenizer.decode(tokens[0, len(chat["input_ids"]) :], skip_special_tokens=True)


@pytest.fixture
def run(run_with_an_early_best):
    return run_with_an_early_best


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
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template.endswith("say " + tiny.TEMPLATE)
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
        (["notes/mine.txt", "--overwrite"], "not a folder"),
        ([run.dir, "--overwrite"], "holds the run"),
        ([tiny_model, "--overwrite"], "starting model"),
        (["notes/mine.txt/out"], "Cannot write"),
    ]:
        code, _, error = command("export", run.dir, *arguments)
        assert code == 2 and cause in error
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
    assert [path.name for path in Path("out").glob(".*")] == [RECORD]


def test_overwrite_replaces_only_the_files_that_an_export_wrote(run, command, write):
    assert command("export", run.dir, "out", "--checkpoint=1")[0] == 0
    before = Path("out/model.safetensors").read_bytes()
    mine = [write("keep", f"out/{name}") for name in ("NOTES.md", "model-q8.gguf", "checkpoint-10/config.json")]
    assert command("export", run.dir, "out", "--overwrite")[0] == 0
    assert Path("out/model.safetensors").read_bytes() != before
    assert [file.read_text() for file in mine] == ["keep"] * 3

    card = write("My own card.", "out/README.md")
    code, _, error = command("export", run.dir, "out", "--overwrite")
    assert code == 2 and "README.md" in error and card.read_text() == "My own card."


def test_a_model_that_no_export_wrote_is_not_replaced(run, command, tmp_path):
    code, _, error = command("export", run.dir, tiny.save_model(tmp_path / "other"), "--overwrite")
    assert code == 2 and "model.safetensors" in error


def test_an_export_that_a_run_started_from_is_not_replaced_while_that_run_exists(run, runs, command, tmp_path):
    assert command("export", run.dir, "out", "--checkpoint=1")[0] == 0
    second = runs.train({"model.path": str(tmp_path / "out"), "run.steps": 1}, "second")
    code, _, error = command("export", run.dir, "out", "--overwrite")
    assert code == 2 and str(second.dir) in error
    assert command("eval", second.dir)[0] == 0
    shutil.rmtree(second.dir)
    assert command("export", run.dir, "out", "--overwrite")[0] == 0


def test_an_export_is_protected_by_whichever_link_a_run_reached_it(run, runs, command, tmp_path):
    assert command("export", run.dir, "deep/down/out")[0] == 0
    Path("latest").symlink_to(tmp_path / "deep/down/out")
    second = runs.train({"model.path": str(tmp_path / "latest"), "run.steps": 1}, "second")
    for name in ("deep/down/out", "latest"):
        code, _, error = command("export", run.dir, name, "--overwrite")
        assert code == 2 and str(second.dir) in error


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL.")
@pytest.mark.thorough
def test_the_next_export_clears_what_a_killed_one_left(run, command):
    killed_after_the_weights = (
        "import os, signal, etude.api.export as export, etude.cli\n"
        "export.keep_base_configs = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "etude.cli.main()"
    )
    killed = subprocess.run([sys.executable, "-c", killed_after_the_weights, "export", run.dir, "out"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(Path("out").glob(".*/model.safetensors")) and not list(Path("out").glob("[!.]*"))
    assert command("export", run.dir, "out")[0] == 0
    assert [path.name for path in Path("out").glob(".*")] == [RECORD]


def test_a_full_disk_is_a_clear_error_that_leaves_nothing(run, command, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    code, _, error = command("export", run.dir, "new/out")
    assert code == 1 and "No space left" in error and "Traceback" not in error
    assert not Path("new").exists()


def test_an_export_keeps_the_form_of_its_bases_own_files(runs, command, tmp_path):
    """transformers 4 reads `rope_theta` and `torch_dtype`, and would take its defaults if they were missing."""
    base = Path(tiny.save_model(tmp_path / "base"))
    settings = json.loads((base / "config.json").read_text())
    older = {key: value for key, value in settings.items() if key not in ("rope_parameters", "dtype")}
    older |= {"rope_theta": 100_000, "torch_dtype": "float32"}
    (base / "config.json").write_text(json.dumps(older))
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))

    assert command("export", runs.train({"model.path": str(base)}).dir, "out", "--dtype", "bfloat16")[0] == 0
    assert json.loads(Path("out/config.json").read_text()) == older | {"torch_dtype": "bfloat16"}
    for name in ("tokenizer_config.json", "tokenizer.json"):
        assert Path("out", name).read_bytes() == (base / name).read_bytes()


def test_an_export_names_none_of_its_bases_own_code(runs, command, tmp_path):
    """Phi-3 is such a base: transformers has its class, and its folder has one too."""
    base = Path(tiny.save_model(tmp_path / "base"))
    for name, classes in [
        ("config.json", {"AutoConfig": "own.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "own.Tokenizer"]}),
    ]:
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"auto_map": classes}))
    assert command("export", runs.train({"model.path": str(base), "run.steps": 1}).dir, "out")[0] == 0
    for loader in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        loader.from_pretrained("out", trust_remote_code=True)


def test_an_export_is_prompted_as_the_run_was_unless_told_otherwise(runs, command, write):
    template = write("{{ greeting }}" + tiny.TEMPLATE, "chat.jinja")
    data = {
        "system_prompt": "it's \\ {{ 1 }}\n",
        "chat_template_kwargs": {"greeting": "hi"},
        "chat_template": str(template),
    }
    run = runs.train({f"data.{key}": value for key, value in data.items()} | {"run.steps": 1})
    assert command("export", run.dir, "out")[0] == 0
    render = partial(transformers.AutoTokenizer.from_pretrained("out").apply_chat_template, tokenize=False)
    question = {"role": "user", "content": "0+0?"}
    trained_on = json.loads(command("check", run.dir, "--rows")[1].splitlines()[0])["prompt"]
    assert render([question], add_generation_prompt=True) == trained_on
    own = render([{"role": "system", "content": "mine"}, question], greeting="bye")
    assert own.startswith("bye") and "mine" in own and "it's" not in own


def test_a_small_update_is_not_rounded_away_by_default(runs, command):
    run = runs.train({"optim.lr": 1e-6, "model.dtype": "bfloat16"})
    assert command("export", run.dir, "out")[0] == 0
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.float32}
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.float32


@pytest.mark.parametrize("template", ["auto", "off"])
@pytest.mark.parametrize("settings", [["system_prompt"], ["format_prompt"], ["system_prompt", "format_prompt"]])
@pytest.mark.sampled(every=2)
def test_a_reward_model_scores_from_its_export_as_from_its_run(template, settings, runs, command, write):
    known = {"system_prompt": "be fair", "format_prompt": str(write("q: {{ content | trim }}\na\n", "format.jinja"))}
    changes = {f"data.{key}": known[key] for key in settings} | {"data.chat_template": template}
    run = runs.train({"algorithm": "reward_model", "run.steps": 1} | runs.pairs() | changes)
    assert command("export", run.dir, "out")[0] == 0
    prompts, replies = ["1+1? ", "2+3?"], ["111", "abc"]
    wanted = TrainedReward(str(run.dir))(prompts, replies)
    assert Classifier("out")(prompts, replies) == pytest.approx(wanted, abs=1e-5)
