"""An MCP server through which another agent hands Wisp a task. It uses the HTTP API alone."""
