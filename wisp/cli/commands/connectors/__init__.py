"""`wisp connectors`."""
