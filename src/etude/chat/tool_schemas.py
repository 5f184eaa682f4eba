"""Reads descriptions of tools into the form that chat templates take, which is that of OpenAI's API."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from etude.system.literals import unpack
from etude.types import Task

Schema: TypeAlias = dict[str, Any]

_EXAMPLE = '[{"name": "add", "description": "...", "parameters": {"type": "object", "properties": {...}}}]'


def read_schemas(value: Any) -> list[Schema]:
    """Reads one JSON schema or a list of them, or text that spells either. Raises `ValueError` for anything else."""
    value = unpack(value)
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return []
    return [_schema(unpack(one)) for one in (value if isinstance(value, list) else [value])]


def tools_of(task: Task, for_every_task: Sequence[Schema]) -> list[Schema]:
    """Returns the tools that a task is shown: those in its `tools` column, and then the run's."""
    column = next((value for name, value in task.extra.items() if name.strip().lower() == "tools"), None)
    own = read_schemas(column)
    return [*own, *(tool for tool in for_every_task if tool["function"]["name"] not in properties_by_name(own))]


def properties_by_name(tools: Sequence[Schema]) -> dict[str, dict[str, Any]]:
    """Maps each tool's name to the schemas of its parameters."""
    return {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}


def _schema(given: Any) -> Schema:
    function = _without_nulls(given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not re.fullmatch(r"[\w.-]+", str(function.get("name", ""))):
        raise ValueError(f"tools should be JSON schemas like {_EXAMPLE}, but one is {str(given)[:60]!r}")
    parameters = unpack(function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {})
    if isinstance(parameters, dict) and all(isinstance(one, dict) for one in parameters.values()):
        # xLAM and others list the parameters with no object around them.
        parameters = {"type": "object"} | (parameters if "properties" in parameters else {"properties": parameters})
    properties = parameters.get("properties", {}) if isinstance(parameters, dict) else None
    if not isinstance(properties, dict) or not all(isinstance(one, dict) for one in properties.values()):
        raise ValueError(f"the parameters of the tool {function['name']} are not a JSON schema like {_EXAMPLE}")
    kept = {key: value for key, value in function.items() if key not in ("type", "input_schema", "inputSchema")}
    whole = {"description": function.get("description", ""), "parameters": parameters | {"properties": properties}}
    return {"type": "function", "function": kept | whole}


def _without_nulls(value: Any) -> Any:
    """Removes the keys that Parquet fills with nulls, because another tool has them."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
