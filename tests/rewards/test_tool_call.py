import json

import pytest

from etude.data.formats.conversion import convert
from etude.data.formats.layouts import Layout
from etude.data.rows import Findings, Row
from etude.errors import UserError
from etude.rewards.tool_call import tool_call
from etude.types import Task

GOLD = [{"name": "f", "arguments": {"n": 1, "code": "7"}}, {"name": "g", "arguments": {}}]
G = "<tool_call>g()</tool_call>"


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (f'{G}<tool_call>f(code="7", n=1)</tool_call>', 1),
        (
            f"<tool_call><function=f><parameter=n>1</parameter><parameter=code>7</parameter></function></tool_call>{G}",
            1,
        ),
        (f"{G}<tool_call>f(n=1, code=7)</tool_call>", 0),
        (f'{G}<tool_call>f(1, "7", 3)</tool_call>', 0),
        (G + G, 0),
        (G, 0),
        (f'<think>{G}<tool_call>f(code="7", n=1)</tool_call>', 0),
    ],
)
def test_the_calls_must_be_the_answers_own(reply, score):
    assert tool_call(reply, Task("?", json.dumps(GOLD))) == score


def test_where_the_answer_is_text_no_call_is_right():
    assert [tool_call(reply, Task("?", "I cannot do that.")) for reply in ("No.", G)] == [1, 0]


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "I will look.", "tool_calls": [{"name": "g", "arguments": {}}]},
        {"content": None, "tool_calls": [{"name": "g"}]},
        {"content": None, "tool_calls": [{"function": {"name": "g", "arguments": ""}}]},
        {"content": '<think>Hm.</think><tool_call>{"name": "g", "arguments": {}}</tool_call>'},
    ],
)
def test_a_rows_call_is_the_answer_however_its_turn_is_written(turn):
    row = Row({"messages": [{"role": "user", "content": "?"}, {"role": "assistant", **turn}]}, "1", "line 1")
    task = convert(row, Layout("messages", "messages", None), "row 1", Findings())
    assert [tool_call(reply, task) for reply in ("No.", G)] == [0, 1]


def test_an_answer_with_a_broken_call_is_an_error():
    with pytest.raises(UserError, match="cannot be read"):
        tool_call("No.", Task("?", "<tool_call>{g</tool_call>"))
