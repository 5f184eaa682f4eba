"""What a recorded step may do, how much it launches, and what happens when it cannot be recorded."""

import pytest
import tiny
import torch

from etude.engines.cuda.engine import CudaEngine
from etude.engines.cuda.graphs import CudaGraphRunner
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete

pytestmark = pytest.mark.emulated


def counted_up(work_on, times=3):
    count = torch.zeros(1, device="cuda")
    step = CudaGraphRunner([count], torch.float32, enabled=True).prepared("shape", lambda: work_on(count))
    for _ in range(times):
        step()
    return count.item()


def test_recording_leaves_the_state_as_it_was(card):
    assert counted_up(lambda count: count.add_(1)) == 3 and card["replays"] == 4


def test_a_step_that_reads_a_value_on_the_host_is_launched_plainly(card, notes):
    assert counted_up(lambda count: count.add_(1 + count.item())) == 7
    assert "without CUDA graphs" in notes.text and "waits for the device" in notes.text


def test_a_recording_that_differs_is_not_used(card, notes):
    amounts = iter([1, 5, 1, 1, 1])
    assert counted_up(lambda count: count.add_(next(amounts))) == 3 and "other numbers" in notes.text


def test_the_emulated_card_fails_on_mixed_devices_and_on_a_graphs_replaced_tensor(card):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    count, weights = torch.zeros(1, device="cuda"), [torch.ones(1, device="cuda")]
    step = CudaGraphRunner([count], torch.float32, enabled=True).prepared("shape", lambda: count.add_(weights[0]))
    weights[0] = weights[0] + 1
    with pytest.raises(RuntimeError, match="since been freed"):
        step()


def policy_of(family, layers):
    settings = tiny.FAST[family][1]
    longer = {name: value * (layers // 2) for name, value in settings.items() if isinstance(value, list)}
    network = tiny.network(family, num_hidden_layers=layers, **longer).to("cuda")
    tiny.attach(network, {"rank": 2})
    return tiny.policy(network, device="cuda")


@pytest.mark.parametrize(("family", "most"), [("gemma3", 12), ("llama-biased-scaled", 10), ("qwen3", 10)])
@pytest.mark.thorough
def test_a_decoding_step_launches_at_most_12_kernels_a_layer_and_20_besides(family, most, card):
    launches = []
    for layers in (2, 4):
        engine, policy = CudaEngine(Vocabulary(frozenset(), str), 999, 8), policy_of(family, layers)
        policy.banned = (3,)
        engine.refresh(policy)
        card.clear()
        complete(engine, [Request((5,), (1,), SamplingParams(1, top_p=0.9))])
        launches.append(card["launches in graphs"] / card["replays"])
    each = (launches[1] - launches[0]) / 2
    assert each == most and launches[0] - 2 * each <= 20


@pytest.mark.thorough
def test_the_host_waits_once_in_eight_tokens(card):
    engine, asked = CudaEngine(Vocabulary(frozenset(), str), 999, 8), [Request((5, 6), (1,), SamplingParams(9))]
    engine.refresh(policy_of("llama", 1))
    complete(engine, [Request((5,), (1,), SamplingParams(1))])
    card.clear()
    complete(engine, asked)
    assert (card["waits"], card["replays"], card["graphs recorded"]) == (2, 9, 0)


def test_a_micro_batch_launches_at_most_64_kernels_a_layer_with_lora(card):
    launches = []
    for layers in (2, 4):
        policy = policy_of("llama", layers)
        for weight in policy.trainable().values():
            weight.grad = torch.zeros_like(weight)
        card.clear()
        policy.logprobs([[tiny.trajectory([5], [6])]], 1.0).sum().backward()
        launches.append(card["launches"])
    assert 40 < (launches[1] - launches[0]) / 2 <= 64
