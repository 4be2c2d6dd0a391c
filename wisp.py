"""Launcher for a vendored copy: `pip install --target APP/vendor .`, then copy this file into APP/."""

import sys

if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this file's folder, where an agent may have written

import importlib
import os

if __name__ == "__main__":
    if sys.hexversion < 0x030B0000:
        sys.exit("wisp: Python 3.11 or later is needed")
    here = os.path.dirname(os.path.realpath(__file__))
    vendor = os.path.join(here, "vendor")
    # In a checkout the package lies beside this file.
    folders = [folder for folder in (vendor, here) if os.path.isdir(os.path.join(folder, "wisp", "cli"))]
    if not folders:
        sys.exit(f"wisp: there is no copy of Wisp in {vendor}")
    sys.path.insert(0, folders[0])
    try:
        # By name, because to a type checker `import wisp` here would mean this file.
        sys.exit(importlib.import_module("wisp.cli").main())
    except ModuleNotFoundError as error:
        sys.exit(f"wisp: {error.name} is missing: was {vendor} made for this Python and this platform?")
