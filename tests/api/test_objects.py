"""Data sets, models and `LoraConfig`s that are given to `etude.train` as objects."""

import re
import shutil
from pathlib import Path

import datasets
import pandas
import peft
import pytest
import tiny
import torch
import transformers
from tiny_runs import ROWS, record
from tiny_vision import noise

import etude
from etude.api.objects import config_from
from etude.config.loading import load_config
from etude.loading.policies import attach_tuner
from etude.runs.folder import RunFolder

DOCS = Path(__file__).parents[2] / "docs"
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)


def with_changes(runs, name="run", **sections):
    merged = {
        key: runs.base[key] | own if isinstance(own, dict) and key in runs.base else own
        for key, own in sections.items()
    }
    return runs.base | merged | {"run": {"steps": 2, "dir": name} | sections.get("run", {})}


def learned(run):
    found = record(run.dir)
    return found["state"]["weights.safetensors"], [line.get("val/reward") for line in found["metrics"]]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def shown(run):
    return [one["prompt"] for one in RunFolder(run.dir).episodes("validation", 0)]


def test_objects_train_as_their_files_do_and_the_folder_alone_resumes(runs, tiny_model, command):
    model, tokenizer = loaded(tiny_model)
    tokenizer.pad_token, tokenizer.padding_side, model.config.use_cache = "<unknown>", "left", False
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    objects = {
        "model": {"path": model, "tokenizer": tokenizer},
        "data": {"train_files": datasets.Dataset.from_list(ROWS).select(range(8)), "val_files": ROWS[8:13]},
        "tuner": peft.LoraConfig(r=2, lora_alpha=6, lora_dropout=0.1, task_type="CAUSAL_LM"),
    }
    files = {"tuner": {"rank": 2, "alpha": 6, "target_modules": ["q_proj", "v_proj"]}, "run": {"steps": 4}}
    wanted = learned(etude.train(with_changes(runs, "files", **files)))
    first = etude.train(with_changes(runs, **objects))
    assert load_config(first.dir).model.path == tiny_model
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    shutil.copytree("run", "copy")
    assert learned(etude.train(with_changes(runs, **objects, run={"steps": 4})))[0] == wanted[0]
    kept = sorted(Path("run/inputs").iterdir())
    objects["data"]["train_files"] = ROWS[1:9]
    with pytest.raises(etude.UserError, match="The content of the tasks"):
        etude.train(with_changes(runs, **objects, run={"steps": 5}))
    assert sorted(Path("run/inputs").iterdir()) == kept and len(kept) == 2
    shutil.rmtree("run")
    assert learned(etude.train(load_config("copy", ["run.steps=4"])))[0] == wanted[0]


def test_a_model_or_a_tokenizer_that_was_changed_is_the_one_that_trains(runs, tiny_model):
    model, tokenizer = loaded(tiny_model)
    tiny.disturb(model.parameters())
    run = etude.train(with_changes(runs, model={"path": model}, optim={"lr": 1e-12}))
    torch.testing.assert_close(etude.load(run.dir)[0].state_dict(), model.state_dict())
    tokenizer.chat_template = "say " + tiny.TEMPLATE
    run = etude.train(with_changes(runs, "other", model={"tokenizer": tokenizer}))
    assert etude.load(run.dir)[1].chat_template == tokenizer.chat_template


def test_a_tokenizer_may_stand_beside_a_run_or_an_adapter_and_is_never_ignored(runs, tiny_model, command):
    first, tokenizer = runs.train({"run.steps": 1}, "first"), loaded(tiny_model)[1]
    assert command("export", first.dir, "adapter", "--adapter")[0] == 0
    adapter = str(runs.folder / "adapter")

    def model_section(**given):
        source = with_changes(runs, model=given | {"tokenizer": tokenizer})
        with config_from(source, lambda config: runs.folder / "run") as config:
            return config.model.path, config.model.adapter, config.tuner.kind

    assert model_section(path="first") == (str(first.dir), None, "lora")
    assert model_section(path="adapter") == model_section(adapter=adapter) == (tiny_model, adapter, "peft")
    tokenizer.chat_template = "say " + tiny.TEMPLATE
    for given in ({"path": "first"}, {"path": "adapter"}, {"adapter": adapter}):
        with pytest.raises(etude.UserError, match=r"model\.tokenizer differs"):
            model_section(**given)


def test_a_peft_models_adapter_goes_on_training(runs, tiny_model):
    settings = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"], layers_to_transform=[1])
    model, tokens = peft.get_peft_model(loaded(tiny_model)[0], settings), torch.arange(4, 20)[None]
    tiny.disturb(weight for weight in model.parameters() if weight.requires_grad)
    wanted = model.eval()(input_ids=tokens).logits
    run = etude.train(with_changes(runs, model={"path": model}, optim={"lr": 1e-12}))
    config = load_config(run.dir)
    assert (config.model.path, config.tuner.kind) == (tiny_model, "peft")
    torch.testing.assert_close(etude.load(run.dir)[0](input_ids=tokens).logits, wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(input_ids=tokens).logits, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("init", ["pissa_niter_2", pytest.param("olora", marks=pytest.mark.thorough)])
def test_what_a_peft_model_has_done_to_its_base_is_not_done_again(init, runs, tiny_model):
    model = peft.get_peft_model(loaded(tiny_model)[0], peft.LoraConfig(r=2, init_lora_weights=init))
    tokens = torch.arange(4, 20)[None]
    run = etude.train(with_changes(runs, model={"path": model}, optim={"lr": 1e-12}, run={"steps": 1}))
    found, wanted = (one(input_ids=tokens).logits for one in (etude.load(run.dir)[0], model.eval()))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    model.merge_adapter()
    with pytest.raises(etude.UserError, match="would count twice"):
        etude.train(with_changes(runs, "merged", model={"path": model}))


def test_each_kind_of_table_gives_its_rows_as_the_script_sees_them(runs, tiny_model):
    shuffled = datasets.Dataset.from_list(ROWS[8:]).shuffle(seed=0).filter(lambda row: row["answer"] > 3)
    doubled = datasets.Dataset.from_list(ROWS[8:10]).with_transform(
        lambda rows: {"prompt": [2 * p for p in rows["prompt"]]}
    )
    mixed = [{"prompt": "a", "answer": torch.tensor(1)}, {"prompt": "b", "answer": "c"}]
    data = {"val_files": [shuffled, doubled, pandas.DataFrame(ROWS[14:]), mixed, "val.jsonl"]}
    data["train_files"] = [{"path": ROWS[:4], "weight": 3}, "train.jsonl"]
    run = etude.train(with_changes(runs, data=data, run={"steps": 1}))
    others = ["2+0?2+0?", "2+1?2+1?", "3+2?", "3+3?", "a", "b", *(row["prompt"] for row in ROWS[8:13])]
    assert shown(run) == [*shuffled["prompt"], *others] and load_config(run.dir).data.train_files[0].weight == 3
    made = etude.generate(run.dir, "out.jsonl", {"data": {"train_files": ROWS[:3]}}, samples=2)
    assert made.rows == 6


@pytest.mark.thorough
def test_rows_may_hold_images_and_a_processor_may_stand_for_the_tokenizer(vision_runs):
    base = vision_runs.base["model"]["path"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    tiny.disturb(model.parameters(), 0.01)
    rows = [{"prompt": "how many?", "answer": index, "image": noise(index, (24, 24))} for index in range(2)]
    for name, given in (("with", {"tokenizer": transformers.AutoProcessor.from_pretrained(base)}), ("without", {})):
        run = etude.train(with_changes(vision_runs, name, model={"path": model} | given, data={"train_files": rows}))
        assert all(one["images"] for one in RunFolder(run.dir).episodes("episodes", 1))


def test_a_lora_config_means_what_it_does_in_peft(runs, tiny_model):
    given = peft.LoraConfig(
        target_modules=r".*\.0\..*_proj", use_rslora=True, lora_dropout=0.1, init_lora_weights="gaussian"
    )
    with config_from(with_changes(runs, tuner=given, algorithm="sft"), lambda config: runs.folder / "run") as config:
        ours = attach_tuner(tiny.network(), config).layers
    theirs = peft.get_peft_model(tiny.network(), given).base_model.model.named_modules()
    scales = {name: layer.scaling["default"] for name, layer in theirs if hasattr(layer, "lora_A")}
    assert {name: layer.multiplier for name, layer in ours.items()} == pytest.approx(scales) and len(scales) == 7
    assert (config.tuner.dropout, config.tuner.init) == (0.1, "gaussian")


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        (lambda: {"data": {"train_files": datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS))}}, "one of: a"),
        (lambda: {"data": {"train_files": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}}, "a stream"),
        (lambda: {"data": {"train_files": [{"prompt": object()}]}}, "cannot be saved as a table"),
        (lambda: {"data": {"train_files": [{"promt": "a"}]}}, "no column that is known to hold prompts"),
        (lambda: {"data": {"train_files": ROWS}, "optim": {"rate": 1}}, "Unknown key optim.rate"),
        (lambda: {"model": {"path": tiny.network()}}, "Give its tokenizer"),
        (lambda: {"model": {"path": torch.nn.Linear(1, 1)}}, "and no Linear"),
        (lambda: {"model": {"path": peft.get_peft_model(tiny.network(), PROMPT_TUNING)}}, "adds tokens to the prompt"),
        (lambda: {"tuner": peft.LoraConfig(bias="all")}, "nothing like LoraConfig's bias='all'"),
        (lambda: {"tuner": peft.IA3Config()}, "and no IA3Config"),
    ],
)
def test_what_cannot_be_used_is_refused_and_leaves_no_file(sections, cause, runs):
    with pytest.raises(etude.UserError, match=cause):
        etude.train(with_changes(runs, "new/run", **sections()))
    assert not Path("new").exists()


def script(sign, tiny_model):
    """Returns the script of docs/switching.md, for TRL with `-` and for Etude with `+`."""
    lines = re.search(r"(?s)```diff\n(.*?)```", (DOCS / "switching.md").read_text())[1].splitlines()
    text = "\n".join(line[1:] for line in lines if line[:1] in (sign, " ", ""))
    return re.sub(r'(max_steps=|"steps": )20', r"\g<1>3", text).replace(PUBLISHED, tiny_model)


def test_the_ported_trl_script_runs(runs, tiny_model):
    exec(script("+", tiny_model), names := {"__name__": "__main__"})
    last = names["result"].metrics[-1]
    assert last["step"] == 3 and last["reward/errors"] == 0 and last["reward/brief"] < 0 <= last["reward/correct"]
    assert not torch.equal(*(one.model.layers[0].mlp.up_proj.weight for one in (names["model"], loaded(tiny_model)[0])))


@pytest.mark.thorough
def test_the_script_that_was_ported_runs_in_trl(runs, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    exec(script("-", tiny_model), names := {"__name__": "__main__"})
    assert names["trainer"].state.global_step == 3 and names["args"].generation_batch_size == 4 * 8


@pytest.mark.thorough
def test_the_manuals_python_runs(runs, tiny_model, capsys):
    text = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (DOCS / "python.md").read_text()))
    exec(text.replace(PUBLISHED, tiny_model).replace('"steps": 20', '"steps": 1'), names := {})
    assert f"1 {names['result'].metrics[1]['reward/mean']}\n" in capsys.readouterr().out
