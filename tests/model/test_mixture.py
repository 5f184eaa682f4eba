import tiny
import torch
from torch.testing import assert_close

from etude.model.architectures.qwen3_5 import Qwen35Moe


def test_a_shared_expert_with_no_gate_is_added_whole(monkeypatch):
    """No listed family has one, so this opens a gate fully in transformers, and hides it from the fast path."""
    network, gated = tiny.network("qwen3.5-moe"), Qwen35Moe.mixture
    for layer in network.model.layers:
        layer.mlp.shared_expert_gate.register_forward_hook(lambda module, inputs, output: output + 100)
    monkeypatch.setattr(Qwen35Moe, "mixture", lambda self, layer: gated(self, layer)._replace(shared_gate=None))
    groups = tiny.random_groups(0)
    with torch.no_grad():
        expected = tiny.one_at_a_time(network, tiny.flat(groups), 1.0)
        assert_close(tiny.policy(network).logprobs(groups, 1.0), expected, atol=1e-4, rtol=1e-4)
