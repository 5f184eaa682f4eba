import pytest
import tiny

from etude.engines.cpu.engine import CpuEngine
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.model.decoder import Decoder

SYSTEM = list(range(5, 25))


@pytest.fixture
def rows_computed(monkeypatch):
    counts, call = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda *given, **more: counts.append(len(given[1].tokens)) or call(*given, **more)
    )
    return counts


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_shared_prefix_is_computed_once_in_training(family, tuner, rows_computed):
    replies = [[7, 8, 9, 1], [7, 8, 3, 4], [6, 8, 9, 1]]
    groups = [[tiny.trajectory([*SYSTEM, question, 2], reply) for reply in replies] for question in (30, 31, 32)]
    policy = tiny.tuned(family, tuner)
    tiny.assert_equals_plain_pass(policy, groups)
    assert rows_computed == [20 + 3 * (2 + 7)]
    assert policy.cost(groups) == 3 * (22 + 9) - 30


def test_so_it_is_in_sampling_and_equal_drafts_part_when_their_draws_do(rows_computed):
    policy, engine = tiny.tuned(), CpuEngine(Vocabulary(frozenset(), str), 10_000, 64)
    engine.refresh(policy)
    asked = [Request((*SYSTEM, question), tuple(range(8)), SamplingParams(9, temperature=0.3)) for question in (30, 31)]
    answers = complete(engine, asked)
    paths = [
        tiny.trajectory(one.prompt, sample.tokens) for one, own in zip(asked, answers, strict=True) for sample in own
    ]
    distinct = [len({path.tokens[: 21 + length] for path in paths}) for length in range(1, 9)]
    assert rows_computed == [22, *distinct] and distinct[0] < distinct[-1]
    sampled = [logprob for sample in tiny.flat(answers) for logprob in sample.logprobs]
    assert sampled == pytest.approx(tiny.one_at_a_time(policy.network, paths, 0.3).tolist(), abs=1e-4)
