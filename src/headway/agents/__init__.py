"""Episodes with turns: tools, MCP servers, environments and the user's own agent."""
