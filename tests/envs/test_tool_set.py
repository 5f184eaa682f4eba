"""Tools from MCP servers, and tools with state."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from etude.chat.tool_calls import ToolCall
from etude.config.rollout import RolloutConfig
from etude.envs.tool_set import ToolSet
from etude.errors import UserError
from etude.runs.folder import RunFolder

SERVER = str(Path(__file__).parents[1] / "mcp_server.py")
KEY = "sk-q8Zr41xWm0Lp7Tt2Vb"


def outcomes(tools, *calls):
    return [(one.text, one.fault) for one in tools.run(calls, 0)]


@pytest.mark.thorough
def test_an_mcp_server_over_stdio(monkeypatch):
    monkeypatch.setenv("OWN", "not for the server")
    server = {"command": ["python", SERVER], "env": {"API_KEY": KEY}}
    config = RolloutConfig(tools=[{"mcp": server}], turn_timeout=3)
    tools = ToolSet(config)
    parameters = {"a": {"type": "integer"}, "b": {"default": 1, "type": "integer"}}
    assert (
        tools.names == ["add", "misbehave"] and tools.schemas[0]["function"]["parameters"]["properties"] == parameters
    )
    calls = [
        ToolCall("add", {"b": "3"}, (2,)),
        ToolCall("add"),
        *(ToolCall("misbehave", {"how": how}) for how in ("API_KEY", "OWN", "hang")),
    ]
    found = outcomes(tools, *calls)
    assert [fault for _, fault in found] == [None, "raised", None, "raised", "timed_out"]
    assert (found[0][0], found[2][0]) == ("5", KEY)


@pytest.mark.thorough
def test_an_mcp_server_over_http():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert server.poll() is None
                time.sleep(0.1)
            tools = ToolSet(RolloutConfig(tools=[{"mcp": {"url": f"http://127.0.0.1:{port}/mcp"}}]))
            assert outcomes(tools, ToolCall("add", {"a": 2})) == [("3", None)]
        finally:
            server.kill()
    assert outcomes(tools, ToolCall("add", {"a": 2}))[0][1] == "crashed"


def test_a_command_may_be_one_text_and_a_misspelt_key_is_refused(runs):
    (server,) = runs.config({"rollout.tools": {"mcp": {"command": "npx 'my server'"}}}).rollout.tools
    assert server.mcp.command == ("npx", "my server")
    with pytest.raises(UserError, match="mcp takes a command"):
        runs.config({"rollout.tools": {"mcp": {"comand": ["npx"]}}})


def test_a_server_that_fails_to_start_is_quoted():
    with pytest.raises(UserError, match=r"(?s)MCP server python -c.*failed.*no database"):
        ToolSet(RolloutConfig(tools=[{"mcp": {"command": ["python", "-c", "exit('no ' + 'database')"]}}]))


@pytest.mark.thorough
def test_a_run_with_an_mcp_server_keeps_its_key_and_resumes(runs, command, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", KEY)
    monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: [ToolCall("add", {"a": 2})])
    tools = [{"mcp": {"command": ["python", SERVER], "env": {"API_KEY": KEY}}}]
    run = runs.train({"rollout.tools": tools, "rollout.max_new_tokens": 30, "run.steps": 1, "data.val_files": None})
    results = {
        m["content"]
        for one in RunFolder(run.dir).episodes("episodes", 1)
        for m in one["messages"]
        if m["role"] == "tool"
    }
    assert results == {"3"} and KEY not in (run.dir / "config.yaml").read_text()
    assert command("train", run.dir, "run.steps=2")[0] == 0


def test_each_episode_has_its_own_object_of_a_class(runs, monkeypatch):
    closed = []

    class Tally:
        def __init__(self, task):
            self._total = int(task.answer)

        async def add(self, amount: int) -> int:
            """Adds to the total."""
            self._total += amount
            return self._total

        def close(self):
            closed.append(self)

    calls = [ToolCall("add", {"amount": "10"}), ToolCall("add", {"amount": "x"})]
    monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: calls)
    changes = {"rollout.tools": Tally, "rollout.max_new_tokens": 60, "run.steps": 1, "data.val_files": None}
    episodes = RunFolder(runs.train(changes).dir).episodes("episodes", 1)
    totals = [[m["content"] for m in one["messages"] if m["role"] == "tool"][::2] for one in episodes]
    for one, own in zip(episodes, totals, strict=True):
        assert own == [str(int(one["answer"]) + 10 * count) for count in range(1, len(own) + 1)]
    assert max(map(len, totals)) > 1 and len(closed) == 8
