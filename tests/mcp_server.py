"""An MCP server for tests. With a port as its argument, it serves HTTP on loopback."""

import asyncio
import os
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("tests", log_level="ERROR")


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
async def misbehave(how: str) -> str:
    if how == "hang":
        await asyncio.sleep(999)
    return os.environ[how]


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
