import asyncio
import io
import json
import random
import threading
from statistics import fmean

import pytest
import worlds
from tiny_runs import write_rows

import etude
from etude.chat.tool_calls import ToolCall
from etude.config.loading import load_config
from etude.envs.built_in import Guessing, calculator
from etude.runs.folder import RunFolder

NO_DATA = {"data.train_files": None, "data.val_files": None, "reward": {"path": "env", "in_process": True}}
DICTATION = NO_DATA | {"rollout.env": {"path": f"{worlds.__file__}:Dictation", "val_size": 8}}


@pytest.fixture
def calling(monkeypatch):
    """A random model writes no call, so these are made of its reply, which a stop string keeps short."""

    def choose(calls):
        monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: calls(reply))
        return {"rollout.stop": list("0123456789abcdef"), "rollout.max_turns": 3, "rollout.max_new_tokens": 12}

    return choose


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.thorough
def test_a_model_learns_what_only_a_later_turn_tells(algorithm, runs, command):
    sizes = {"rollout.max_new_tokens": 1, "rollout.group_size": 12, "data.rollout_batch_size": 4}
    result = runs.train(DICTATION | sizes | {"algorithm": algorithm, "run.steps": 30, "optim.lr": 5e-3})
    assert result.metrics[1]["reward/mean"] < 0.6 and result.metrics[-1]["val/reward"] == 1
    assert fmean(line["reward/mean"] for line in result.metrics[-3:]) > 0.8
    assert (result.metrics[1]["turns"], result.metrics[1]["stop/done"]) == (2, 1)
    logged = RunFolder(result.dir).episodes("episodes", 1)
    assert [message["role"] for message in logged[0]["messages"]] == ["user", "assistant"] * 2 + ["user"]
    assert len({(episode["group"], episode["messages"][2]["content"]) for episode in logged}) == 4
    assert json.loads(command("eval", result.dir, "--json")[1])["reward"]["mean"] == 1


@pytest.mark.thorough
def test_a_run_with_an_environment_resumes_exactly(runs):
    runs.assert_resumes_exactly(DICTATION | {"rollout.max_new_tokens": 1})


@pytest.mark.thorough
def test_a_run_with_tools_that_roll_dice_resumes_exactly(runs, calling):
    settings = calling(lambda reply: [ToolCall("roll")] * (1 + len(reply) % 2) if reply < "m" else [])
    result = runs.assert_resumes_exactly(settings | {"rollout.tools": f"{worlds.__file__}:roll"})
    assert all(line["tools/calls"] > 0 for line in result.metrics[1:])


@pytest.mark.thorough
def test_tools_that_hang_or_crash_are_told_to_the_model_and_counted(runs, calling, notes, command, monkeypatch):
    def how(reply):
        return [ToolCall("misbehave", {"how": {0: "hang", 1: "crash", 2: "raise"}.get(sum(map(ord, reply)) % 8, "ok")})]

    def results_seen(reply, task):
        return sum(message["role"] == "tool" for message in task.extra.get("transcript", ()))

    settings = calling(how) | {"rollout.tools": f"{worlds.__file__}:misbehave", "rollout.turn_timeout": 1}
    settings |= {"reward": results_seen, "run.steps": 1, "rollout.group_size": 24, "data.val_files": None}
    result = runs.train(settings | {"rollout.max_result_chars": 50})
    [line], logged = result.metrics, RunFolder(result.dir).episodes("episodes", 1)
    told = [message["content"] for episode in logged for message in episode["messages"] if message["role"] == "tool"]
    for fault, text in {
        "timed_out": "it took too long",
        "crashed": "it crashed",
        "raised": "ZeroDivisionError",
    }.items():
        assert sum(f"Error: {text}" in one for one in told) == round(48 * line[f"tools/{fault}"]) > 0
    assert line["reward/mean"] == line["tools/calls"] and notes.text.count("The tool misbehave") == 3
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert json.loads(command("chat", result.dir, "--json")[1])["stop"] == "max_turns"


def test_an_environment_that_fails_costs_its_own_episode(runs, notes):
    never, closed = threading.Event(), []

    def fault(reply):
        return sum(map(ord, reply)) % 6

    class Fragile(etude.Env):
        def step(self, reply):
            if fault(reply) == 1:
                never.wait()
            return {2: lambda: 1 / 0, 3: lambda: "text alone"}.get(fault(reply), lambda: ("", len(reply), True))()

        def close(self):
            closed.append(self)

    settings = {"rollout.env": Fragile, "rollout.max_new_tokens": 1, "rollout.turn_timeout": 2, "run.steps": 1}
    result = runs.train(settings | {"rollout.group_size": 80, "reward": NO_DATA["reward"], "data.val_files": None})
    never.set()
    logged = RunFolder(result.dir).episodes("episodes", 1)
    assert {fault(episode["reply"]) for episode in logged if episode["stop"] == "error"} == {1, 2, 3}
    assert all((episode["reward"] is None) == (episode["stop"] == "error") for episode in logged)
    assert all(episode["advantage"] < 0 for episode in logged if episode["stop"] == "error")
    assert notes.text.count("rollout.env failed") == 1 and len(closed) == 1 + sum(
        fault(one["reply"]) != 1 for one in logged
    )


def test_an_environment_keeps_its_thread_and_loop_and_each_row_has_its_own_chance(runs, notes):
    class Connected(etude.Env):
        async def start(self):
            self.home = (threading.current_thread(), asyncio.get_running_loop())
            return str(self.rng.random())

        async def step(self, reply):
            return "", float(self.home == (threading.current_thread(), asyncio.get_running_loop())), True

        def close(self):
            raise OSError("already gone")

    rows = {"data.train_files": write_rows(runs.folder / "alike.jsonl", [{"prompt": "play"}] * 2)}
    logged = RunFolder(runs.train(NO_DATA | rows | {"rollout.env": Connected}).dir).episodes("episodes", 1)
    assert {episode["reward"] for episode in logged} == {1}
    assert len({episode["prompt"] for episode in logged}) == 2
    assert "already gone" in notes.text


def test_an_environment_that_always_fails_stops_the_run(runs):
    with pytest.raises(etude.RunError, match="Env defines no step"):
        runs.train({"rollout.env": etude.Env})


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"rollout.env": "guesing"}, "Did you mean guessing"),
        ({"rollout.env": worlds.add}, r"not a subclass of etude\.Env"),
        ({"rollout.env": {"path": "guessing", "kwargs": {"high": 3}}}, "unexpected keyword argument 'high'"),
        ({"rollout.env": "guessing", "algorithm": "sft"}, "sft samples none"),
        ({"rollout.tools": "calculator", "data.chat_template": "off"}, r"need a data\.chat_template"),
        ({"rollout.tools": "calculator", "rollout.max_turns": 1}, "no tool's result would ever be read"),
        ({"rollout.tools": "calculator", "rollout.max_episode_tokens": 9}, r"Raise rollout\.max_episode_tokens"),
        ({"reward": "env"}, r"there is no rollout\.env"),
    ],
)
def test_a_mistake_is_found_before_training(changes, said, runs):
    with pytest.raises(etude.UserError, match=said):
        runs.train(changes)


def test_a_gymnasium_environment_is_played_in_words(runs, command):
    words = {"describe": f"{worlds.__file__}:describe_lake", "parse": f"{worlds.__file__}:parse_move"}
    env = {"path": "gymnasium", "kwargs": {"id": "FrozenLake-v1", "is_slippery": False, "invalid_reward": -1} | words}
    settings = NO_DATA | {"rollout.env": env | {"val_size": 0}, "rollout.max_new_tokens": 1, "rollout.max_turns": 1}
    assert "<user>at 0<end>" in command("check", runs.yaml(settings))[1]
    settings |= {"rollout.group_size": 100, "rollout.temperature": 100, "run.steps": 1}
    logged = RunFolder(runs.train(settings).dir).episodes("episodes", 1)
    heard = {episode["reply"]: (episode["messages"][-1]["content"], episode["reward"]) for episode in logged}
    assert (heard["1"], heard["2"]) == (("at 4", 0), ("at 1", 0))
    assert heard["7"] == heard["a"] == ("That is not a valid action. at 0", -1)


def test_an_unfinished_thought_is_no_move_in_a_built_in_environment():
    game, lake = (
        Guessing(highest=1),
        etude.GymEnv("FrozenLake-v1", str, lambda reply: int(reply[-1]), is_slippery=False),
    )
    for env in (game, lake):
        env.rng = random.Random(0)
        env.start()
    assert [game.step(reply)[1] for reply in ("<think>1", "<think>1</think>2", "<think>2</think>1")] == [0, 0, 1]
    assert [lake.step(reply)[0] for reply in ("<think>1", "<think>2</think>1")] == [
        "That is not a valid action. 0",
        "4",
    ]


def test_the_built_in_tool_and_game():
    assert [calculator(text) for text in ("317 * 52", "1 / 8")] == ["16484", "0.125"]
    game = Guessing()
    game.rng = random.Random(0)
    game.start()
    game._hidden = 5
    assert [game.step(reply) for reply in ("4", "I say 6.", "no", "5")] == [
        *(("Higher.", 0, False), ("Lower.", 0, False), ("Say a number.", 0, False), ("Right!", 1, True))
    ]
    assert load_config("guessing").reward[0].path == "env"


def test_the_games_advice_finds_every_number_in_three_guesses():
    game = Guessing(advice=True)
    game.rng = random.Random(0)
    for hidden in range(1, 8):
        said, game._hidden, rewards = game.start(), hidden, []
        while said != "Right!" and len(rewards) < 3:
            said, reward, _ = game.step(said.rpartition("The middle is")[2])
            rewards.append(reward)
        assert rewards[-1] == 1


@pytest.mark.real_model
def test_the_real_model_calls_the_calculator(tmp_path):
    changes = ["run.steps=1", "data.generator.val_size=0", "data.rollout_batch_size=2", "rollout.group_size=4"]
    [line] = etude.train(load_config("calculator", [*changes, f"run.dir={tmp_path}"])).metrics
    assert line["tools/calls"] > 0 and line["trajectories"] == 1 and line["sampler/logprob_gap"] < 0.08
