"""The Wisp Runtime. Its HTTP API, CLI, config and `wisp.client` are public; the rest is internal."""

import os

PACKAGE_DIR = os.path.dirname(os.path.abspath(__file__))

with open(os.path.join(PACKAGE_DIR, "VERSION"), encoding="ascii") as _file:
    __version__ = _file.read().strip()
