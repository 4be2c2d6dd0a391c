"""Launcher for a vendored copy: `pip install --target APP/vendor .`, then copy this file into APP/."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.join(os.path.dirname(os.path.realpath(__file__)), "vendor"))
    import importlib

    # By name, because to a type checker `import wisp` here would mean this file.
    raise SystemExit(importlib.import_module("wisp.cli").main())
