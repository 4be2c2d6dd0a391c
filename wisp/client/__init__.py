"""The HTTP client of every adapter. It uses the standard library alone."""
