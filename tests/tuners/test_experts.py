"""LoRA on a mixture's experts, against PEFT's own, and what the other tuners say."""

import json

import peft
import pytest
import tiny
import torch
from tiny_runs import record
from torch.testing import assert_close

from etude.config.tuner import LoraConfig
from etude.errors import UserError
from etude.loading.plan import make_plan
from etude.model.verify import why_model_is_not_fast
from etude.runs.checkpoints import _seal
from etude.tuners.lora import Lora
from etude.tuners.peft_layers import SavedAdapter, with_adapter, write_adapter

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
GROUPS = tiny.random_groups(0, [(7, (9, 1, 3)), (2, (6,))])


def trained_names(network):
    return {name for name, weight in network.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", [*tiny.MIXTURES, "other-mixture"])
def test_the_adapter_and_its_gradient_are_pefts_and_merge_to_the_same_model(family, tmp_path):
    network = tiny.network(family)
    tuner, policy = tiny.attach(network, {"rank": 3}), tiny.policy(network, fast=family in tiny.FAST)
    tiny.disturb(policy.trainable().values(), 0.02)
    write_adapter(tuner.as_peft(), tmp_path, "tiny", torch.float32)
    assert len(json.loads((tmp_path / "adapter_config.json").read_text())["target_parameters"]) == 4
    loaded = with_adapter(tiny.network(family), tmp_path)
    for name, weight in loaded.named_parameters():
        weight.requires_grad_("lora_" in name)
    ours, theirs = policy.logprobs(GROUPS, 1.0), tiny.one_at_a_time(loaded, tiny.flat(GROUPS))
    assert_close(ours, theirs, atol=5e-5, rtol=1e-5)

    (ours.sum() + theirs.sum()).backward()
    trained = {name.replace(".default", ""): one.grad for name, one in loaded.named_parameters() if one.requires_grad}
    for weight in policy.trainable().values():
        weight.data, weight.grad = weight.grad, weight.data
    gradients = tuner.as_peft().tensors
    assert gradients.keys() == trained.keys()
    assert all((gradients[name] - grad).norm() < 2e-4 * grad.norm() for name, grad in trained.items())

    for weight in policy.trainable().values():
        weight.data = weight.grad
    tuner.merge()
    assert network.state_dict().keys() == tiny.network(family).state_dict().keys()
    assert_close(tiny.one_at_a_time(network, tiny.flat(GROUPS)), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_an_adapter_that_peft_made_for_experts_and_router_goes_on_training_on_the_fast_path(family, tmp_path):
    targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight" if family == "mixtral" else "router.weight"]
    made = peft.get_peft_model(tiny.network(family), peft.LoraConfig(r=2, target_parameters=targets, target_modules=[]))
    tiny.disturb(weight for weight in made.parameters() if weight.requires_grad)
    made.save_pretrained(tmp_path)
    policy = tiny.policy(SavedAdapter(tiny.network(family), str(tmp_path)).network)
    assert why_model_is_not_fast(policy) is None and len(policy.trainable()) == 12
    found = []
    for policy.fast in (True, False):  # PEFT's pass writes to the weights, so each gradient is taken at once
        logprobs = policy.logprobs(GROUPS, 1.0)
        found.append((logprobs, tiny.gradient(policy, logprobs)))
    assert_close(*found, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "granite-moe"])
def test_the_usual_seven_targets_are_the_default_and_include_the_experts(family):
    default, named = (tiny.attach(tiny.network(family), one).network for one in ("lora", {"target_modules": SEVEN}))
    assert trained_names(named) == trained_names(default)
    assert sum(".experts." in name for name in trained_names(default)) == 8


def test_targets_choose_among_the_stacks():
    def stacks(**settings):
        names = trained_names(tiny.attach(tiny.network("mixtral"), settings).network)
        return sorted(name.split(".")[-2] for name in names if "experts" in name and name.endswith("_A"))

    assert stacks(target_modules=["w2"]) == ["down_proj"] * 2
    assert stacks(target_regex=r".*\.0\..*(gate|up)_proj") == ["gate_up_proj"]
    assert stacks(target_modules=["q_proj"]) == stacks(experts=False) == []
    with pytest.raises(UserError, match="name only up_proj"):
        stacks(target_modules=["up_proj"])


@pytest.mark.parametrize(
    "tuner",
    [
        *({"kind": kind} for kind in ("lora_ga", "adalora", "vera", "boft")),
        *({"kind": "fourierft", "n_frequency": 20}, {"use_dora": True}, {"init": "pissa"}),
    ],
    ids=str,
)
def test_a_tuner_that_cannot_reach_the_experts_says_so_and_runs_without_them_if_told_to(tuner):
    with pytest.raises(UserError, match=r"experts are stacked.*tuner\.experts=false"):
        tiny.attach(tiny.network("mixtral"), tuner)
    tiny.assert_equals_plain_pass(tiny.tuned("mixtral", tuner | {"experts": False}), GROUPS)


def test_dropout_reaches_the_experts_only_while_it_is_on():
    network = tiny.network("mixtral")
    settings = {"rank": 2, "dropout": 1e-9, "target_modules": ["gate_up_proj", "down_proj"]}
    tuner = Lora(network, LoraConfig(**settings), 0, 1)
    policy = tiny.policy(network)
    tiny.disturb(policy.trainable().values())
    still = policy.logprobs(GROUPS, 1.0)
    with tuner.dropping(1):
        keeping_all = policy.logprobs(GROUPS, 1.0)
        assert_close(tiny.gradient(policy, keeping_all), tiny.gradient(policy, still), atol=1e-3, rtol=1e-3)
        network.model.layers[0].mlp.experts.factors["down_proj"].dropout.p = 0.5
        assert (policy.logprobs(GROUPS, 1.0) - still).abs().max() > 0.01
    assert torch.equal(policy.logprobs(GROUPS, 1.0), still)


def test_the_default_rate_is_a_tenth_where_experts_are_adapted(runs):
    model = {"model.path": tiny.save_model(runs.folder / "model", "mixtral"), "optim.lr": None}
    cases = ({}, {"tuner.experts": False}, {"tuner.target_modules": ["q_proj"]})
    assert [make_plan(runs.config(model | changes)).starting_rate for changes in cases] == [3e-5, 3e-4, 3e-4]


def test_a_run_from_before_experts_were_adapted_opens_and_resumes_without_them(runs, command):
    model = {"model.path": tiny.save_model(runs.folder / "model", "granite-moe")}
    unbroken = runs.train(model | {"tuner.experts": False}, "unbroken")
    old = runs.train(model | {"tuner.experts": False, "run.steps": 1})
    manifest = json.loads((file := old.dir / "checkpoints/step-000001/manifest.json").read_text())
    del manifest["origin"]["config"]["tuner"]["experts"], manifest["sha256"]
    file.write_text(json.dumps(manifest | {"sha256": _seal(manifest)}))
    assert command("export", old.dir, "out", "--adapter")[0] == 0
    for steps in (2, 3):
        runs.train(model | {"run.steps": steps})
    assert record(old.dir)["state"]["weights.safetensors"] == record(unbroken.dir)["state"]["weights.safetensors"]
