"""Whole runs on a GPU. On the emulated one, any meeting of two devices' tensors fails them."""

import pytest
import tiny
import torch
from tiny_runs import assert_same_within_rounding, cut_back, record
from worlds import __file__ as worlds_file

import etude
from etude.config.loading import load_config
from etude.kernels.checked import checked_ops
from etude.optim import learner

KL = {"kl_coef": 0.1, "reference": {"decay": 0.7, "every": 1}}
ONLINE = ("dr_grpo", "dapo", "cispo", "rloo", "reinforce_pp", "remax")
CASES = {
    "grpo": {"algorithm": {"kind": "grpo", "entropy_coef": 0.01} | KL},
    **{kind: {"algorithm": {"kind": kind} | KL} for kind in ONLINE},
    "gspo": {"algorithm": {"kind": "gspo", "minibatches": 2}},
    "ppo": {"algorithm": {"kind": "ppo", "critic": {"kind": "head"}} | KL},
    "ppo with an adapter": {"algorithm": {"kind": "ppo", "critic": {"kind": "adapter", "warmup_steps": 1}}},
    **{kind: {"algorithm": kind} for kind in ("sft", "dpo", "simpo", "orpo", "kto", "reward_model")},
    "dropout": {"algorithm": "sft", "tuner.dropout": 0.1},
    "full": {"tuner": "full", "algorithm": KL},
    "dora": {"tuner": {"rank": 2, "use_dora": True}},
    "pissa": {"tuner": {"rank": 2, "init": "pissa"}},
    "lora_ga": {"tuner": {"kind": "lora_ga", "rank": 2}},
    "adalora": {"tuner": {"kind": "adalora", "init_r": 3, "target_r": 2, "tinit": 0, "tfinal": 0, "delta_t": 1}},
    "vera": {"tuner": {"kind": "vera", "rank": 4}},
    "fourierft": {"tuner": {"kind": "fourierft", "n_frequency": 20}},
    "lisa": {"tuner": {"kind": "lisa", "activated_layers": 1, "step_interval": 1}},
    "llama_pro": {"tuner": {"kind": "llama_pro", "num_new_blocks": 1}},
    **{kind: {"tuner": kind} for kind in ("boft", "reft")},
    "recomputed": {"optim.activation_checkpointing": True},
    "bfloat16": {"model.dtype": "bfloat16"},
    "lag": {"rollout.max_lag": 2, "rollout.max_new_tokens": 20, "rollout.engine.max_batch": 10},
    "the plain path": {"model.fast_path": False},
    "8-bit moments": {"tuner": "full", "optim.optimizer": "adamw_8bit"},
    "nf4, merged": {"model.quantize": "nf4", "model.dtype": "bfloat16"},
    **{
        f"nf4 with one copy, {name}": {"model.quantize": "nf4", "rollout.engine.merge_weights": False, "tuner": tuner}
        for name, tuner in {"lora": "lora", "dora": {"rank": 2, "use_dora": True}, "boft": "boft"}.items()
    },
}
BRIEF = {"run.steps": 2, "run.save_every": 1, "data.val_files": None, "optim.micro_batch_tokens": 30}


@pytest.fixture
def waits_in_passes(card, monkeypatch):
    """For each micro-batch, how often it waited for the emulated device."""
    waits, run_one = [], learner._run_one

    def counted(*given):
        if card is None:
            return run_one(*given)
        before, outputs = card["waits"], run_one(*given)
        waits.append(card["waits"] - before)
        return outputs

    monkeypatch.setattr(learner, "_run_one", counted)
    return waits


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(every=40)
def test_it_trains_and_resumes_exactly_with_no_wait_in_a_pass(case, gpu_runs, plain_kernels, card, waits_in_passes):
    changes = BRIEF | CASES[case]
    if gpu_runs.config(changes).algorithm.row_format:
        changes |= gpu_runs.pairs()
    unbroken = gpu_runs.train(changes)
    assert unbroken.metrics[-1]["grad_norm"] > 0 and unbroken.metrics[-1]["memory/peak_gb"] > 0
    assert record(etude.train(cut_back(unbroken.dir, 1)).dir) == record(unbroken.dir)
    if card is not None:
        assert not card["sums by atomics"] and len(waits_in_passes) > 3
        assert not any(waits_in_passes) or case == "the plain path"
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.thorough
def test_a_whole_run_through_the_kernels_learns_what_the_plain_path_does(gpu_runs, card, monkeypatch):
    """The episodes are the same, and so are the weights and Adam's moments, which hold the gradients."""
    monkeypatch.setattr("etude.model.fused.stack.checked_ops", checked_ops)
    changes = {"run.steps": 2, "rollout.max_new_tokens": 4, "rollout.group_size": 3, "data.val_files": None}
    fused = gpu_runs.train(changes, "fused")
    plain = gpu_runs.train(changes | {"model.fast_path": False, "model.device": "cpu"}, "plain")
    assert_same_within_rounding(fused.dir, plain.dir)
    assert all(line["sampler/logprob_gap"] < 1e-5 < line["grad_norm"] for line in fused.metrics)
    assert all(line["time/tokens_per_second"] * line["time/step"] > 5 for line in fused.metrics)
    if card is not None:
        assert card["graphs recorded"] == 1 and card["replays"] > 8


@pytest.mark.thorough
def test_episodes_of_several_turns_are_those_of_the_cpu(gpu_runs, plain_kernels):
    changes = {"run.steps": 2, "rollout.env": f"{worlds_file}:Echo", "rollout.max_turns": 3}
    on_gpu = gpu_runs.train(changes, "gpu")
    assert on_gpu.metrics[-1]["turns"] > 2
    assert_same_within_rounding(on_gpu.dir, gpu_runs.train(changes | {"model.device": "cpu"}, "cpu").dir)


@pytest.mark.thorough
def test_eval_and_export_open_a_run_on_the_gpu(gpu_runs, plain_kernels, command):
    folder = gpu_runs.train({"run.steps": 1}).dir
    assert command("eval", folder)[0] == 0 and command("export", folder, folder.parent / "out")[0] == 0


@pytest.mark.emulated
def test_an_operation_with_no_deterministic_form_costs_exactness_and_not_the_run(gpu_runs, plain_kernels, notes):
    def loss(logprobs, old_logprobs, advantages):
        logprobs.new_zeros(2).put_(logprobs.new_zeros(1).long(), logprobs.detach()[:1])
        return -advantages * logprobs

    assert gpu_runs.train({"algorithm.loss": loss}).step == 3
    assert notes.text.count("will not repeat or resume bit for bit") == 1


@pytest.mark.emulated
def test_a_card_without_bfloat16_trains_in_float32(gpu_runs, plain_kernels, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
        result = gpu_runs.train({"model.dtype": "auto", "run.steps": 1})
    assert load_config(result.dir).model.dtype == "float32" and result.metrics[-1]["sampler/logprob_gap"] < 1e-5


@pytest.mark.thorough
def test_a_hybrid_mixture_replays_and_balances_with_no_wait_in_a_pass(gpu_runs, plain_kernels, waits_in_passes, card):
    model = tiny.save_model(gpu_runs.folder / "model", "qwen3.5-moe")
    run = gpu_runs.train(BRIEF | {"model.path": model, "tuner": "full"})
    assert all(line["experts/rerouted"] == 0 and line["experts/balance_loss"] > 0 for line in run.metrics)
    assert not any(waits_in_passes) and not (card and card["sums by atomics"])


@pytest.mark.thorough
def test_a_distillation_is_that_of_the_cpu(gpu_runs, plain_kernels):
    teacher = gpu_runs.train(BRIEF | {"optim.lr": 0.03, "model.device": "cpu"}, "teacher").dir
    changes = BRIEF | {"algorithm": {"kind": "distill", "teacher": str(teacher), "reward_coef": 0.5}}
    on_gpu = gpu_runs.train(changes, "gpu")
    assert on_gpu.metrics[-1]["teacher/kl"] > 0.01
    assert_same_within_rounding(on_gpu.dir, gpu_runs.train(changes | {"model.device": "cpu"}, "cpu").dir)
