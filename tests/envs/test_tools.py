import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import worlds

from etude import UserError
from etude.chat.tool_calls import ToolCall, find_calls
from etude.config.rollout import RolloutConfig
from etude.envs.session import EnvSetup
from etude.envs.tools import Tool

ADD = ToolCall("add", {"a": 2, "b": 3})
AS_JSON = '{"name": "add", "arguments": {"a": 2, "b": 3}}'


def tool_set(tools, timeout):
    return EnvSetup(RolloutConfig(tools=tools, turn_timeout=timeout)).tools


@pytest.fixture(scope="module")
def toolbox():
    return tool_set([f"{worlds.__file__}:{name}" for name in ("add", "shout", "roll", "misbehave", "meet")], timeout=60)


def test_a_schema_comes_from_the_signature_and_the_docstring():
    assert Tool(worlds.add).schema["function"] == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "required": ["a"],
            "properties": {
                "a": {"type": "integer", "description": "The first, which is needed."},
                "b": {"type": "integer", "default": 1, "description": "The second."},
            },
        },
    }


def takes_an_object(thing: ThreadPoolExecutor):
    return thing


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ([lambda x: x], "needs a type"),
        ([takes_an_object], "a type that JSON cannot hold"),
        (["calculater"], "Did you mean calculator"),
        ([worlds.add, worlds.add], "two tools are called add"),
    ],
)
def test_what_is_no_tool_is_refused(tools, said):
    with pytest.raises(UserError, match=said):
        tool_set(tools, timeout=60)


@pytest.mark.parametrize(
    "reply",
    [
        f"Let me see.\n<tool_call>\n{AS_JSON}\n</tool_call>",
        f"<think><tool_call>no</tool_call></think><tool_call>{AS_JSON}",
        "<tool_call>add(a=2, b=3)</tool_call>",
        '<tool_call>{"function": {"name": "add", "arguments": "{\\"a\\": 2, \\"b\\": 3}"}}</tool_call>',
        '<function=add>{"a": 2, "b": 3}</function>',
        AS_JSON.replace("arguments", "parameters"),
        f"[TOOL_CALLS] [{AS_JSON}]",
        f"```json\n{AS_JSON}\n```",
        "[add(a=2, b=3)]",
        "```tool_code\nadd(a=2, b=3)\n```",
    ],
)
def test_the_common_forms_of_a_call(reply):
    assert find_calls(reply, ["add"]) == [ADD]


def test_parameters_in_tags_are_text_until_their_types_are_known(toolbox):
    reply = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
    assert [outcome.text for outcome in toolbox.run(find_calls(reply * 2, ["add"]), 0)] == ["3", "3"]


@pytest.mark.parametrize("reply", ["It is 5.", "f(2)", '{"name": "Ada"}', "[1, 2]", "[]", "", "(" * 10**5, "\0"])
def test_an_answer_is_no_call(reply):
    assert find_calls(reply, ["add"]) == []


@pytest.mark.parametrize("inside", ["", '{"name": "add"', "add(a=open('f'))", "add(a=2 ** 99)", "add(**{'a': 1})"])
def test_anything_but_literals_is_malformed(inside):
    assert find_calls(f"<tool_call>{inside}</tool_call>", ["add"]) == [ToolCall(malformed=True)]


@pytest.mark.parametrize("reply", [AS_JSON[:-1], f"{AS_JSON}; {AS_JSON}", "[add(a=2"])
def test_a_broken_call_without_tags_is_malformed_too(reply):
    assert find_calls(reply, ["add"]) == [ToolCall(malformed=True)]


def test_only_an_argument_that_is_no_string_is_read_as_json():
    def both(text: str | None, numbers: list[int]):
        return text, numbers

    [call] = find_calls("<function=both><parameter=text>[1]</parameter><parameter=numbers>[1]</parameter>", [])
    assert Tool(both).bind(call) == {"text": "[1]", "numbers": [1]}


def test_more_calls_than_may_run_at_once_wait_their_turn(toolbox):
    turn = [ToolCall("add", {"a": number}) for number in range(16)]
    with ThreadPoolExecutor(10) as episodes:
        results = {tuple(one.text for one in own) for own in episodes.map(toolbox.run, [turn] * 10, range(10))}
    assert results == {tuple(map(str, range(1, 17)))}


@pytest.mark.thorough
def test_what_a_hung_call_started_is_killed_with_it(tmp_path):
    def start_a_sleeper():
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        (tmp_path / "pid").write_text(str(sleeper.pid))
        sleeper.wait()

    toolbox = tool_set([start_a_sleeper], timeout=2)
    assert toolbox.run([ToolCall("start_a_sleeper")], 0)[0].fault == "timed_out"
    with suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        assert not psutil.wait_procs([sleeper], 5)[1] or sleeper.status() == psutil.STATUS_ZOMBIE


def test_each_call_gets_its_result_or_its_fault_in_order(toolbox):
    calls = {
        "add('2', b=3)": ("5", None),
        "shout('é', 2)": ('{"said": "ÉÉ"}', None),
        "ad(1)": ("Did you mean add?", "unknown"),
        "add(a='x', c=1)": ("a: Input should be a valid integer", "bad_arguments"),
        "add(1, a=1)": ("add takes a, b", "bad_arguments"),
        "add(": ("not a well-formed call", "malformed"),
        "misbehave('raise')": ("ZeroDivisionError: division by zero", "raised"),
        "misbehave('exit')": ("SystemExit: 3", "raised"),
        "misbehave('crash')": ("it crashed", "crashed"),
    }
    outcomes = toolbox.run(find_calls("".join(f"<tool_call>{call}</tool_call>" for call in calls), []), 0)
    for outcome, (text, fault) in zip(outcomes, calls.values(), strict=True):
        assert text in outcome.text and outcome.fault == fault


def test_calls_of_one_turn_and_of_many_episodes_all_run_at_once(toolbox, tmp_path):
    turn = [ToolCall("meet", {"folder": str(tmp_path), "guests": 12})] * 3
    with ThreadPoolExecutor(4) as episodes:
        assert [one.text for own in episodes.map(toolbox.run, [turn] * 4, range(4)) for one in own] == ["met"] * 12


def test_a_call_that_hangs_is_killed_alone_and_a_dead_server_is_replaced():
    toolbox = tool_set([worlds.add, worlds.misbehave], timeout=2)
    assert [one.fault for one in toolbox.run([ToolCall("misbehave", {"how": "hang"}), ADD], 0)] == ["timed_out", None]
    assert toolbox.run([ToolCall("misbehave", {"how": "kill the server"})], 0)[0].fault == "crashed"
    assert toolbox.run([ADD], 0)[0].text == "5"


def test_a_tools_chance_comes_from_its_seed(toolbox):
    first, again, other = ([one.text for one in toolbox.run([ToolCall("roll")] * 2, seed)] for seed in (0, 0, 1))
    assert first == again and len({*first, *other}) == 4


def test_where_nothing_can_fork_each_call_loads_its_tool_again(tmp_path):
    (tmp_path / "no_fork.py").write_text(
        "import multiprocessing, os, sys\n"
        "if 'pytest' not in sys.modules:\n"
        "    multiprocessing.get_all_start_methods = lambda: ['spawn']\n"
        "LOADED_BY = os.getpid()\n"
        "def loaded_here():\n"
        "    return LOADED_BY == os.getpid()\n"
    )

    def twice(number: int):
        return 2 * number

    toolbox = tool_set([f"{tmp_path}/no_fork.py:loaded_here", twice], timeout=60)
    outcomes = toolbox.run([ToolCall("loaded_here"), ToolCall("twice", {"number": 4})], seed=0)
    assert [outcome.text for outcome in outcomes] == ["true", "8"]
