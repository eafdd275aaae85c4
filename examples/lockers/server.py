"""The same tool, as an MCP server on stdio."""

from mcp.server import MCPServer
from tools import locker

server = MCPServer("lockers", log_level="WARNING")
server.add_tool(locker)
server.run()
