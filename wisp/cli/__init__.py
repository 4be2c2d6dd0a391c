"""The `wisp` command. `wisp.cli:main` is its entry point, which launchers name."""

from wisp.cli.main import main

__all__ = ["main"]
