"""The systemd user service that keeps a Runtime running: its unit file, and the calls to `systemctl`."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wisp.system import disk, user

NAME = "systemd"
UNIT_NAME = "wisp.service"

# What the CLI tells the user to type.
ENABLE_COMMAND = "systemctl --user daemon-reload && systemctl --user enable wisp"
ENABLE_NOW_COMMAND = "systemctl --user enable --now wisp"
START_COMMAND = "systemctl --user start wisp"
EDIT_COMMAND = "systemctl --user edit wisp"
LOG_COMMAND = "journalctl --user -u wisp"
LINGER_COMMAND = "loginctl enable-linger"
KEEPS_LOG = True  # of what the service writes on stderr

_ESCAPES = {"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"}
_TEMPLATE = """\
# Written by `wisp install`, which rewrites it. Add to it with `systemctl --user edit wisp`.
[Unit]
Description=Wisp Runtime
# Never give up: exit 75 means a full disk, which may take days to get room again.
StartLimitIntervalSec=0

[Service]
Type=exec
# systemd refuses a program with a quote in its path, but not an argument.
ExecStart=/bin/sh {arguments}
WorkingDirectory=/
SyslogIdentifier=wisp
Restart=on-failure
RestartSec=2
# A bad config stays bad.
RestartPreventExitStatus=78
# SIGTERM goes to the Runtime alone, so that its Connectors live through the drain.
KillMode=mixed
TimeoutStopSec={stop_seconds}
# A tool that runs out of memory must not take the Runtime with it.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


class Unit:
    """The unit file under the user's config folder, which need not exist."""

    def __init__(self) -> None:
        import platformdirs  # here, since client commands import this file

        self.path = platformdirs.user_config_path().absolute() / "systemd" / "user" / UNIT_NAME

    def write(self, script: Path, arguments: Sequence[str], stop_seconds: int) -> None:
        command = " ".join(map(_quote, [str(script), *arguments]))
        disk.make_folder(str(self.path.parent))
        text = _TEMPLATE.format(arguments=command, stop_seconds=stop_seconds)
        disk.write_private(str(self.path), text, mode=0o644)

    def remove(self) -> None:
        """Stop the service and delete its files. The files go even if systemd does not answer."""
        stopped = _systemctl("disable", "--now", UNIT_NAME)
        (self.path.parent / "default.target.wants" / UNIT_NAME).unlink(missing_ok=True)
        self.path.unlink()
        if stopped:
            _systemctl("daemon-reload")

    def starts(self, script: Path) -> bool:
        """Whether the unit exists and runs `script`."""
        return f"ExecStart=/bin/sh {_quote(str(script))} " in self._read()

    def stop_seconds(self) -> int:
        """How long systemd waits after SIGTERM before it kills the service, or 0 if the unit does not say."""
        found = re.search(r"^TimeoutStopSec=([0-9]+)$", self._read(), re.MULTILINE)
        return int(found[1]) if found else 0

    def _read(self) -> str:
        with suppress(FileNotFoundError):
            return self.path.read_text("utf-8", "replace")
        return ""


def enable() -> bool:
    return _systemctl("daemon-reload") and _systemctl("enable", UNIT_NAME)


def start() -> bool:
    return _systemctl("start", UNIT_NAME)


def restart() -> bool:
    """Returns when the old Runtime has drained and the new process exists, which is before it listens."""
    return _systemctl("restart", UNIT_NAME)


def is_enabled() -> bool:
    return _systemctl("is-enabled", UNIT_NAME)


def is_active() -> bool:
    return _systemctl("is-active", UNIT_NAME)


def lingers() -> bool:
    """Whether the user's services run while they are logged out."""
    return bool(name := user.name()) and os.path.exists(f"/var/lib/systemd/linger/{name}")


def _systemctl(*arguments: str) -> bool:
    """Whether the command succeeded. False also if there is no systemd."""
    try:
        done = subprocess.run(
            ["systemctl", "--user", *arguments], stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return False
    return done.returncode == 0


def _quote(text: str) -> str:
    """One argument of ExecStart. systemd expands `%` and `$` even inside quotes."""
    escaped = "".join(map(_escape, text))
    return f'"{escaped}"' if text.startswith("/") else text


def _escape(char: str) -> str:
    if char.isprintable():
        return _ESCAPES.get(char, char)
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
