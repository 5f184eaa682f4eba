"""`rollout.agent`: what is recorded of an agent's calls, and how its episode ends."""

import json
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import openai
import pytest
import tiny
import torch
import worlds
from tiny_runs import record
from torch.testing import assert_close

import etude
from etude.config.loading import load_config
from etude.config.reward import RewardConfig
from etude.errors import RunError, UserError
from etude.loading.plan import make_plan
from etude.loading.policies import load_tuned
from etude.rewards.grader import Grader
from etude.rollout.endpoint import chatting
from etude.runs.folder import RunFolder
from etude.training.actor import sampling_of
from etude.training.build import build_rollout
from etude.types import Group

TALKING = """
import httpx

client = httpx.Client()

def run(task, endpoint):
    messages = [{"role": "user", "content": task.prompt}]
    for _ in range(2):
        url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
        answer = client.post(url, json={"messages": messages}, headers=headers, timeout=None).json()
        reply = answer["choices"][0]["message"]
        messages += [reply, {"role": "user", "content": "more"}]
    return reply["content"]
"""


@cache
def shared_client():
    """Making a client reads the system's certificates, which takes longer than a tiny model's reply."""
    return openai.OpenAI(api_key="none", max_retries=0)


def ask(endpoint, *texts, **options):
    client = shared_client().with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return client.chat.completions.create(model=endpoint.model, messages=messages, **options).choices[0].message.content


def rolled_out(model, samples=3, tasks=("go",), data=None, **rollout):
    """Returns the episodes, after checking that the trainer gives each sampled token the sampler's log-prob."""
    rollout = {"max_new_tokens": 5, "temperature": 0.8} | rollout
    plan = make_plan(
        load_config(
            {"model": {"path": model, "dtype": "float32"}, "rollout": rollout, "data": data or {}}, needs_tasks=False
        ),
        tasks_known=False,
    )
    policy = load_tuned(plan.config, plan.backend, None).policy
    policy.banned = [1, 2, 3, tiny.tokenizer().convert_tokens_to_ids(" ")]
    runner = build_rollout(policy, plan)
    runner.engine.refresh(policy)
    seeds = [tuple(range(samples))] * len(tasks)
    groups = runner.roll_out(list(map(etude.Task, tasks)), seeds, sampling_of(plan.config.rollout, greedy=False), 0)
    episodes = [episode for group in groups for episode in group.episodes]
    paths = [path for episode in episodes for path in episode.trajectories]
    drawn = torch.tensor([logprob for path in paths for logprob in path.sampler_logprobs])
    assert_close(policy.logprobs([paths], 0.8), drawn, atol=1e-4, rtol=0)
    return episodes


def test_calls_that_continue_one_another_give_the_tokens_of_etudes_own_loop(tiny_model):
    def agent(task, endpoint):
        texts = [task.prompt]
        for _ in range(3):  # its own sampling settings must have no effect
            texts += [ask(endpoint, *texts, temperature=0, top_p=0.1, seed=7), "more"]

    class Answering(etude.Env):
        def step(self, reply):
            return "more", 0.0, False

    own, through_env = rolled_out(tiny_model, agent=agent), rolled_out(tiny_model, env=Answering, max_turns=3)
    assert [[(p.tokens, p.actions) for p in e.trajectories] for e in own] == [
        [(p.tokens, p.actions) for p in e.trajectories] for e in through_env
    ]
    assert [len(episode.trajectories) for episode in own] == [1] * 3 and len({e.reply for e in own}) == 3
    assert [episode.messages for episode in own] == [episode.messages[:-1] for episode in through_env]


def test_other_calls_become_further_sequences_and_only_sampled_tokens_are_actions(tiny_model):
    said = []

    async def agent(task, endpoint):
        first, aside = ask(endpoint, "go"), ask(endpoint, "a helper")
        said.extend([first, aside, ask(endpoint, "go", first, aside), ask(endpoint, "go", "an edited reply", "so")])
        return "the answer"

    (episode,) = rolled_out(tiny_model, 1, agent=agent)
    decode = tiny.tokenizer().decode
    actions = [
        decode([path.tokens[at] for at in path.actions], skip_special_tokens=True) for path in episode.trajectories
    ]
    assert actions == [said[0] + said[2], said[1], said[3]] and episode.reply == "the answer"
    assert "<assistant>an edited reply<end>" in decode(episode.trajectories[2].tokens)


@pytest.mark.thorough
def test_an_agent_that_fails_ends_its_own_episode_alone(tiny_model, notes):
    released, endpoints = threading.Event(), []

    def agent(task, endpoint):
        endpoints.append(endpoint)
        if task.prompt != "never":
            ask(endpoint, "go")
        while task.prompt == "loops":
            ask(endpoint, "go")
        if task.prompt == "hangs":
            released.wait()
        return {"raises": lambda: 1 / 0, "odd": list}.get(task.prompt, lambda: 0.5)()

    tasks = ("fine", "raises", "hangs", "never", "odd", "loops")
    episodes = rolled_out(tiny_model, 1, tasks, agent=agent, turn_timeout=5)
    released.set()
    assert [episode.stop == "error" for episode in episodes] == [False] + [True] * 5
    assert [episode.events["turns"] for episode in episodes] == [1, 1, 1, 0, 1, 4] and episodes[0].env_reward == 0.5
    assert "ZeroDivisionError" in notes.text and len({endpoint.api_key for endpoint in endpoints}) == 6


@pytest.mark.parametrize("overlong", ["truncate", "error"])
def test_the_limit_on_a_rows_prompt_does_not_apply_to_a_call(overlong, tiny_model):
    def agent(task, endpoint):
        ask(endpoint, "7" * 40)

    (episode,) = rolled_out(tiny_model, 1, data={"max_prompt_length": 20, "overlong": overlong}, agent=agent)
    assert "7" * 40 in tiny.tokenizer().decode(episode.trajectories[0].tokens)


def test_a_request_with_values_of_the_wrong_kind_ends_no_run(tiny_model):
    def agent(task, endpoint):
        half = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": json.dumps({"a": "\ud83d"})}]}
        messages = [{"role": "user", "content": "a"}, half, {"role": "tool", "content": "b"}]
        with pytest.raises(openai.BadRequestError):
            ask(endpoint, "go", extra_body={"messages": messages})
        ask(endpoint, "go")

    assert rolled_out(tiny_model, 1, agent=agent)[0].stop != "error"


def exact_reward(episode, answer):
    with Grader([RewardConfig(path="exact", in_process=True)], 0, has_agent=True) as grader:
        return grader.grade([Group(etude.Task("go", answer), (episode,))], 1)[0][0].episodes[0].reward


def test_an_answer_that_is_returned_after_the_last_turn_is_judged(tiny_model):
    def agent(task, endpoint):
        ask(endpoint, "go")
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            ask(endpoint, "again")
        return "7"

    (episode,) = rolled_out(tiny_model, 1, agent=agent, max_turns=1)
    assert episode.stop != "max_turns" and exact_reward(replace(episode, stop="done"), "7") == 1


def test_a_last_reply_that_is_a_call_is_no_answer(tiny_model, monkeypatch):
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    monkeypatch.setattr(chatting, "finished_message", lambda *_: (calling, "tool_calls"))
    (episode,) = rolled_out(tiny_model, 1, agent=lambda task, endpoint: ask(endpoint, "go") and None)
    assert exact_reward(replace(episode, stop="done", reply="7"), "7") == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"kind": "ppo", "kl_coef": 0.1}},
        {"algorithm": "remax", "rollout.max_lag": 1},
    ],
)
@pytest.mark.sampled(every=2)
def test_episodes_with_no_sequence_or_with_several_are_trained_beside_each_other(changes, runs):
    calls = iter(range(9999))

    def agent(task, endpoint):
        for index in range(next(calls) % 3):
            ask(endpoint, f"helper {index}")

    run = runs.train(changes | {"rollout.agent": agent, "run.steps": 2})
    assert 0 < run.metrics[-1]["stop/error"] < 1
    assert next(line["sampler/logprob_gap"] for line in run.metrics if line["step"] == 1) < 1e-4
    assert len(RunFolder(run.dir).episodes("episodes", 2)) == 8


@pytest.mark.parametrize(("steps", "stops"), [(3, False), (4, True)])
def test_batches_without_a_call_stop_the_run_only_if_they_go_on(steps, stops, runs):
    calls = iter(range(99))

    def agent(task, endpoint):
        return ask(endpoint, "go") if next(calls) < 8 else 1 / 0

    with pytest.raises(RunError, match="ZeroDivisionError") if stops else nullcontext():
        assert runs.train({"rollout.agent": agent, "data.val_files": None, "run.steps": steps}).step == steps


def test_agents_that_wait_for_each_other_are_still_served(tiny_model):
    lock = threading.Lock()

    def agent(task, endpoint):
        with lock:
            ask(endpoint, "go")

    assert "error" not in {episode.stop for episode in rolled_out(tiny_model, 2, agent=agent, turn_timeout=10)}


@pytest.mark.thorough
def test_a_run_with_an_agent_resumes_exactly(runs, write):
    changes = {"rollout.agent": f"{write(TALKING, 'agent.py')}:run", "run.eval_every": 2, "rollout.turn_timeout": 600}
    whole = runs.train(changes | {"run.steps": 4}, "whole")
    runs.train(changes | {"run.steps": 2})
    assert record(runs.train(changes | {"run.steps": 4}).dir) == record(whole.dir)
    assert whole.metrics[-1]["turns"] == 2 and whole.metrics[-1]["sampler/logprob_gap"] < 1e-4


@pytest.mark.parametrize(("reward", "wanted"), [("math", 0.25), ([{"path": "env", "weight": 2}, "length"], 0.5)])
def test_a_returned_number_is_the_reward(reward, wanted, runs):
    calls = iter(range(99))

    def agent(task, endpoint):
        return 0.25 if next(calls) and ask(endpoint, "go") is not None else 9

    changes = {"rollout.agent": agent, "reward": reward, "data.val_files": None, "run.steps": 1}
    rewards = [one["reward"] for one in RunFolder(runs.train(changes).dir).episodes("episodes", 1)]
    assert rewards.count(None) == 1 and [one for one in rewards if one] == pytest.approx([wanted] * 7, abs=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"rollout.agent": lambda task: 1}, UserError, "a function of"),
        ({"rollout.agent": lambda task, endpoint: 1, "rollout.tools": worlds.add}, UserError, "its own tools"),
        ({"rollout.agent": lambda task, endpoint: 1}, RunError, "never called the model"),
    ],
)
def test_a_mistake_is_named(changes, error, cause, runs):
    with pytest.raises(error, match=cause):
        runs.train(changes)


def test_format_prompt_rewrites_the_task_once_and_the_calls_still_join(runs, write):
    changes = {"rollout.agent": f"{write(TALKING, 'agent.py')}:run", "data.val_files": None, "run.steps": 1}
    run = runs.train(changes | {"data.format_prompt": str(write("q {{ content }}", "format.jinja"))})
    episode = RunFolder(run.dir).episodes("episodes", 1)[0]
    assert [message["content"] for message in episode["messages"][::2]] == [f"q {episode['prompt']}", "more"]
    assert run.metrics[-1]["trajectories"] < 2


def test_an_agent_that_always_raises_stops_the_run(runs, monkeypatch):
    monkeypatch.setattr("etude.rollout.agents._MOST_FAILURES", 12)
    with pytest.raises(RunError, match=r"(?s)failed in 13 episodes in a row.*ZeroDivisionError"):
        runs.train({"rollout.agent": lambda task, endpoint: (ask(endpoint, "go"), 1 / 0)})
