"""Gathers a run's tools, which may be functions, the methods of classes, or those of MCP servers."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

from etude.chat.tool_calls import ToolCall
from etude.chat.tool_schemas import Schema, read_schemas
from etude.config.rollout import McpTools, RolloutConfig
from etude.envs.mcp_tools import McpServer
from etude.envs.server import Outcome
from etude.envs.toolbox import Toolbox
from etude.envs.tools import Tool, find_tool
from etude.errors import UserError, did_you_mean
from etude.system.secrets import scrubbed
from etude.system.seeds import derive_seed
from etude.system.user_code import user_traceback
from etude.types import Task

MOST_CALLS = 16


class ToolSet:
    def __init__(self, config: RolloutConfig) -> None:
        self._timeout = config.turn_timeout
        self._functions: list[str | Callable[..., Any]] = []
        self._methods: dict[str, tuple[type, Tool]] = {}
        self._servers: dict[str, McpServer] = {}
        self.schemas: list[Schema] = []
        self.names: list[str] = []
        """These are the tools that can be run. The others are only schemas."""
        for source in config.tools:
            if isinstance(source, dict):
                try:
                    self.schemas += read_schemas(source)
                except ValueError as error:
                    raise UserError(f"rollout.tools: {error}.") from None
            else:
                self.schemas += (added := self._add(source))
                self.names += [schema["function"]["name"] for schema in added]
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"rollout.tools: two tools are called {twice}. Rename one.")

    def _add(self, source: str | Callable[..., Any] | McpTools) -> list[Schema]:
        if isinstance(source, McpTools):
            server = McpServer(source.mcp, self._timeout)
            self._servers |= {schema["function"]["name"]: server for schema in server.schemas}
            return server.schemas
        if not inspect.isclass(found := find_tool(source)):
            self._functions.append(source)
            return [Tool(source).schema]
        public = (name for name in dir(found) if not name.startswith("_") and name != "close")
        methods = [name for name in public if inspect.isfunction(inspect.getattr_static(found, name))]
        if not methods:
            raise UserError(f"rollout.tools: the class {found.__name__} has no public method to serve as a tool.")
        self._methods |= {name: (found, Tool(partial(getattr(found, name), None))) for name in methods}
        return [self._methods[name][1].schema for name in methods]

    @cached_property
    def toolbox(self) -> Toolbox | None:
        """Starts the process that runs the plain functions, if there are any."""
        return Toolbox(self._functions, self._timeout) if self._functions else None

    def new_objects(self, task: Task) -> dict[type, Any]:
        """Makes an episode's own object of each class. A constructor that has a `task` parameter is given the task."""
        classes = dict.fromkeys(owner for owner, _ in self._methods.values())
        return {
            kind: kind(**{"task": task} if "task" in inspect.signature(kind).parameters else {}) for kind in classes
        }

    def uses_objects(self, calls: Sequence[ToolCall]) -> bool:
        return any(call.name in self._methods for call in calls)

    def run(
        self,
        calls: Sequence[ToolCall],
        seed: int,
        objects: Mapping[type, Any] = {},
        finished: Callable[[Any], Any] = lambda result: result,
    ) -> list[Outcome]:
        """Runs the calls and returns their outcomes in order. Methods run one by one, and the rest at once.

        `finished` awaits a result if it is a coroutine.
        """

        def begin(index: int, call: ToolCall) -> Outcome | Future[Outcome]:
            if call.malformed:
                return Outcome("this is not a well-formed call", "malformed")
            if call.name not in self.names:
                return Outcome(f"there is no tool {call.name}. {did_you_mean(call.name, self.names)}", "unknown")
            if call.name in self._methods:
                owner, tool = self._methods[call.name]
                return _call_method(getattr(objects[owner], call.name), tool, call, finished)
            if call.name in self._servers:
                return self._servers[call.name].call(call)
            assert self.toolbox is not None
            return self.toolbox.begin(call, derive_seed(seed, index))

        started = [begin(index, call) for index, call in enumerate(calls[:MOST_CALLS])]
        excess = [Outcome(f"only {MOST_CALLS} calls are made in a turn", "malformed")] * (len(calls) > MOST_CALLS)
        return [one if isinstance(one, Outcome) else one.result() for one in started] + excess


def _call_method(method: Callable[..., Any], tool: Tool, call: ToolCall, finished: Callable[[Any], Any]) -> Outcome:
    try:
        arguments = tool.bind(call)
    except ValueError as error:
        return Outcome(scrubbed(str(error)), "bad_arguments")
    try:
        result = finished(method(**arguments))
    except Exception as error:
        return Outcome(scrubbed(f"{type(error).__name__}: {error}"), "raised", user_traceback(error))
    return Outcome(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))
