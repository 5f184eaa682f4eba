"""A secret in `kwargs` reaches the user's code, and no file or message."""

import pytest

import etude
from etude.chat.tool_calls import ToolCall
from etude.runs.folder import RunFolder

CODE = """
    import etude

    def reward(reply, task, api_key, client):
        if len(reply) > 1 and sum(map(ord, reply)) % 5 == 0:
            raise PermissionError(f"{api_key} and {client} are refused")
        return float(api_key.startswith("sk-hush") and client["headers"]["X-Token"].startswith("hush"))

    class Picky:
        def __init__(self, password):
            raise ValueError(f"{password} is too short")

    def returns_it(reply, task, password):
        return {"error": f"the server has refused the password {password}"}

    class Guarded(etude.Env):
        def __init__(self, password):
            self.password = password

        def step(self, reply):
            if sum(map(ord, reply)) % 3 == 0:
                raise etude.UserError(f"{self.password} is refused")
            return "", float(self.password.startswith("hush")), True

    def search() -> str:
        import os

        raise OSError(f"no access with {os.environ['SEARCH_API_KEY']}")
"""


def rewards_in(folder):
    return {episode["reward"] for episode in RunFolder(folder).episodes("episodes", 1)}


@pytest.mark.parametrize("in_process", [False, True])
def test_a_reward_gets_its_key_and_another_key_is_no_other_reward(in_process, runs, write, notes, leaks):
    def train(word, steps):
        kwargs = {"api_key": f"sk-hush-{word}-12345678", "client": {"headers": {"X-Token": f"hush{word}"}}}
        reward = {"path": f"{write(CODE)}:reward", "kwargs": kwargs, "in_process": in_process}
        return runs.train({"reward": reward, "run.steps": steps, "rollout.group_size": 16}).dir

    train("first", 1)
    folder = train("other", 2)
    assert rewards_in(folder) == {1, None} and "are refused" in notes.text
    assert leaks(folder, "hush-") == leaks(folder, "hushfirst") == leaks(folder, "hushother") == []
    assert "chang" not in notes.text


@pytest.mark.parametrize(("name", "said"), [("Picky", "is too short"), ("returns_it", "It returned")])
def test_an_error_that_stops_the_run_holds_no_secret(name, said, runs, write):
    with pytest.raises((etude.UserError, etude.RunError), match=said) as caught:
        runs.train({"reward": {"path": f"{write(CODE)}:{name}", "kwargs": {"password": "hushabye-hushabye"}}})
    assert "abye" not in str(caught.value)


def test_an_environment_gets_its_password(runs, write, notes, leaks):
    env = {"path": f"{write(CODE)}:Guarded", "kwargs": {"password": "hushabye"}}
    folder = runs.train({"rollout.env": env, "reward": "env", "run.steps": 1, "rollout.group_size": 16}).dir
    assert rewards_in(folder) == {1, None} and "*** is refused" in notes.text and leaks(folder, "hushabye") == []


def test_a_tools_error_shows_no_key_to_the_model(runs, write, leaks, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "hush-of-the-tool")
    monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: [ToolCall("search")])
    settings = {"rollout.tools": f"{write(CODE)}:search", "rollout.stop": list("0123456789abcdef"), "run.steps": 1}
    folder = runs.train(settings | {"rollout.max_turns": 2}).dir
    assert "no access with ***" in str(RunFolder(folder).episodes("episodes", 1)) and leaks(folder, "hush-of") == []
