"""Reads and writes YAML so that `1e-5` is a number, `007` and `no` are text, and a repeated key is an error."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from etude.errors import UserError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000  # with aliases expanded

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9](_?[0-9]){0,99})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either this loader or a YAML 1.1 one would read as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if "\x85" in text else None  # in any other style it is read back as a line break
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML text, or raises `UserError`. `source` names the text in error messages."""
    try:
        if len(text) > MAX_CHARACTERS:
            raise yaml.YAMLError(f"it is longer than {MAX_CHARACTERS:,} characters")
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        hint += " It holds no-break spaces, as text from a web page does: retype them." * ("\xa0" in text)
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{source}{line}: not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not usable as YAML: {error}.") from None


def parse_value(text: str, source: str) -> Any:
    """Parses the value in `key=value`. Unquoted text stays as typed, including colons and hashes."""
    structured = text.startswith(("[", "{")) or (len(text) > 1 and text[0] == text[-1] and text[0] in "'\"")
    scalar = any(re.fullmatch(pattern, text) for tag, pattern in _SCALARS.items() if tag != "merge")
    return parse_yaml(text, source) if structured or scalar else text


def value_as_text(value: Any) -> str:
    """Returns one line of text that `parse_value` reads back as `value`."""
    if isinstance(value, str) and value.isprintable() and value == value.strip():
        with suppress(UserError):
            if parse_value(value, "") == value:
                return value
    return json.dumps(value, ensure_ascii=False)


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_tree(root: yaml.Node) -> None:
    """Refuses repeated keys, and aliases that form a cycle or expand too far, before any value is built."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.YAMLError(f"with its aliases it holds over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
                if key.value in lines:
                    problem = f"the key {key.value} is already on line {lines[key.value]}. Keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
                pending.append((child, depth + 1))
