"""The service manager that `wisp install` writes for. Callers use `manager`, whichever of the two it is."""

import sys

if sys.platform == "darwin":
    from wisp.system import launchd as manager
else:
    from wisp.system import systemd as manager

__all__ = ["NO_MANAGER", "manager"]

# What to do instead, on a system that has neither.
NO_MANAGER = (
    "Wisp installs no service on Windows. To start it when you log in, add a task in Task Scheduler "
    "that runs `wisp up`, or have your app start `wisp serve --sidecar`."
    if sys.platform == "win32"
    else None
)
