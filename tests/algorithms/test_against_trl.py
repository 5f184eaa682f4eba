"""The loss and the gradient of TRL's own trainers, on the same weights and the same batch."""

import copy
from dataclasses import replace

import datasets
import pytest
import tiny
import torch
import transformers
import trl
from tiny_updates import MAX_NEW_TOKENS, TEMPERATURE, Setup, assert_same_gradient
from torch.nn.utils.rnn import pad_sequence

from etude.model.heads import as_classifier
from etude.types import Episode, Group, Task

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILY = "qwen3"
REWARDS = ((1, 0, 0.3, 0), (0.2, 0.9, 0.4), (-1, 2))
PAD = 3  # no batch below holds it, since TRL's reward models tell padding by its id
PAIRS = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2)


def trainer(name, network, tmp_path, *given, rows=PAIRS, home=trl, also=None, **settings):
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    args = getattr(home, f"{name}Config")(str(tmp_path), **common, **settings)
    options = {"args": args, "train_dataset": rows, "processing_class": tiny.tokenizer()} | (also or {})
    return getattr(home, f"{name}Trainer")(network, *given, **options)


def padded(rows, side="right", value=0):
    return pad_sequence([torch.as_tensor(row) for row in rows], True, value, side)


def as_batch(paths, value=0):
    return {
        "input_ids": padded([path.tokens for path in paths], value=value),
        "attention_mask": padded([[1] * len(path.tokens) for path in paths]),
        "completion_mask": padded([[int(at in path.actions) for at in range(len(path.tokens))] for path in paths]),
    }


def last_update(setup, groups):
    """Its loss, and a copy of the weights that it started from."""
    seen, backward = [], setup.learner.backward

    def noting(batch, loss, read):
        network, outputs = copy.deepcopy(setup.policy.network), backward(batch, loss, read)
        seen.append((loss(outputs, slice(0, len(outputs))).item(), network))
        return outputs

    setup.learner.backward = noting
    result = setup.learn(groups, 1)
    return *seen[-1], result


def assert_same(setup, loss, their_loss, network):
    assert loss == pytest.approx(their_loss.item(), rel=1e-3, abs=1e-5)
    theirs = dict(network.named_parameters())
    their_loss.backward()
    parts = [getattr(theirs.get(name), "grad", None) for name in setup.policy.trainable()]
    parts = zip(parts, setup.policy.trainable().values(), strict=True)
    wanted = torch.cat([(torch.zeros_like(ours) if part is None else part).flatten() for part, ours in parts])
    assert_same_gradient(setup.gradients[-1], wanted)


ONLINE = {
    "grpo": ({"weighting": "reply"}, {"loss_type": "grpo"}),
    "grpo by token, with KL": ({"kl_coef": 0.2}, {"loss_type": "bnpo", "use_bias_correction_kl": False}),
    "dr_grpo": ({"kind": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "dapo": ({"kind": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        {"kind": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "gspo, unclipped": (
        {"kind": "gspo", "clip_low": 0.99, "clip_high": 99},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.99, "epsilon_high": 99},
    ),
    "cispo": ({"kind": "cispo", "cispo_cap": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "dual clip": ({"dual_clip": 1.25}, {"loss_type": "bnpo", "delta": 1.25}),
    "entropy": ({"entropy_coef": 0.3}, {"loss_type": "bnpo", "entropy_coef": 0.3}),
    "rloo": ({"kind": "rloo", "loss": "clip", "ratio": "product", "weighting": "reply"}, {}),
}


@pytest.mark.parametrize("case", ONLINE)
@pytest.mark.sampled(every=5)
def test_a_second_pass_over_a_batch(case, tmp_path):
    """The first moves the weights at random, so that ratios lie on both sides of their clips."""
    ours, theirs = ONLINE[case]
    setup = Setup(20, FAMILY, "full", epochs=2, **ours)
    groups, step = setup.groups(REWARDS), setup.learner.step
    paths = [episode.trajectories[0] for group in groups for episode in group.episodes]

    def step_at_random():
        tiny.disturb(setup.policy.trainable().values(), 0.01)
        return step()

    setup.learner.optimizer.param_groups[0]["lr"], setup.learner.step = 0.0, step_at_random
    loss, network, result = last_update(setup, groups)
    prompts, replies = ([p.tokens[: p.actions[0]] for p in paths], [p.tokens[p.actions[0] :] for p in paths])
    old = padded([path.sampler_logprobs for path in paths])
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], "left"),
        "completion_ids": padded(replies),
        "completion_mask": padded([[1] * len(reply) for reply in replies]),
        "advantages": torch.tensor([advantage for own in result.advantages for advantage in own]),
        "num_items_in_batch": torch.tensor(sum(map(len, replies))),
        **{"old_per_token_logps": old, "ref_per_token_logps": old, "old_logps": old.sum(1)},
    }
    settings = {"temperature": TEMPERATURE, "max_completion_length": MAX_NEW_TOKENS, "beta": 0.0} | theirs
    oracle = trainer("RLOO" if case == "rloo" else "GRPO", network, tmp_path, lambda completions, **_: [], **settings)
    oracle.beta, oracle.current_gradient_accumulation_steps = ours.get("kl_coef", 0.0), 1
    assert_same(setup, loss, oracle._compute_loss(oracle.model, inputs), network)


def test_rloos_own_loss_has_the_gradient_of_trls_form():
    as_preset, as_trl = Setup(kind="rloo"), Setup(**ONLINE["rloo"][0])
    for setup in (as_preset, as_trl):
        setup.learn(setup.groups(REWARDS), 1)
    assert_same_gradient(*as_preset.gradients, *as_trl.gradients)


def judged(shapes, rewards):
    """Groups without the padding token, and their trajectories in TRL's order: the first of each, then the second."""
    groups = tiny.random_groups(1, shapes)
    groups = [[replace(p, tokens=tuple(t + (t == PAD) for t in p.tokens)) for p in group] for group in groups]
    episodes = [
        tuple(Episode((path,), (), "", "eos", 0, reward=reward) for path, reward in zip(*own, strict=True))
        for own in zip(groups, rewards, strict=True)
    ]
    return [Group(Task("?"), own) for own in episodes], [path for side in zip(*groups, strict=True) for path in side]


def pairs():
    return judged(((7, (3, 9)), (2, (5, 1)), (12, (6, 6))), [(1, 0)] * 3)


def moved(**algorithm):
    """One pair at a time, away from its reference."""
    setup = Setup(1, FAMILY, "full", **algorithm)
    tiny.disturb(setup.policy.trainable().values(), 0.02)
    return setup


def test_sft(tmp_path):
    setup, (groups, paths) = moved(kind="sft"), judged(((7, (3,)), (2, (9,))), [[None]] * 2)
    loss, network, _ = last_update(setup, groups)
    oracle = trainer("SFT", network, tmp_path, rows=datasets.Dataset.from_list([{"text": "abc"}]))
    inputs = as_batch(paths)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, -100)
    assert_same(setup, loss, oracle.compute_loss(oracle.model, inputs), network)


@pytest.mark.parametrize("form", ["sigmoid", "ipo"])
def test_dpo(form, tmp_path):
    setup, (groups, paths) = moved(kind="dpo", beta=0.3, loss=form), pairs()
    loss, network, _ = last_update(setup, groups)
    oracle = trainer("DPO", network, tmp_path, setup.start, beta=0.3, loss_type=form)
    assert_same(setup, loss, oracle.compute_loss(oracle.model, as_batch(paths)), network)


def test_kto(tmp_path):
    setup = moved(kind="kto", beta=0.3, undesirable_weight=1.5)
    groups, paths = judged(((7, (3,)), (2, (9,)), (5, (4,))), [[1], [0], [0]])
    strangers = [
        tiny.trajectory(p.tokens[: p.actions[0]], paths[i - 1].tokens[paths[i - 1].actions[0] :])
        for i, p in enumerate(paths)
    ]
    for _ in range(3):  # so that the baseline is not cut off at 0
        gradient = setup.gradient_of(tiny.one_at_a_time(setup.policy.network, strangers).sum())
        weights = setup.weights() + 0.05 * gradient / gradient.norm()
        torch.nn.utils.vector_to_parameters(weights, setup.policy.trainable().values())
    loss, network, result = last_update(setup, groups)
    assert result.metrics["kl"] > 0.1
    inputs = as_batch(paths) | {f"KL_{name}": value for name, value in as_batch(strangers).items()}
    oracle = trainer("KTO", network, tmp_path, setup.start, beta=0.3, undesirable_weight=1.5)
    assert_same(setup, loss, oracle.compute_loss(oracle.model, inputs | {"label": torch.tensor([1, 0, 0])}), network)


def test_the_reward_model(tmp_path):
    setup, (groups, paths) = moved(kind="reward_model", margin=0.25, centre_coef=0.1), pairs()
    tiny.disturb([setup.algorithm._head.weight], 0.01)
    head, margins = copy.deepcopy(setup.algorithm._head), [0.0, 1.0, 2.0]

    def to_score(episode, margin):
        tokens = episode.trajectories[0].tokens
        return replace(episode, trajectories=(tiny.trajectory(tokens, [0]),), scores={"margin": margin})

    groups = [
        replace(g, episodes=tuple(to_score(e, m) for e in g.episodes)) for g, m in zip(groups, margins, strict=True)
    ]
    loss, network, _ = last_update(setup, groups)
    classifier = as_classifier(network, head, PAD).requires_grad_(True)
    oracle = trainer("Reward", classifier, tmp_path, center_rewards_coefficient=0.1)
    classifier.config.pad_token_id = PAD
    inputs = as_batch(paths, PAD) | {"margin": torch.tensor(margins) + 0.25}
    del inputs["completion_mask"]
    assert isinstance(classifier, transformers.Qwen3ForSequenceClassification)
    assert_same(setup, loss, oracle.compute_loss(oracle.model, inputs), classifier)


@pytest.mark.parametrize("kind", ["simpo", "orpo", "smoothed dpo"])
def test_the_losses_that_trl_keeps_among_its_experiments(kind, tmp_path, monkeypatch):
    """TRL's ORPO counts the prompt's tokens in its SFT term too, so that term is the paper's."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental import cpo, orpo

    own = {"kind": "dpo", "label_smoothing": 0.2} if kind == "smoothed dpo" else {"kind": kind}
    setup, (groups, paths) = moved(beta=0.7, **own), pairs()
    loss, network, _ = last_update(setup, groups)
    each = [tiny.one_at_a_time(network, [path]) for path in paths]
    means = torch.stack([logprobs.mean() for logprobs in each])
    if kind == "orpo":
        oracle = trainer("ORPO", network, tmp_path, home=orpo, beta=0.7)
        theirs = -torch.cat(each[:3]).mean() - oracle.odds_ratio_loss(*means.chunk(2))[0].mean()
    elif kind == "simpo":
        oracle = trainer("CPO", network, tmp_path, home=cpo, beta=0.7, loss_type="simpo", cpo_alpha=0.0)
        theirs = oracle.cpo_loss(*means.chunk(2))[0].mean()
    else:
        oracle = trainer("CPO", network, tmp_path, home=cpo, beta=0.7, label_smoothing=0.2)
        starts = torch.stack([tiny.one_at_a_time(setup.start, [path]).sum().detach() for path in paths])
        theirs = oracle.cpo_loss(*(torch.stack([logprobs.sum() for logprobs in each]) - starts).chunk(2))[0].mean()
    assert_same(setup, loss, theirs, network)


def test_a_pair_passes_its_prompt_once_whatever_the_budget():
    setup, (groups, _) = moved(kind="dpo"), pairs()
    setup.learn(groups, 1)
    assert setup.tokens_per_pass == [7 + 2 + 8, 2 + 4 + 0, 12 + 5 + 5] * 2  # the reference, then the policy
