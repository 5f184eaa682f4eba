"""What sets each tuner apart, and that each of its settings does something."""

import copy
import warnings

import peft
import pytest
import tiny
import torch
from torch.testing import assert_close

from etude import RunError, UserError
from etude.config.loading import load_config
from etude.config.optim import OptimConfig
from etude.model.adapted import plain_weights
from etude.optim.learner import Learner

LAYER = "model.layers.0.mlp.up_proj"
DEEP = {"num_hidden_layers": 6}


class Trainer:
    """Updates on random replies with random advantages."""

    def __init__(self, tuner, steps=10, lr=1e-3, family="llama", weight_decay=0.0, **sizes):
        self.network = tiny.network(family, **sizes)
        self.start = copy.deepcopy(self.network)
        self.tuner = tiny.attach(self.network, tuner, steps=steps)
        optim = OptimConfig(lr=lr, micro_batch_tokens=40, weight_decay=weight_decay)
        self.learner = Learner(tiny.policy(self.network), self.tuner, optim, temperature=1.0)
        self.step = 0

    def train(self, steps=1, size=1.0):
        for _ in range(steps):
            self.step += 1
            groups = tiny.random_groups(self.step)
            count = sum(len(path.actions) for path in tiny.flat(groups))
            weights = size * torch.randn(count, generator=torch.Generator().manual_seed(self.step)) / count
            self.tuner.begin_step(self.step)
            self.learner.backward(groups, lambda logprobs, part, weights=weights: logprobs @ weights[part])
            self.learner.step()
        return self

    def change(self, name=LAYER):
        return plain_weights(self.network.get_submodule(name))[0].detach() - self.start.get_submodule(name).weight

    @torch.no_grad()
    def logprobs(self, network=None):
        return tiny.one_at_a_time(network or self.network, tiny.flat(tiny.random_groups(0)))


def with_peft(config):
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(tiny.network(), config).eval()


@pytest.mark.parametrize(
    ("shared", "variants"),
    [
        ({}, [{"rank": 2}, {"alpha": 8}, {"use_rslora": True}, {"use_dora": True}, {"modules_to_save": "norm"}]),
        ({}, [{"target_modules": "q_proj"}, {"target_regex": r".*\.0\..*"}]),
        ({}, [{"init": name} for name in ("gaussian", "pissa", "olora")]),
        ({"kind": "lora_ga"}, [{"iters": 1}, {"iters": 1, "batch_size": 1}, {"max_length": 9}, {"stable_gamma": 4}]),
        ({"kind": "lora_ga"}, [{"direction": name} for name in ("A2rBr", "ArBr", "random")]),
        ({"kind": "lora_ga"}, [{"scale": name} for name in ("gd", "unit", "weights")]),
        ({"kind": "adalora"}, [{"target_r": 2}, {"init_r": 10}, {"alpha": 8}, {"tinit": 3}, {"tfinal": 3}]),
        ({"kind": "adalora"}, [{"delta_t": 3}, {"beta1": 0.2}, {"beta2": 0.2}, {"orth_reg_weight": 0}]),
        ({"kind": "vera"}, [{"rank": 8}, {"projection_prng_key": 1}, {"d_initial": 1}]),
        ({"kind": "boft"}, [{"block_size": 8}, {"block_num": 2}]),
        ({"kind": "fourierft", "n_frequency": 99}, [{"n_frequency": 9}, {"scaling": 30}]),
        ({"kind": "reft"}, [{"layers": 0}, {"rank": 2}]),
        ({"kind": "reft"}, [{"intervention": n} for n in ("noreft", "consreft", "lobireft", "direft", "nodireft")]),
        ({"kind": "lisa", "activated_layers": 1}, [{"activated_layers": 2}, {"step_interval": 1}]),
        ({"kind": "llama_pro"}, [{"num_new_blocks": 1}, {"num_groups": 1}]),
    ],
)
@pytest.mark.sampled(every=11)
def test_every_setting_has_an_effect(shared, variants):
    outcomes = [Trainer(shared | variant, steps=5).train(5).logprobs() for variant in [{}, *variants]]
    assert torch.pdist(torch.stack(outcomes)).min() > 1e-5


@pytest.mark.parametrize(
    ("tuner", "message"),
    [
        ({"target_modules": ["q_proj", "qproj"]}, r"ends in qproj.*model\.layers\.N\.self_attn\.q_proj.*lm_head"),
        ({"target_modules": "embed_tokens"}, "no linear layer's name ends in embed_tokens"),
        ({"target_regex": "q_proj"}, r"matches no whole name.*mlp\.down_proj"),
        ({"target_regex": "("}, "not a regular expression"),
        ({"target_regex": ".*", "target_modules": "q_proj"}, "Keep one"),
        ({"modules_to_save": "head"}, r"modules_to_save.*model\.embed_tokens"),
        ({"modules_to_save": "mlp", "target_modules": "up_proj"}, "Choose one"),
        ({"rank": 0}, "tuner.rank"),
        ({"dropout": 0.1}, "not the one that sampled"),
        ({"kind": "vera", "dropout": 0.1}, "tuner.dropout must be 0"),
        ({"init": "pissa", "rank": 17}, "needs 17 directions.*k_proj has 16"),
        ({"kind": "lora_ga", "rank": 9}, "needs 18 directions"),
        ({"kind": "adalora", "target_r": 13}, "ranks only shrink"),
        ({"kind": "adalora", "tinit": 60, "tfinal": 40}, "none of run.steps"),
        ({"kind": "boft", "block_size": 32}, "48 inputs of .*down_proj"),
        ({"kind": "boft", "block_size": 4, "block_num": 4}, "Keep one"),
        ({"kind": "fourierft"}, "has 1024 weights"),
        ({"kind": "reft", "layers": [0, 2]}, "blocks are 0 to 1"),
        ({"kind": "reft", "rank": 33}, "width of 32"),
        ({"kind": "lisa", "activated_layers": 3}, "has 2 blocks"),
        ({"kind": "llama_pro", "num_groups": 3}, "has 2 blocks"),
        ({"kind": "llama_pro", "num_groups": 5}, "no block"),
        ({"kind": "peft"}, "model.adapter"),
    ],
)
def test_a_mistake_is_found_without_weights(tuner, message, tiny_model):
    from etude.loading.policies import sketch_tuner

    with pytest.raises(UserError, match=message):
        sketch_tuner(load_config({"model": {"path": tiny_model}, "tuner": tuner}, needs_tasks=False), torch.float32)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_starting_factors_learn_as_pefts_do(init):
    ours = Trainer({"init": init, "rank": 4, "alpha": 8}).train(3)
    theirs = Trainer("full")
    theirs.network = with_peft(peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=init, target_modules="all-linear"))
    optim = OptimConfig(lr=1e-3, micro_batch_tokens=40)
    theirs.learner = Learner(tiny.policy(theirs.network.base_model.model, fast=False), theirs.tuner, optim, 1.0)
    assert (ours.logprobs() - ours.logprobs(ours.start)).abs().mean() > 0.02
    assert_close(ours.logprobs(), theirs.train(3).logprobs(), atol=2e-3, rtol=0)


def test_lora_gas_first_update_is_nearer_to_full_tunings_than_loras_is():
    layers = [name for name, _ in tiny.network().named_modules() if name.endswith("_proj")]
    tuners = ("full", {"kind": "lora_ga", "rank": 2}, {"rank": 2})
    full, ga, lora = (Trainer(tuner, lr=1e-4).train() for tuner in tuners)
    for name in layers:
        wanted = full.change(name).flatten()
        near_ga, near_lora = (torch.cosine_similarity(one.change(name).flatten(), wanted, dim=0) for one in (ga, lora))
        assert near_ga > near_lora + 0.1


@pytest.mark.parametrize(("direction", "of_a", "of_b"), [("ArB2r", [0, 1], [2, 3]), ("A2rBr", [2, 3], [0, 1])])
def test_lora_ga_waits_for_a_gradient_and_then_starts_along_it_once(direction, of_a, of_b):
    trainer = Trainer({"kind": "lora_ga", "rank": 2, "direction": direction, "stable_gamma": 4}).train(2, size=0)
    assert not trainer.tuner.started and not trainer.change().any()
    layer, full, gradients = trainer.train().tuner.layers[LAYER], Trainer("full").train(2, size=0), []
    weight = full.network.get_submodule(LAYER).weight
    full.learner.optimizer.register_step_pre_hook(lambda *_: gradients.append(weight.grad.clone()))
    full.train()
    left, _, right = torch.linalg.svd(gradients[0])
    size = 48**0.25 / 2
    assert_close((layer.start_A @ right[of_a].T).abs(), size * torch.eye(2), atol=1e-3, rtol=0)
    assert_close((layer.start_B.T @ left[:, of_b]).abs(), size * torch.eye(2), atol=1e-3, rtol=0)
    first = layer.start_A.clone()
    assert torch.equal(trainer.train().tuner.layers[LAYER].start_A, first)


@pytest.mark.parametrize("tuner", [{"kind": "lora_ga", "rank": 2}, {"init": "pissa"}], ids=str)
def test_starting_factors_do_not_hang_on_the_signs_that_an_svd_happens_to_give(tuner, monkeypatch):
    svd, wanted = torch.linalg.svd, Trainer(tuner).train().tuner.layers[LAYER]

    def with_other_signs(matrix, **options):
        left, values, right = svd(matrix, **options)
        signs = (-1) ** torch.arange(len(values))
        return left * signs, values, right * signs[:, None]

    monkeypatch.setattr(torch.linalg, "svd", with_other_signs)
    layer = Trainer(tuner).train().tuner.layers[LAYER]
    assert torch.equal(layer.start_A, wanted.start_A) and torch.equal(layer.start_B, wanted.start_B)


def test_lora_ga_says_when_its_length_leaves_nothing_to_estimate_from():
    trainer = Trainer({"kind": "lora_ga", "max_length": 2})
    with pytest.raises(RunError, match=r"tuner\.max_length"):
        trainer.learner.backward([[tiny.trajectory([5, 6, 7], [8])]], lambda logprobs, part: logprobs.sum())


def ranks(trainer):
    return [layer.lora_E.count_nonzero().item() for layer in trainer.tuner.layers.values()]


def test_adalora_follows_pefts_budget_and_then_keeps_the_same_ranks():
    settings = {"target_r": 3, "init_r": 8, "tinit": 2, "tfinal": 3}
    trainer = Trainer({"kind": "adalora"} | settings, steps=12)
    oracle = with_peft(peft.AdaLoraConfig(total_step=12, target_modules="all-linear", **settings))
    for step in range(1, 10):
        assert sum(ranks(trainer.train())) == oracle.base_model.rankallocator.budget_schedule(step)[0]
    settled = ranks(trainer)
    assert sum(settled) == 3 * 14 and len(set(settled)) > 2
    assert ranks(trainer.train(6)) == settled
    assert trainer.tuner.metrics()["tuner/rank"] == 3


def test_adalora_keeps_the_ranks_that_matter():
    trainer = Trainer({"kind": "adalora", "target_r": 6, "target_regex": r".*\.(0\.mlp\.up|1\.mlp\.up)_proj"}, steps=3)
    trainer.network.model.layers[0].mlp.down_proj.weight.zero_()  # nothing that feeds it has any effect
    assert ranks(trainer.train(3)) == [0, 12]


def test_adaloras_penalty_changes_the_gradient_and_needs_no_reward():
    with_penalty, without = (Trainer({"kind": "adalora", "orth_reg_weight": weight}, lr=0.01) for weight in (0.5, 0))
    start = without.tuner.metrics()["tuner/orthogonality"]
    assert with_penalty.tuner.extra_loss().item() == pytest.approx(0.5 * start)
    assert without.train(10, size=0).tuner.metrics() == {"tuner/rank": 12, "tuner/orthogonality": start}
    after = with_penalty.train(10, size=0).tuner.metrics()
    assert after["tuner/rank"] == 12 and after["tuner/orthogonality"] < 0.8 * start


def test_adalora_with_nothing_to_prune():
    assert set(ranks(Trainer({"kind": "adalora", "target_r": 12}, steps=2).train(3))) == {12}


def test_lisas_later_draws_move_and_idle_blocks_hold_no_optimiser_state():
    trainer, draws, sizes = Trainer({"kind": "lisa", "step_interval": 2}, **DEEP), [], set()
    for _ in range(12):
        before = copy.deepcopy(trainer.network.state_dict())
        trainer.train()
        moved = {name for name, tensor in trainer.network.state_dict().items() if not torch.equal(tensor, before[name])}
        assert {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"} <= moved
        draws.append({name.split(".")[2] for name in moved if ".layers." in name})
        sizes.add(sum(tensor.numel() for own in trainer.learner.optimizer.state.values() for tensor in own.values()))
    assert draws[::2] == draws[1::2] and {len(draw) for draw in draws} == {2}
    assert len(set().union(*draws)) >= 5
    assert len(sizes) == 1


@pytest.mark.parametrize("blocks", [{"block_size": 4}, {"block_num": 2}])
def test_boft_equals_pefts_output_and_gradient(blocks):
    trainer = Trainer({"kind": "boft"} | blocks, lr=0.02).train(2)
    sizes = {"boft_block_size": blocks.get("block_size", 0), "boft_block_num": blocks.get("block_num", 0)}
    oracle = with_peft(peft.BOFTConfig(target_modules="all-linear", **sizes))
    peft.set_peft_model_state_dict(oracle, trainer.tuner.as_peft().tensors)
    ours, theirs = (tiny.one_at_a_time(model, tiny.flat(tiny.random_groups(0))) for model in (trainer.network, oracle))
    assert (ours - trainer.logprobs(trainer.start)).abs().mean() > 0.05
    assert_close(ours, theirs, atol=1e-4, rtol=0)
    (ours.sum() + theirs.sum()).backward()
    wanted = oracle.base_model.model.get_submodule(LAYER).boft_R["default"].grad[0]
    assert_close(trainer.tuner.layers[LAYER].boft_R.grad, wanted, atol=1e-3, rtol=1e-3)


def test_vera_trains_two_vectors_a_layer_and_restores_its_projections():
    trainer, other = Trainer({"kind": "vera", "rank": 4}).train(2), Trainer({"kind": "vera", "rank": 4})
    assert sorted(p.numel() for name, p in trainer.learner.policy.trainable().items() if LAYER in name) == [4, 48]
    assert torch.linalg.matrix_rank(trainer.change(), rtol=1e-2) == 4
    other.network.load_state_dict(trainer.network.state_dict())
    saved = copy.deepcopy(trainer.tuner.state_dict())
    other.tuner.random_tensors()["vera_A"].neg_()
    assert not torch.allclose(other.change(), trainer.change())
    other.tuner.load_state_dict(saved)
    assert torch.equal(other.change(), trainer.change())


def test_fourierfts_update_holds_only_the_stored_frequencies():
    trainer = Trainer({"kind": "fourierft", "n_frequency": 10}, lr=0.1).train()
    rows, columns = trainer.tuner.state_dict()[LAYER]
    wanted = torch.zeros(48, 32, dtype=torch.bool)
    wanted[rows, columns] = wanted[-rows, -columns] = True  # a real matrix's spectrum is symmetric
    assert torch.equal(torch.fft.fft2(trainer.change()).abs() > 0.1, wanted)


@pytest.mark.parametrize("name", ["loreft", "noreft", "consreft", "lobireft", "direft", "nodireft"])
def test_each_intervention_is_its_formula_also_under_weight_decay(name):
    trainer = Trainer({"kind": "reft", "intervention": name, "layers": [1]}, lr=0.05, weight_decay=0.1).train(3)
    assert not hasattr(trainer.network.model.layers[0], "output_edit")
    edit, h = trainer.network.model.layers[1].output_edit, torch.randn(32)
    r, b = edit.basis(), edit.shift
    assert torch.allclose(r @ r.T, torch.eye(4), atol=1e-5) == (name not in ("noreft", "nodireft"))
    inner = {
        "loreft": lambda: edit.source @ h + b - r @ h,
        "noreft": lambda: edit.source @ h + b - r @ h,
        "consreft": lambda: edit.gates * (b - r @ h),
        "lobireft": lambda: b,
        "direft": lambda: edit.source @ h + b,
        "nodireft": lambda: edit.source @ h + b,
    }[name]()
    assert inner.norm() > 0.01
    assert_close(edit.prepared()(h), h + r.T @ inner)


@pytest.mark.parametrize(("groups", "places"), [(None, [7, 16, 24, 33]), (2, [15, 16, 32, 33]), (3, [10, 11, 22, 33])])
def test_llama_pro_spreads_four_blocks_among_thirty(groups, places):
    kinds = ["sliding_attention" if index % 3 else "full_attention" for index in range(30)]
    sizes = {"num_hidden_layers": 30, "layer_types": list(kinds)}
    trainer = Trainer({"kind": "llama_pro", "num_groups": groups}, family="qwen2", **sizes)
    blocks, config = trainer.network.model.layers, trainer.network.config
    assert [index for index, block in enumerate(blocks) if block.mlp.up_proj.weight.requires_grad] == places
    assert [block.self_attn.layer_idx for block in blocks] == list(range(config.num_hidden_layers)) == list(range(34))
    assert [kind for index, kind in enumerate(config.layer_types) if index not in places] == kinds
    assert all(config.layer_types[place] == config.layer_types[place - 1] for place in places)
    assert torch.equal(trainer.logprobs(), trainer.logprobs(trainer.start))


def test_a_tuner_that_would_start_from_a_damaged_policy_is_refused(runs, monkeypatch):
    monkeypatch.setattr("etude.tuners.llama_pro._OUTPUT_PROJECTIONS", ("o_proj",))
    with pytest.raises(UserError, match="before any training"):
        runs.train({"tuner": "llama_pro"})
