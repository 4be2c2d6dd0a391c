"""The commands that act on this machine: its home, its config, and the Runtime's process."""
