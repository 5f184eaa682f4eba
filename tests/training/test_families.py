"""A whole run of each fast family: it stays on the fast path, resumes exactly, and exports."""

import pytest
import tiny
import transformers
import worlds
from tiny_runs import cut_back, record
from torch.testing import assert_close

import etude
from etude.errors import UserError
from etude.model.decoder import why_config_is_not_fast
from etude.model.policy import Policy

ALWAYS = ("gpt-oss", "qwen3.5-moe")
DICTATION = {"data.train_files": None, "data.val_files": None, "reward": {"path": "env", "in_process": True}}
DICTATION |= {"rollout.env": {"path": f"{worlds.__file__}:Dictation", "val_size": 2}}
LAG = {"rollout.max_lag": 2, "rollout.max_new_tokens": 30, "rollout.stop": list("abcde")}


def resumed_run(runs, family, changes):
    model = {"model.path": tiny.save_model(runs.folder / "model", family), "run.save_every": 1, "run.keep_last": 9}
    unbroken = runs.train(model | changes)
    assert record(etude.train(cut_back(unbroken.dir, 1)).dir) == record(unbroken.dir)
    return unbroken


@pytest.mark.parametrize(
    "family",
    [pytest.param(one, marks=[] if one in ALWAYS else pytest.mark.thorough) for one in tiny.FAMILIES_ON_TORCH_OPS],
)
@pytest.mark.sampled(every=2)
def test_each_family_resumes_exactly_and_exports(family, runs, notes, command):
    run = resumed_run(runs, family, {"algorithm.kl_coef": 0.1})
    assert "plain padded path" not in notes.text
    assert all(line["grad_norm"] > 0 and line["sampler/logprob_gap"] < 1e-4 for line in run.metrics[1:])
    assert ("experts/rerouted" in run.metrics[1]) == (family in tiny.MIXTURES)
    assert command("export", run.dir, "out")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained("out", attn_implementation="eager")
    paths = tiny.flat(tiny.random_groups(0))
    assert_close(*(tiny.one_at_a_time(one, paths) for one in (exported, etude.load(run.dir)[0])), atol=2e-4, rtol=0)


@pytest.mark.parametrize("changes", [DICTATION, LAG], ids=["turns", "lag"])
@pytest.mark.sampled(every=2)
def test_every_token_of_later_turns_and_of_interrupted_replies_is_replayed(changes, runs, monkeypatch):
    forward, replayed = Policy.forward, []

    def noting(policy, groups, *given, replay=False, **more):
        replayed.extend(path for path in tiny.flat(groups) if replay and path.sampler_logprobs)  # not the check at load
        return forward(policy, groups, *given, replay=replay, **more)

    monkeypatch.setattr(Policy, "forward", noting)
    run = resumed_run(runs, "qwen3.5-moe", changes | {"run.steps": 4})
    assert replayed and all(len(path.routing) == 4 * (len(path.tokens) - 1) for path in replayed)
    assert run.metrics[1]["experts/rerouted"] == 0
    assert any(line.get("experts/rerouted") for line in run.metrics) == (changes is LAG)


def test_longrope_is_fast_while_the_runs_limits_keep_its_frequencies_fixed():
    factors = {"short_factor": [1.0, 2.0], "long_factor": [3.0, 5.0], "partial_rotary_factor": 0.5}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    network = tiny.network("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    assert why_config_is_not_fast(network.config, longest=24) is None
    assert all("past 24 tokens" in why_config_is_not_fast(network.config, longest=most) for most in (25, None))
    tiny.attach(network, "full")
    tiny.assert_equals_plain_pass(tiny.policy(network), tiny.random_groups(0))
    with pytest.raises(UserError, match="fast_path=false"):
        tiny.policy(network).logprobs(tiny.random_groups(0, [(20, (9,))]), 1.0)
