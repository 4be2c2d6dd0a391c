"""The Wisp Runtime. Its HTTP API, CLI and config are public; these modules are internal."""

import os

PACKAGE_DIR = os.path.dirname(os.path.abspath(__file__))

with open(os.path.join(PACKAGE_DIR, "VERSION"), encoding="ascii") as _file:
    __version__ = _file.read().strip()
