import json

import pytest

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
