"""What every tuner must do. A new one joins with a line in TUNERS."""

import copy
import shutil
import warnings

import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import etude
from etude.training.build import build_run

LORA = ("lora_A", "lora_B")
# By name: the settings, what the names of the tensors that train hold, and whether PEFT has a form for it.
TUNERS = {
    "full": ({"kind": "full"}, ("",), False),
    "lora": ({}, LORA, True),
    "gaussian rslora": ({"init": "gaussian", "use_rslora": True, "alpha": 4}, LORA, True),
    "dora": ({"use_dora": True}, (*LORA, "magnitude"), True),
    "pissa": ({"init": "pissa"}, LORA, True),
    "olora dora": ({"init": "olora", "use_dora": True, "alpha": 8}, (*LORA, "magnitude"), True),
    "lora on the head": ({"target_modules": "lm_head,v_proj"}, ("lm_head.lora", "v_proj.lora"), True),
    "saved modules": ({"modules_to_save": ["lm_head", "norm"]}, (*LORA, "embed_tokens", "model.norm"), True),
    "lora_ga": ({"kind": "lora_ga", "rank": 4, "alpha": 4}, LORA, True),
    "adalora": ({"kind": "adalora", "target_r": 9, "alpha": 256, "tinit": 1, "delta_t": 2}, (*LORA, "lora_E"), True),
    "vera": ({"kind": "vera", "rank": 64}, ("vera_lambda",), True),
    "vera, saved modules": ({"kind": "vera", "modules_to_save": "norm"}, ("vera_lambda", "model.norm"), True),
    "boft": ({"kind": "boft"}, ("boft_R", "boft_s"), True),
    "fourierft": ({"kind": "fourierft", "n_frequency": 50}, ("fourierft_spectrum",), True),
    **{
        name: ({"kind": "reft", "intervention": name}, ("output_edit",), False)
        for name in ("loreft", "noreft", "consreft", "lobireft", "direft", "nodireft")
    },
    "lisa": ({"kind": "lisa", "activated_layers": 1, "step_interval": 2}, ("",), False),
    "llama_pro": ({"kind": "llama_pro", "num_new_blocks": 2}, ("layers.1.", "layers.3."), False),
}
KINDS = ["lora", "dora", "lora_ga", "adalora", "vera", "boft", "fourierft", "loreft", "lisa", "llama_pro"]
PATHS = tiny.flat(tiny.random_groups(0))


@torch.no_grad()
def logprobs(model):
    return tiny.one_at_a_time(model, PATHS)


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def trained(runs, monkeypatch):
    """Trains, and gives the run's objects too, with a copy of each tensor as it started."""

    def train(changes):
        kept = []

        def build_and_keep(*arguments):
            run = build_run(*arguments)
            kept.extend([run, copy.deepcopy(dict(run.learner.policy.network.named_parameters()))])
            kept.append(logprobs(run.learner.policy.network) if run.config.model.dtype == "float32" else None)
            return run

        monkeypatch.setattr("etude.training.build.build_run", build_and_keep)
        return runs.train({"run.steps": 6, "algorithm.kl_coef": 0.01} | changes), *kept

    return train


def assert_exports_round_trip(folder, base, wanted, has_adapter, command):
    code, _, error = command("export", folder, "merged")
    if code == 2:
        assert "ReFT" in error and "etude.load(" in error
    else:
        assert code == 0, error
        assert_close(logprobs(plain_model("merged")), wanted, atol=2e-4, rtol=0)
    assert_close(logprobs(etude.load(folder)[0]), wanted, atol=2e-4, rtol=0)
    code, _, error = command("export", folder, "adapter", "--adapter")
    assert code == (0 if has_adapter else 2), error
    if has_adapter:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel.from_pretrained(plain_model(base), "adapter").eval()
        assert_close(logprobs(adapted), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", TUNERS)
@pytest.mark.sampled(every=22)
def test_the_contract(name, trained, tiny_model, command):
    settings, intended, has_adapter = TUNERS[name]
    result, run, before, at_start = trained({"tuner": settings})
    network, base = run.learner.policy.network, plain_model(tiny_model)
    assert base.lm_head.weight is base.model.embed_tokens.weight
    assert run.learner.policy.fast

    assert_close(at_start, logprobs(base), atol=1e-5, rtol=0)
    moved = {key for key, tensor in network.named_parameters() if not torch.equal(tensor, before[key])}
    assert moved == {key for key in before if any(part in key for part in intended)}
    assert (logprobs(network) - at_start).abs().mean() > 3e-3

    assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 2e-5
    assert result.metrics[1]["kl"] == 0 < result.metrics[-1]["kl"]
    with run.algorithm._kl.in_place_of_policy():
        assert_close(logprobs(network), at_start, atol=1e-5, rtol=0)
    assert_exports_round_trip(result.dir, tiny_model, logprobs(network), has_adapter, command)


@pytest.mark.parametrize("name", [*KINDS[1:], "pissa", "consreft", "saved modules"])
@pytest.mark.thorough
def test_resume_is_exact(name, runs):
    runs.assert_resumes_exactly({"tuner": TUNERS[name][0]})


@pytest.mark.parametrize("family", ["gemma3", "llama-biased-scaled", "gpt2"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sampled(every=32)
def test_the_contract_on_other_architectures(name, family, trained, tmp_path, command):
    settings, _, has_adapter = TUNERS[name]
    model = tiny.save_model(tmp_path / "model", family)
    result, run, _, at_start = trained({"tuner": settings, "model.path": model, "run.steps": 3})
    assert run.learner.policy.fast == (family in tiny.FAST)
    assert_close(at_start, logprobs(plain_model(model)), atol=1e-5, rtol=0)
    assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 2e-5
    assert 0 < result.metrics[2]["kl"] < 1
    # PEFT's own BOFT has no layer for GPT-2's transposed weights.
    has_adapter = has_adapter and (name, family) != ("boft", "gpt2")
    assert_exports_round_trip(result.dir, model, logprobs(run.learner.policy.network), has_adapter, command)


@pytest.mark.parametrize("path", ["fast", "plain", "recomputed"])
@pytest.mark.parametrize("name", [*KINDS, "saved modules"])
@pytest.mark.sampled(every=13)
def test_in_bfloat16(name, path, trained, command):
    changes = {"model.dtype": "bfloat16", "model.fast_path": path != "plain", "tuner": TUNERS[name][0], "run.steps": 2}
    result, run, _, _ = trained(changes | {"optim.activation_checkpointing": path == "recomputed"})
    assert {tensor.dtype for tensor in run.learner.policy.trainable().values()} == {torch.float32}
    assert result.metrics[1]["kl"] == 0 < result.metrics[2]["kl"]
    assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 0.06
    if path == "fast" and name != "loreft":
        assert command("export", result.dir, "out", "--dtype", "bfloat16")[0] == 0
        assert plain_model("out").dtype == torch.bfloat16
        shutil.rmtree("out")
        assert command("export", result.dir, "out", "--adapter")[0] == (0 if TUNERS[name][2] else 2)


@pytest.mark.parametrize("name", TUNERS)
def test_the_fast_paths_gradient_equals_a_plain_pass(name):
    policy = tiny.tuned("llama", TUNERS[name][0])
    for buffer in (tensor for key, tensor in policy.network.named_buffers() if "start_" in key):
        tiny.disturb([buffer])
    tiny.assert_equals_plain_pass(policy, tiny.random_groups(0))
