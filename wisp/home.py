"""Where the home and the config are. Client commands import this, so it uses the standard library only."""

import json
import os
from typing import Any, NamedTuple

from wisp.failures import ConfigError
from wisp.system import user
from wisp.text.decoding import decode

DEFAULT = "~/.wisp"
CONFIG_FILE = "runtime.json"
LOG_FILE = "wisp.log"


class Location(NamedTuple):
    home: str
    config_file: str

    @property
    def config_folder(self) -> str:
        """Where the config's relative paths start."""
        return os.path.dirname(self.config_file)


def find_config(home_flag: str | None, config_flag: str | None) -> str:
    """The config's path, found without reading it."""
    home = home_flag or os.environ.get("WISP_HOME") or DEFAULT
    return absolute(config_flag or os.path.join(absolute(home), CONFIG_FILE))


def locate(home_flag: str | None, config_flag: str | None) -> Location:
    explicit = home_flag or os.environ.get("WISP_HOME")
    home = absolute(explicit or DEFAULT)
    config_file = find_config(home_flag, config_flag)
    configured = None if explicit else read_config(config_file).get("wispHome")
    if configured and isinstance(configured, str):
        home = absolute(configured, os.path.dirname(config_file))
    return Location(home, config_file)


def absolute(path: str, base: str = "") -> str:
    try:
        expanded = os.path.expanduser(path)
        if b"\0" in os.fsencode(expanded):
            raise ValueError
    except ValueError:
        raise ConfigError(f"the path {path!r} holds a bad character") from None
    # No shell has expanded this path, and a folder named `$HOME` is never what was meant.
    if expanded.startswith(("~", "$")):
        raise ConfigError(f"the path {path!r} holds a variable or an unknown ~user: spell it out")
    try:
        return os.path.abspath(os.path.join(base, expanded))
    except FileNotFoundError:
        raise ConfigError(f"the path {path!r} starts at the current folder, which no longer exists") from None


def read_config(path: str) -> dict[str, Any]:
    """The config file's object, unchecked; empty if there is no file."""
    try:
        with open(path, "rb") as file:
            if not user.owns(file.fileno()):
                raise ConfigError(f"{path} is owned by another user")
            values = json.loads(decode(file.read()), object_pairs_hook=_reject_duplicates)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if error.doc.startswith(("/", "#", "}", "]"), error.pos):
            cause += " (JSON has no comments or trailing commas)"
        raise ConfigError(f"{path} is not valid JSON at {place}: {cause}") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} is not valid JSON in UTF-8") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} is not a JSON object")
    return values


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ConfigError(f"the config sets {key[:64]!r} twice")
        values[key] = value
    return values
