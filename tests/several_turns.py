"""Holds an engine to transformers' own log-probs and routing over several turns, with its cache kept between them."""

import pytest
import tiny
import torch

from etude.engines.interface import Request, SamplingParams, complete
from etude.model.experts import routers_of


def own_routing(network, tokens):
    """Returns the experts that transformers' own routers choose, as [positions, layers, top_k]."""
    chosen = []
    hooks = [one.register_forward_hook(lambda *given: chosen.append(given[2][2])) for one in routers_of(network)]
    network(input_ids=torch.tensor([tokens], device=network.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).cpu() if chosen else torch.zeros(0, 0, 0)


@torch.no_grad()
def assert_is_transformers(policy, prompt, sample):
    path = sample.trajectory(prompt, ())
    assert sample.logprobs == pytest.approx(tiny.one_at_a_time(policy.network, [path]).tolist(), abs=1e-4)
    wanted = own_routing(policy.network, path.tokens[:-1])
    assert torch.tensor(list(path.routing)).view(wanted.shape).sort().values.tolist() == wanted.sort().values.tolist()


def assert_turns_equal_transformers(policy, engine, turns=3):
    asked = [Request((5, 9, 11, 6, 13, 21), (1, 2), SamplingParams(5), keep=True)]
    for turn in range(turns):
        done = [(one.prompt, sample) for one, own in zip(asked, complete(engine, asked), strict=True) for sample in own]
        asked = []
        for index, (prompt, sample) in enumerate(done):
            assert_is_transformers(policy, prompt, sample)
            later, sampling = (*prompt, *sample.tokens, *range(14, 15 + 3 * index)), SamplingParams(3 + index)
            asked.append(Request(later, (turn + index,), sampling, keep=True, continues=(sample.handle, sample.sample)))
