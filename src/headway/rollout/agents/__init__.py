"""Episodes with turns: tools, environments, MCP servers and the user's own agent."""
