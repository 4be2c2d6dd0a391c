"""Checked output: what a Run with an `outputSchema` needs."""
