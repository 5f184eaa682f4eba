"""One adapter on the original base, for a run that started from a run or an adapter."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

import etude

SOME = {"target_modules": ["q_proj", "down_proj"], "rank": 3, "use_rslora": True}
CHAINS = {
    "three stages": ("llama", [SOME, {"rank": 2, "init": "pissa"}, {"kind": "adalora", "init_r": 3, "target_r": 1}]),
    "experts": ("mixtral", [{"rank": 2}, SOME | {"target_modules": ["q_proj"]}, {"rank": 1}]),
    "modules trained in full": ("qwen3", [SOME | {"modules_to_save": "norm"}, {"modules_to_save": "down_proj"}]),
    "transposed layers": ("gpt2", [{"rank": 2}, {"rank": 1}]),
}


def logits(network):
    return network(input_ids=torch.arange(4, 24)[None]).logits.detach()


def adapted(base, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)


def chain(runs, start, tuners, **changes):
    for index, tuner in enumerate(tuners):
        stage = {"model.path": str(start), "tuner": tuner, "run.steps": 2, "data.val_files": None, "optim.lr": 0.01}
        start = runs.train(stage | changes, f"stage-{index}").dir
    return start


@pytest.mark.parametrize("case", CHAINS)
@pytest.mark.thorough
def test_plain_peft_on_the_original_base_gives_the_last_stages_model(case, runs, command):
    family, tuners = CHAINS[case]
    base = tiny.save_model(runs.folder / "base", family)
    last = chain(runs, base, tuners)
    assert command("export", last, "out", "--adapter")[0] == 0
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == base
    torch.testing.assert_close(logits(adapted(base, "out")), logits(etude.load(last)[0]), atol=1e-3, rtol=0)
    assert not torch.allclose(logits(etude.load("stage-0")[0]), logits(etude.load(last)[0]), atol=0.01)


def test_a_merged_adapter_is_a_stage_and_bfloat16_only_rounds(runs, tiny_model, command):
    assert command("export", runs.train({"optim.lr": 0.02}).dir, "first", "--adapter")[0] == 0
    last = chain(runs, tiny_model, [SOME], **{"model.adapter": str(runs.folder / "first"), "model.dtype": "bfloat16"})
    assert command("export", last, "out", "--adapter")[0] == 0
    ours, trained, first = logits(adapted(tiny_model, "out")), logits(etude.load(last)[0]), adapted(tiny_model, "first")
    assert (ours - trained).abs().mean() < 0.2 * (logits(first) - trained).abs().mean()


def test_a_chain_on_a_quantised_base_joins_unless_a_later_stage_quantised(runs, tiny_model, command):
    last = chain(runs, tiny_model, [SOME, SOME], **{"model.quantize": "int8"})
    code, _, said = command("export", last, "out", "--adapter")
    assert code == 0 and "Load the base in int8" in said
    start = runs.train({"run.steps": 1}, "plain").dir
    later = runs.train({"run.steps": 1, "model.path": str(start), "model.quantize": "int8"}, "later").dir
    assert "quantised the weights" in command("export", later, "other", "--adapter")[2]


def test_a_stage_that_is_no_lora_is_refused(runs, tiny_model, command):
    code, _, error = command("export", chain(runs, tiny_model, ["full", "lora"]), "out", "--adapter")
    assert code == 2 and "one of them is tuner.kind full" in error and not Path("out").exists()
