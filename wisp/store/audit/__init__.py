"""The audit: a hash chain with one row for each tool call."""
