"""`rollout.thinking_budget` closes a thought in the model's own way, and the forced tokens carry no loss."""

import pytest
import tiny
import torch
import worlds
from chat_families import renderer_for, tokenizer_for
from torch.testing import assert_close

import etude
from etude.chat.thinking_budget import closing_tokens
from etude.config.loading import load_config
from etude.errors import UserError
from etude.loading.plan import make_plan
from etude.loading.policies import load_tuned
from etude.training.actor import sampling_of
from etude.training.build import build_rollout

THINKING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "\n"])
    tokenizer.chat_template = THINKING
    tiny.network(vocab_size=len(tokenizer), initializer_range=0.1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rolled_out(model, fast=True, **rollout):
    settings = {
        "model": {"path": model, "dtype": "float32", "fast_path": fast},
        "rollout": {"max_new_tokens": 16} | rollout,
    }
    plan = make_plan(load_config(settings, needs_tasks=False), tasks_known=False)
    policy = load_tuned(plan.config, plan.backend, None).policy
    rollout = build_rollout(policy, plan)
    rollout.engine.refresh(policy)
    (group,) = rollout.roll_out(
        [etude.Task("go")], [tuple(range(48))], sampling_of(plan.config.rollout, greedy=False), 0
    )
    paths = [path for episode in group.episodes for path in episode.trajectories]
    policy.fast = False
    drawn = torch.tensor([logprob for path in paths for logprob in path.sampler_logprobs])
    assert_close(policy.logprobs([paths], 1.0), drawn, atol=1e-4, rtol=0)
    return group.episodes, plan.tokenizer


@pytest.mark.parametrize("fast", [True, False])
def test_only_an_open_thought_is_closed_and_only_drawn_tokens_are_actions(fast, thinker):
    episodes, tokenizer = rolled_out(thinker, fast, thinking_budget=5)
    free, _ = rolled_out(thinker, fast)
    kinds = set()
    for episode, unlimited in zip(episodes, free, strict=True):
        (path,), (free_path,) = episode.trajectories, unlimited.trajectories
        start = path.actions[0]
        assert path.tokens[: start + 5] == free_path.tokens[: start + 5] and len(path.tokens) <= start + 16
        forced = [at for at in range(start, len(path.tokens)) if at not in path.actions]
        head = tokenizer.decode(path.tokens[start - 1 : start + 5])
        is_open = head.rfind("<think>") > head.rfind("</think>") and "<end>" not in head
        assert tokenizer.decode([path.tokens[at] for at in forced]) == "\n</think>\n\n" * is_open
        assert forced[:1] == [start + 5] * is_open
        kinds.add((is_open, len(path.tokens) > start + 5))
    assert kinds == {(True, True), (False, True), (False, False)}


def test_each_turn_of_an_episode_has_its_own_budget(thinker):
    episodes, _ = rolled_out(thinker, thinking_budget=2, env=worlds.Echo, max_turns=3)
    closed = [sum("\n</think>\n\n" in message["content"] for message in episode.messages) for episode in episodes]
    assert max(closed) == 3


def test_a_budget_of_nothing_uses_the_templates_own_switch(thinker):
    episodes, tokenizer = rolled_out(thinker, thinking_budget=0)
    for (path,) in (episode.trajectories for episode in episodes):
        assert tokenizer.decode(path.tokens[: path.actions[0]]).endswith("<assistant><think></think>")


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.thorough
def test_a_run_with_a_budget_resumes_exactly(lag, runs, thinker):
    changes = {
        "model.path": thinker,
        "rollout.max_new_tokens": 12,
        "rollout.thinking_budget": 3,
        "rollout.max_lag": lag,
    }
    run = runs.assert_resumes_exactly(changes)
    assert (
        max(line.get("sampler/fresh_logprob_gap" if lag else "sampler/logprob_gap", 0) for line in run.metrics) < 1e-4
    )
    assert all(0 <= line.get("sampler/lag", 0) <= lag for line in run.metrics)


@pytest.mark.parametrize(
    ("name", "written", "wanted"),
    [
        ("qwen3", "<think>\nHm", "\n</think>\n\n"),
        ("qwen3", "<think>\nHm</think>So", ""),
        ("qwen2_5", "<reasoning>Hm", "\n</reasoning>\n"),
        ("qwen2_5", "", ""),
        ("deepseek_r1_distill", "", "\n</think>\n\n"),
        ("glm4_7", "Hm", "</think>"),
        ("mistral_medium_3_5", "[THINK]Hm", "[/THINK]"),
        ("gemma4", "<|channel>thought\nHm", "\n<channel|>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm", "<|end|><|start|>assistant"),
        ("gptoss", "", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_each_family_closes_a_thought_in_its_own_way(name, written, wanted):
    renderer, tokenizer = renderer_for(name), tokenizer_for(name)
    reply = tokenizer.encode(written, add_special_tokens=False)
    assert tokenizer.decode(closing_tokens(renderer, renderer.render(etude.Task("Q?")).tokens, reply)) == wanted


def test_a_budget_must_leave_room_for_an_answer(runs):
    with pytest.raises(UserError, match="below max_new_tokens"):
        runs.config({"rollout.thinking_budget": 6})
