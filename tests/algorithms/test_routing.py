"""Routing replay and the balance loss, against transformers' own pass."""

import copy
from dataclasses import replace

import pytest
import tiny
import torch
from tiny_updates import TEMPERATURE, Setup, assert_same_gradient
from torch.testing import assert_close
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from etude.engines.cpu.engine import CpuEngine
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete


def forced(path):
    """Returns a trajectory with a record that no router would give: each token's experts follow from its id."""
    chosen = [[token % 4, (token + 1 + layer) % 4] for token in path.tokens[:-1] for layer in (0, 1)]
    return replace(path, routing=bytes(tiny.flat(chosen)))


def with_forced_routing(network, paths, temperature):
    """Returns log-probs by transformers alone, with hooks that overrule its routers."""

    def overrule(layer, path):
        def hook(router, inputs, outputs):
            chosen = outputs[2].clone()
            known = torch.tensor(list(path.routing), dtype=torch.long).view(-1, 2, 2)[:, layer]
            chosen[: len(known)] = known
            return outputs[0], outputs[0].gather(1, chosen).softmax(1), chosen

        return network.model.layers[layer].mlp.gate.register_forward_hook(hook)

    each = []
    for path in paths:
        with overrule(0, path), overrule(1, path):
            each.append(tiny.one_at_a_time(network, [path], temperature))
    return torch.cat(each)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_replayed_pass_uses_the_recorded_experts_and_the_router_still_learns(recompute):
    policy = tiny.tuned("mixtral", "full", recompute=recompute)
    groups = [list(map(forced, group)) for group in tiny.random_groups(0)]
    groups[0].append(forced(tiny.trajectory(groups[0][1].tokens[:12], [3, 4])))  # it shares rows with another reply
    groups[3][0] = replace(groups[3][0], routing=groups[3][0].routing[:20])  # the router chooses after five tokens
    ours, wanted = (
        policy.forward(groups, 0.7, replay=True).logprobs,
        with_forced_routing(policy.network, tiny.flat(groups), 0.7),
    )
    assert_close(ours, wanted, atol=5e-5, rtol=1e-5)
    assert_same_gradient(tiny.gradient(policy, ours), tiny.gradient(policy, wanted))
    assert (policy.logprobs(groups, 0.7) - wanted).abs().mean() > 0.1


def test_the_update_replays_and_the_reference_does_not():
    setup = Setup(family="mixtral", kl_coef=0.1)
    network, groups = setup.policy.network, []

    def as_sampled(episode):
        path = forced(episode.trajectories[0])
        logprobs = with_forced_routing(network, [path], TEMPERATURE).tolist()
        return replace(episode, trajectories=(replace(path, sampler_logprobs=tuple(logprobs)),))

    groups = [replace(group, episodes=tuple(map(as_sampled, group.episodes))) for group in setup.groups()]
    advantages = setup.algorithm.advantages(groups)
    for reply in advantages.minibatches[0]:
        free = tiny.one_at_a_time(network, reply.episode.trajectories, TEMPERATURE)
        assert_close(reply.ref_logprobs, free, atol=5e-5, rtol=0)
    assert setup.algorithm.update(advantages, 1).metrics["sampler/logprob_gap"] < 1e-5
    metrics = setup.learner.balance.take_metrics()
    assert 0.6 < metrics["experts/rerouted"] < 1 and 1 < metrics["experts/max_load"] < 2
    assert metrics["experts/unused"] == 0 and "experts/balance_loss" not in metrics


def test_in_bfloat16_replay_removes_the_large_gaps_between_sampler_and_trainer():
    policy = tiny.tuned("granite-moe", dtype="bfloat16")
    engine, prompt = CpuEngine(Vocabulary(frozenset(), str), 10_000, 64), (5, 6, 7, 8)
    engine.refresh(policy)
    [samples] = complete(engine, [Request(prompt, tuple(range(48)), SamplingParams(40))])
    group = [sample.trajectory(prompt, ()) for sample in samples]
    sampled = torch.tensor([value for sample in samples for value in sample.logprobs])
    with torch.no_grad():
        free, replayed = (policy.forward([group], 1.0, replay=on).logprobs - sampled for on in (False, True))
    assert replayed.square().mean() < free.square().mean() / 2


@pytest.mark.parametrize(("family", "tokens"), [("mixtral", 1000), ("mixtral", 14), ("other-mixture", 30)])
def test_the_balance_loss_is_transformers_over_the_whole_update_however_that_is_split(family, tokens, monkeypatch):
    gradients = {}
    for coefficient in (0.0, 0.5):
        options = (tiny.FAST | tiny.PLAIN)[family][1]
        monkeypatch.setitem(options, "router_aux_loss_coef", coefficient)
        setup = Setup(tokens, family, "full", kind="sft")
        groups = [replace(group, episodes=group.episodes[:2]) for group in setup.groups()]
        setup.learn(groups, 1)
        gradients[coefficient] = setup.gradients[0]
    network = copy.deepcopy(setup.start)
    inputs = [torch.tensor([episode.trajectories[0].tokens[:-1]]) for group in groups for episode in group.episodes]
    logits = [network(input_ids=ids, output_router_logits=True).router_logits for ids in inputs]
    loss = 0.5 * load_balancing_loss_func(tuple(map(torch.cat, zip(*logits, strict=True))), 4, 2)
    wanted = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    assert_same_gradient(gradients[0.5] - gradients[0.0], torch.cat([part.flatten() for part in wanted]))
    assert setup.learner.balance.take_metrics()["experts/balance_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(("saved", "applies"), [([], False), (["gate"], True)])
def test_under_lora_it_applies_only_if_the_router_trains(saved, applies):
    setup = Setup(family="mixtral", tuner={"rank": 2, "modules_to_save": saved}, kind="sft")
    setup.learn(setup.groups(), 1)
    assert ("experts/balance_loss" in setup.learner.balance.take_metrics()) == applies
