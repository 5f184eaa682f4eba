"""Reads the text of tool calls, with one function for each syntax. Only literals are read, and nothing is run."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from etude.system.literals import unpack

_NAME = r"[\w.-]+"
_LONGEST_EXPRESSION = 1 << 16
_NOT_A_CALL = (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: tuple[Any, ...] = ()
    malformed: bool = False


def read_calls(text: str, *, tagged: bool = True) -> list[ToolCall]:
    """Parses text that consists only of tool calls, and returns an empty list for any other text.

    Text that was not `tagged` as a call may be an answer, so only JSON and Python count for it.
    """
    for syntax in _SYNTAXES if tagged else (_json, _python):
        try:
            if calls := syntax(text):
                return [ToolCall(*with_whole_characters((one.name, one.arguments, one.positional))) for one in calls]
        except _NOT_A_CALL:
            continue
    return []


def with_whole_characters(value: Any) -> Any:
    """Repairs the texts in a value, since an escape such as `\\ud83d` spells half a character.

    Two halves that belong together are joined, and a lone one is replaced.
    """
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {with_whole_characters(key): with_whole_characters(inner) for key, inner in value.items()}
    return type(value)(map(with_whole_characters, value)) if isinstance(value, list | tuple | set) else value


def _json(text: str) -> list[ToolCall]:
    """Reads `{"name": "add", "arguments": {"a": 1}}` or a list of those, as Qwen, Llama and Phi write."""
    value = unpack(text)
    return list(map(call_from_json, value if isinstance(value, list) else [value]))


def call_from_json(value: Any) -> ToolCall:
    value = value.get("function", value)
    key = next((key for key in ("arguments", "parameters", "args") if key in value), "arguments")
    return _call(value["name"], unpack(value[key]))


def _name_then_json(text: str) -> list[ToolCall]:
    """Reads `add[ARGS]{"a": 1}` as Mistral writes, and the same with DeepSeek's separator."""
    separator = "<｜tool▁sep｜>"
    pattern = (
        rf"(?:function{separator})?({_NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|{separator}|\s*```json)\s*(\{{.*\}})[`\s]*"
    )
    return [_call(found[1], unpack(found[2]))] if (found := re.fullmatch(pattern, text, re.DOTALL)) else []


def _function_tags(text: str) -> list[ToolCall]:
    """Reads `<function=add><parameter=a>1</parameter></function>`, as Qwen Coder and Qwen 3.5 write."""
    if not (found := re.fullmatch(rf"<function=({_NAME})>(.*?)(?:</function>)?", text, re.DOTALL)):
        return []
    named = dict(re.findall(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", found[2], re.DOTALL))
    return [_call(found[1], named or unpack(found[2].strip() or "{}"))]


def _invoke_tags(text: str) -> list[ToolCall]:
    """Reads `<invoke name="add"><parameter name="a">1</parameter></invoke>`, with any prefix on the tags' names."""
    parameter = r'<[^<>]*parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>'
    calls = re.findall(rf'<[^<>]*invoke name="({_NAME})">(.*?)</[^<>]*invoke>', text, re.DOTALL)
    return [_call(name, dict(re.findall(parameter, body, re.DOTALL))) for name, body in calls]


def _key_and_value_tags(text: str) -> list[ToolCall]:
    """Reads `add<arg_key>a</arg_key><arg_value>1</arg_value>`, as GLM writes."""
    pair = re.compile(r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
    name = pair.sub("", text).strip()
    return [_call(name, dict(pair.findall(text)))] if re.fullmatch(_NAME, name) else []


def _gemma(text: str) -> list[ToolCall]:
    """Reads `call:add{a:1,b:<|"|>text<|"|>}`, which is JSON with bare keys and a token for a quotation mark."""
    if not (found := re.fullmatch(rf"call:({_NAME})(\{{.*\}})", text, re.DOTALL)):
        return []
    pieces = found[2].split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[0::2] = [
        re.sub(r"\bNone\b(?!\")", "null", re.sub(r'([{,])\s*([^{}\[\],:"\s][^{}\[\],:"]*):', r'\1"\2":', piece))
        for piece in pieces[0::2]
    ]
    return [_call(found[1], json.loads("".join(pieces)))]


def _python(text: str) -> list[ToolCall]:
    """Reads `add(a=1)`, or several in a list or on lines of their own, as LFM2 and OLMo write."""
    names: dict[str, str] = {}

    def made_valid(found: re.Match[str]) -> str:  # a name may be `from` or `get-time`, and a string may span lines
        return names.setdefault(found[1], f"_{len(names)}") if found[1] else found[0].replace("\n", "\\n")

    string_or_name = rf"""(?s)"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|(?<![\w.-])({_NAME}+)(?=\s*[=(])"""
    with warnings.catch_warnings(action="ignore"):
        lines: Any = ast.parse(re.sub(string_or_name, made_valid, text[:_LONGEST_EXPRESSION])).body
    real = {stand_in: name for name, stand_in in names.items()}
    nodes: Any = [
        node for line in lines for node in (line.value.elts if isinstance(line.value, ast.List) else [line.value])
    ]
    return [
        ToolCall(
            real[node.func.id],
            {real[one.arg]: literal(one.value) for one in node.keywords},
            tuple(map(literal, node.args)),
        )
        for node in nodes
    ]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def literal(source: ast.expr | str) -> Any:
    """Returns the value of a Python literal, in which JSON's true, false and null may stand too."""
    node = ast.parse(source, mode="eval").body if isinstance(source, str) else source
    return ast.literal_eval(_JsonNames().visit(node))


def _call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError
    return ToolCall(name, arguments)


_SYNTAXES: tuple[Callable[[str], list[ToolCall]], ...] = (
    _json,
    _function_tags,
    _name_then_json,
    _gemma,
    _key_and_value_tags,
    _invoke_tags,
    _python,
)
