"""An MCP server with one tool.

pip install mcp
etude train calculator 'rollout.tools=[{mcp: {command: [python, examples/agents/calculator_server.py]}}]'
"""

from mcp.server.mcpserver import MCPServer
from safe_arithmetic import calculator

server = MCPServer("calculator")
server.add_tool(calculator)

if __name__ == "__main__":
    server.run()
