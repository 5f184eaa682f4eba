"""Training that starts from a PEFT adapter, or from another run."""

import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import etude

PATHS = tiny.flat(tiny.random_groups(0))
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=4, lora_dropout=0.5, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"),
    "dora with saved modules": lambda: peft.LoraConfig(
        use_dora=True, target_modules="all-linear", rank_pattern={"v_proj": 2}, modules_to_save=["lm_head", "norm"]
    ),
    "pissa": lambda: peft.LoraConfig(r=4, init_lora_weights="pissa"),
    "on tied embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "v_proj"]),
    "ia3": lambda: peft.IA3Config(),
    "vera": lambda: peft.VeraConfig(r=16),
}


@torch.no_grad()
def logprobs(model):
    return tiny.one_at_a_time(model, PATHS)


def save_adapter(base, config, folder="sft"):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
        tiny.disturb(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.sampled(every=6)
def test_an_adapter_goes_on_training_and_is_the_reference(name, runs, tiny_model, command):
    start = logprobs(save_adapter(tiny_model, ADAPTERS[name]()))
    assert (start - logprobs(tiny.network())).abs().mean() > 0.01
    config = runs.base | {"model": {"path": "sft", "dtype": "float32"}, "algorithm": {"kl_coef": 0.1}}
    barely = etude.train(config | {"optim": {"lr": 1e-12}})
    assert_close(logprobs(etude.load(barely.dir)[0]), start, atol=1e-4, rtol=0)

    result = etude.train(config)
    assert result.metrics[1]["kl"] == 0 < result.metrics[3]["kl"]
    assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 2e-5
    trained = logprobs(etude.load(result.dir)[0])
    assert not torch.allclose(trained, start, atol=1e-3)
    assert command("export", result.dir, "merged")[0] == command("export", result.dir, "more", "--adapter")[0] == 0
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), "more")
    for model in (adapted, transformers.AutoModelForCausalLM.from_pretrained("merged")):
        assert_close(logprobs(model), trained, atol=2e-4, rtol=0)


@pytest.mark.thorough
def test_a_continued_adapter_resumes_exactly_in_bfloat16(runs, tiny_model):
    save_adapter(tiny_model, ADAPTERS["dora with saved modules"]())
    runs.assert_resumes_exactly({"model.adapter": "sft", "tuner": "peft", "model.dtype": "bfloat16"})


def test_another_tuner_starts_from_the_merged_adapter(runs, tiny_model, command):
    start = logprobs(save_adapter(tiny_model, ADAPTERS["lora"]()))
    result = runs.train({"model.adapter": "sft", "tuner": "boft", "optim.lr": 1e-12})
    assert_close(logprobs(etude.load(result.dir)[0]), start, atol=1e-4, rtol=0)
    code, _, error = command("export", result.dir, "out", "--adapter")
    assert code == 2 and "one of them is tuner.kind boft" in error


@pytest.mark.parametrize("tuner", ["lora", "llama_pro"])
@pytest.mark.thorough
def test_a_run_folder_is_a_starting_model(tuner, runs):
    first = runs.train({"tuner": tuner}, "first")
    second = runs.train({"model.path": str(first.dir), "optim.lr": 1e-12}, "second")
    assert second.metrics[0]["val/reward"] == first.metrics[-1]["val/reward"]
    start = logprobs(etude.load(first.dir)[0])
    runs.train({"tuner": tuner, "run.steps": 4, "run.keep_last": 1, "run.best_metric": "step"}, "first")
    assert runs.train({"model.path": str(first.dir), "optim.lr": 1e-12, "run.steps": 4}, "second").step == 4
    third = runs.train({"model.path": str(second.dir), "optim.lr": 1e-12}, "third")
    with pytest.raises(etude.UserError, match=r"model\.path was"):
        runs.train({"model.path": str(first.dir)}, "third")
    shutil.rmtree(first.dir)
    shutil.rmtree(second.dir)
    assert_close(logprobs(etude.load(shutil.move(third.dir, "moved"))[0]), start, atol=1e-4, rtol=0)


def test_a_later_stage_keeps_the_template_that_the_earlier_one_taught(runs, command):
    (runs.folder / "mine.jinja").write_text("say " + tiny.TEMPLATE)
    first = runs.train({"data.chat_template": "mine.jinja"}, "first")
    changes = {"model.path": str(first.dir), "optim.lr": 1e-12}
    assert "\nsay <user>" in command("check", runs.yaml(changes, "second"))[1]
    assert "say <user>" not in command("check", runs.yaml(changes, "second"), "data.chat_template=on")[1]
    second = runs.train(changes, "second")
    assert second.metrics[0]["val/reward"] == first.metrics[-1]["val/reward"]
    assert runs.train(changes | {"run.steps": 4}, "second").step == 4
    assert etude.load(second.dir)[1].chat_template.startswith("say ")


@pytest.mark.thorough
def test_a_later_stage_outlives_the_earlier_one_and_follows_a_moved_model(runs, command):
    runs.train({"model.path": tiny.save_model(runs.folder / "base")}, "first")
    second = runs.train({"model.path": "first"}, "second")
    shutil.rmtree("first")
    assert runs.train({"model.path": "first", "run.steps": 4}, "second").step == 4
    shutil.copytree("base", "moved")
    with pytest.raises(etude.UserError, match=r"model\.path was"):
        runs.train({"model.path": "moved"}, "second")
    shutil.rmtree("base")
    assert command("export", second.dir, "out", "model.path=moved")[0] == 0
    assert runs.train({"model.path": "moved", "run.steps": 5}, "second").step == 5
    tiny.save_model(runs.folder / "other", seed=1)
    assert "not those that this run started from" in command("eval", second.dir, "model.path=other")[2]


@pytest.mark.thorough
def test_an_adapter_brings_its_own_template_end_token_and_rate(runs, tiny_model, command):
    save_adapter(tiny_model, ADAPTERS["vera"]())
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "say " + tiny.TEMPLATE, "<user>"
    tokenizer.save_pretrained("sft")
    settings = ["model.path=sft", "data.train_files=train.jsonl", "rollout.max_new_tokens=2", "run.steps=1"]
    shown = command("check", *settings)[1]
    assert "\nsay <user>" in shown and "at a rate of 0.03" in shown
    assert command("train", *settings, "run.dir=run")[0] == command("export", "run", "out")[0] == 0
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [0, 1]
    assert etude.load("run")[0].generation_config.eos_token_id == [0, 1]
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template.startswith("say ")
    save_adapter(tiny_model, peft.VeraConfig(r=16, d_initial=0.5))
    assert "not those that this run started from" in command("export", "run", "other")[2]


def test_what_cannot_be_started_from_says_why(runs, tiny_model, tmp_path):
    with pytest.raises(etude.UserError, match=r"cannot start from .*ReFT"):
        runs.train({"model.path": str(runs.train({"tuner": "reft"}, "first").dir)})
    assert not (tmp_path / "run").exists()
    save_adapter(tiny_model, ADAPTERS["lora"]())
    for sizes, cause in (({"hidden_size": 16}, "size mismatch"), ({"num_hidden_layers": 3}, "missing adapter keys")):
        with pytest.raises(etude.UserError, match=rf"model\.adapter.*{cause}"):
            runs.train({"model.path": tiny.save_model(tmp_path / cause, **sizes), "model.adapter": "sft"})
    save_adapter(tiny_model, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "prompt")
    with pytest.raises(etude.UserError, match="adds tokens to the prompt"):
        runs.train({"model.adapter": "prompt", "tuner": "peft"})
    Path("sft/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(etude.UserError, match="names no base model"):
        etude.train(runs.base | {"model": {"path": "sft"}})
