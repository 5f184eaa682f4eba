"""Implements the `tool_call` reward."""

from contextlib import suppress
from typing import Any

from etude.chat.call_syntaxes import ToolCall, read_calls
from etude.chat.thoughts import split_thoughts
from etude.chat.tool_calls import as_message_field, find_calls
from etude.chat.tool_schemas import properties_by_name, tools_of
from etude.errors import UserError
from etude.types import Task


def tool_call(reply: str, task: Task, *, cut_off: bool = False) -> float:
    """1.0 if the reply makes just the calls in the answer, in any order. If the answer has none, it must make none."""
    answer, shown = (task.answer or "").strip(), properties_by_name(tools_of(task, ()))
    wanted = read_calls(answer, tagged=False) or find_calls(answer, shown)
    if any(call.malformed for call in wanted):
        raise UserError(f"The answer of {task.id or 'the task'} has a tool call that cannot be read: {answer[:80]!r}.")
    made = find_calls(reply, {*shown, *(call.name for call in wanted)})
    if cut_off or split_thoughts(reply).unfinished_at is not None or len(made) != len(wanted):
        return 0.0
    for gold in wanted:
        with suppress(StopIteration):
            made.remove(next(call for call in made if _is_same(call, gold, shown.get(gold.name, {}))))
    return float(not made)


def _is_same(call: ToolCall, gold: ToolCall, properties: dict[str, Any]) -> bool:
    """Compares two calls. Where the row has no schema for an argument, its gold value tells its type."""
    types = {name: {"type": "string"} if isinstance(value, str) else {} for name, value in gold.arguments.items()}
    schemas = properties | {name: schema for name, schema in types.items() if name not in properties}
    return as_message_field(call, schemas) == as_message_field(gold, schemas) and len(call.positional) <= len(schemas)
