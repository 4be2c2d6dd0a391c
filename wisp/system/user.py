"""The account that this process runs under, and its desktop."""

import os
import sys
from contextlib import suppress

if sys.platform == "win32":
    from wisp.system.windows import account, files
else:
    import pwd

# Where programs keep their settings and secrets in a home folder, besides its dot-entries.
SETTINGS_FOLDERS = {"win32": ("AppData",), "darwin": ("Library",)}.get(sys.platform, ())
# For text in a pipe or a file. None is the locale's, which on Windows lacks most characters.
STREAM_ENCODING = "utf-8" if sys.platform == "win32" else None


def home_folders() -> set[str]:
    """Both the one that the environment names and the one in the account's record, resolved."""
    homes = {os.path.expanduser("~")}
    with suppress(KeyError, OSError):  # a container may run under an id that has no account
        if sys.platform == "win32":
            homes.add(account.profile_folder())
        else:
            homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return {os.path.realpath(home) for home in homes if os.path.isabs(home)}


def name() -> str | None:
    """From the account's record, if it has one."""
    if sys.platform != "win32":
        with suppress(KeyError):
            return pwd.getpwuid(os.getuid()).pw_name
    return None


def owns(descriptor: int) -> bool:
    """Whether an open file belongs to this account."""
    if sys.platform == "win32":
        return account.owns(files.final_path(descriptor))
    return os.fstat(descriptor).st_uid == os.geteuid()


def has_display() -> bool:
    """Whether a program started from here can open a window."""
    has_desktop = sys.platform in ("darwin", "win32")
    return has_desktop or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
