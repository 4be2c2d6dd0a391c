"""The launchd agent that keeps a Runtime running on macOS: its property list, and the calls to `launchctl`.

It has the same interface as systemd.py. launchd reads the list when it loads the agent, as at each login.
"""

import os
import plistlib
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from wisp.failures import ConfigError
from wisp.system import disk

assert sys.platform != "win32"

NAME = "launchd"
LABEL = "wisp.runtime"
_FILE = f"~/Library/LaunchAgents/{LABEL}.plist"
_DOMAIN = f"gui/{os.getuid()}"
_SERVICE = f"{_DOMAIN}/{LABEL}"

# What the CLI tells the user to type.
ENABLE_COMMAND = f"launchctl enable {_SERVICE}"
START_COMMAND = f"launchctl bootstrap {_DOMAIN} {_FILE}"
ENABLE_NOW_COMMAND = f"{ENABLE_COMMAND} && {START_COMMAND}"
EDIT_COMMAND = "launchctl setenv NAME VALUE"
LOG_COMMAND = f"launchctl print {_SERVICE}"
LINGER_COMMAND = None  # an agent always ends with the login
KEEPS_LOG = False

# launchd restarts an agent after every failure, and cannot be told that exit 78, a bad config, is final. So a
# trial start comes first, and turns that code into a success. With `exec`, SIGTERM reaches the Runtime.
_START = '/bin/sh "$@" --check; [ $? = 78 ] || exec /bin/sh "$@"'

_POLL_SECONDS = 0.1
_UNLOAD_MARGIN_SECONDS = 30


class Unit:
    """The agent's property list, which need not exist."""

    def __init__(self) -> None:
        self.path = Path(_FILE).expanduser()

    def write(self, script: Path, arguments: Sequence[str], stop_seconds: int) -> None:
        agent = {
            "Label": LABEL,
            "ProgramArguments": ["/bin/sh", "-c", _START, LABEL, str(script), *arguments],
            "WorkingDirectory": "/",
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},  # so that `wisp stop` stops it
            "ExitTimeOut": stop_seconds,
        }
        try:
            text = plistlib.dumps(agent).decode()
        except ValueError:
            raise ConfigError("launchd takes only paths in UTF-8, without control characters") from None
        disk.make_folder(str(self.path.parent))
        disk.write_private(str(self.path), text, mode=0o644)

    def remove(self) -> None:
        """Stop the service and delete its file. The file goes even if launchd does not answer."""
        _unload()
        self.path.unlink()

    def starts(self, script: Path) -> bool:
        """Whether the list exists and runs `script`."""
        return str(script) in self._read().get("ProgramArguments", ())

    def stop_seconds(self) -> int:
        """How long launchd waits after SIGTERM before it kills the service, or 0 if the list does not say."""
        return int(self._read().get("ExitTimeOut", 0))

    def _read(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError, ExpatError):
            return dict(plistlib.loads(self.path.read_bytes()))
        return {}


def enable() -> bool:
    return _launchctl("enable", _SERVICE) is not None


def restart() -> bool:
    """Returns when the old Runtime has drained and the new process exists, which is before it listens."""
    _unload()
    loaded = _launchctl("bootstrap", _DOMAIN, str(Unit().path)) is not None
    return loaded and _launchctl("kickstart", _SERVICE) is not None


start = restart  # an agent that is still loaded would go by its old list


def is_enabled() -> bool:
    overrides = _launchctl("print-disabled", _DOMAIN)
    return overrides is not None and not re.search(rf'"{LABEL}" => (disabled|true)', overrides)


def is_active() -> bool:
    return bool(re.search(r"(?m)^\s*pid = [0-9]", _launchctl("print", _SERVICE) or ""))


def lingers() -> bool:
    return False


def _unload() -> None:
    """`bootout` sends SIGTERM, and may return before the drain is over."""
    deadline = time.monotonic() + Unit().stop_seconds() + _UNLOAD_MARGIN_SECONDS
    _launchctl("bootout", _SERVICE)
    while _launchctl("print", _SERVICE) is not None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _launchctl(*arguments: str) -> str | None:
    """The command's output, or None if it failed."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["launchctl", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return done.stdout.decode(errors="replace")
    return None
