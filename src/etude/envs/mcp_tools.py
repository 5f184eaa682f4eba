"""Connects to an MCP server through the official SDK, and calls its tools from any thread."""

import asyncio
import json
import sys
import tempfile
import weakref
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

from etude.chat.tool_calls import ToolCall, as_message_field
from etude.chat.tool_schemas import properties_by_name, read_schemas
from etude.config.rollout import McpConfig
from etude.envs.server import Outcome
from etude.errors import UserError, require_extra
from etude.system.secrets import revealed, scrubbed

_START_SECONDS = 60


class McpServer:
    """Holds one session, which all episodes share."""

    def __init__(self, config: McpConfig, timeout: float) -> None:
        require_extra("mcp", "mcp", "An MCP server in rollout.tools")
        from anyio.from_thread import start_blocking_portal

        self._config, self._timeout = config, timeout
        self._name = scrubbed(str(config.url or " ".join(map(str, config.command))))
        self._stack = ExitStack()
        self.close = weakref.finalize(self, _close, self._stack)
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._log = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        try:
            self._client = self._stack.enter_context(
                self._portal.wrap_async_context_manager(_Session(config, self._log))
            )
            self.schemas = read_schemas(self._portal.call(_list_tools, self._client))
        except Exception as error:  # the SDK, its transports and the server each have their own kinds
            said = self._log.seek(0) or self._log.read()[-1000:]
            self.close()
            raise UserError(
                scrubbed(f"rollout.tools: the MCP server {self._name} failed: {_cause(error)}\n{said}")
            ) from None
        self._properties = properties_by_name(self.schemas)

    def call(self, call: ToolCall) -> Future[Outcome]:
        arguments = as_message_field(call, self._properties[call.name])["function"]["arguments"]
        return self._portal.start_task_soon(_call, self._client, call.name, arguments, self._timeout)


def _close(stack: ExitStack) -> None:
    with suppress(Exception):  # a session whose server has gone raises that error again as it closes
        stack.close()


class _Session:
    def __init__(self, config: McpConfig, log: Any) -> None:
        self._config, self._log, self._stack = config, log, AsyncExitStack()

    async def __aenter__(self) -> Any:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        config = self._config
        transport: Any
        async with AsyncExitStack() as stack:
            if config.url:
                http = httpx2.AsyncClient(
                    headers=revealed(config.headers), timeout=httpx2.Timeout(_START_SECONDS, read=None)
                )
                transport = streamable_http_client(
                    revealed(config.url), http_client=await stack.enter_async_context(http)
                )
            else:
                program, *arguments = map(str, revealed(config.command))
                program = sys.executable if program in ("python", "python3") else program
                variables = {name: str(value) for name, value in revealed(config.env).items()}
                transport = stdio_client(
                    StdioServerParameters(command=program, args=arguments, env=variables), self._log
                )
            client = await stack.enter_async_context(Client(transport, read_timeout_seconds=_START_SECONDS))
            self._stack = stack.pop_all()
        return client

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()


async def _list_tools(client: Any) -> list[dict[str, Any]]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [
        {"name": tool.name, "description": tool.description or "", "parameters": _without_titles(tool.input_schema)}
        for page in pages
        for tool in page.tools
    ]


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """Removes the titles that servers make from names, which would only lengthen the prompt."""

    def untitled(one: Any) -> Any:
        return {key: value for key, value in one.items() if key != "title"} if isinstance(one, dict) else {}

    return dict(untitled(schema)) | {
        "properties": {k: untitled(one) for k, one in schema.get("properties", {}).items()}
    }


async def _call(client: Any, name: str, arguments: dict[str, Any], timeout: float) -> Outcome:
    try:
        async with asyncio.timeout(timeout):
            result = await client.call_tool(name, arguments, read_timeout_seconds=2 * timeout)
    except TimeoutError:
        return Outcome("it took too long", "timed_out")
    except Exception as error:
        return Outcome(scrubbed(_cause(error)), "crashed", scrubbed(_cause(error)))
    texts = [part.text if part.type == "text" else f"[{part.type}]" for part in result.content]
    text = "\n".join(texts) or json.dumps(result.structured_content, ensure_ascii=False)
    return Outcome(scrubbed(text), "raised", scrubbed(text)) if result.is_error else Outcome(text)


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or type(error).__name__
