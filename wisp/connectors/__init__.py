"""Connectors: MCP servers whose tools the agent may be given."""
