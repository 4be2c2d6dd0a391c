"""`wisp run`."""
