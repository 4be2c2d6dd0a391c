"""Which of a Project's files are secrets: by their names, by what they hold, or because the owner says so.

Paths are relative to the Project, with `/` between their names. Letter case is ignored. Everything blocks.
"""

import os
import re
import shlex
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from wisp import home
from wisp.project.gitignore import IgnoreFile
from wisp.records.changes import with_parents
from wisp.system import nofollow

_MAX_READ_BYTES = 2**22
_NAMES = re.compile(
    r"""(?P<secret>
        \.env(?!.*\.(?:example|sample|template)\Z)(?:\..*)? | [._]netrc | \.git-credentials
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:[-_][\w-]*)?(?:\.(?:bak|old|orig))? | ssh_host_\w+_key
        | .*\.(?:key|p12|pfx|ppk))
    | (?P<pem>.*\.pem) | (?P<git>config|config\.worktree) | (?P<wisp>runtime\.json)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_PYTHON_ENVIRONMENT = ("pyvenv.cfg", "conda-meta", "bin/activate")
_GIT_CREDENTIALS = re.compile(
    rb"""(?<=http://)[^/\s"]+@ | (?<=https://)[^/\s"]+@ | (?<=://)[^/\s":]*+:[^/\s"]*@
    | (?:^|(?<=\]))[ \t]*+
      (?:(?:extraheader|[\w-]{0,40}(?:pass|password|token|secret|api-?key))[ \t]*=
        | helper[ \t]*=(?=.*password))
      (?:\\\r?\n|.)*""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


class Globs(NamedTuple):
    """The owner's changes to the list, each written as a line of a `.gitignore`."""

    hidden: tuple[str, ...] = ()
    revealed: tuple[str, ...] = ()


class Secrets:
    def __init__(self, root: str, globs: Globs, homes: bool = True) -> None:
        """`homes` counts each folder that looks like a home of Wisp's. A command can make any look so."""
        self._homes = homes
        self._root = os.path.join(root, "")
        self._has_globs = any(globs)
        self._hidden, self._revealed = _compile(globs.hidden), _compile(globs.revealed)
        self._named = _compile(tuple(glob for glob in globs.revealed if not re.search(r"(?<!\\)[*?[]", glob)))

    def covering(self, path: str) -> str | None:
        """The secret that `path` is or lies in. It need not exist."""
        if self._homes and is_wisp_home(self._root):
            return ""
        steps = with_parents(path) if path else ()
        return next((step for step in steps if self.has(step, os.path.isdir(self._root + step))), None)

    def has(self, path: str, is_folder: bool) -> bool:
        """For a path in a folder that is no secret. A walk asks this of every entry, so it is quick."""
        if is_folder and self._homes and is_wisp_home(self._root + path):
            return True
        in_git = ".git/" in path and "/.git/" in f"/{path}"  # where `logs` and `api.key` mean something else
        if self._has_globs:
            folded = _fold(path)
            if not in_git and self._hidden.last_match(folded, is_folder):
                return not self._named.last_match(folded, is_folder)
            if self._revealed.last_match(folded, is_folder) or self._is_in_a_revealed_folder(folded):
                return False
        found = _NAMES.fullmatch(path.rpartition("/")[2])
        # The keys that installed packages bring for their tests are public.
        if not found or "/site-packages/" in path or (in_git and found.lastgroup != "git"):
            return False
        return _is_secret(self._root + path, found.lastgroup)

    def _is_in_a_revealed_folder(self, folded: str) -> bool:
        return any(
            self._revealed.last_match(folder, True) and not self._hidden.last_match(folder, True)
            for folder in with_parents(folded)[:-1]
        )


def _is_secret(path: str, kind: str | None) -> bool:
    if os.path.isdir(path):
        is_python = any(os.path.exists(os.path.join(path, name)) for name in _PYTHON_ENVIRONMENT)
        return os.path.basename(path).casefold() == ".env" and not is_python
    if kind == "pem":  # certificates have this ending too, and no program reaches a server without them
        return bool(data := read_small(path)) and (b"PRIVATE KEY" in data or b"-----BEGIN" not in data)
    if kind == "git":
        return git_config_without_credentials(path) is not None
    if kind == "wisp":
        return b'"agentToken"' in read_small(path)
    return True


def is_wisp_home(folder: str) -> bool:
    return os.access(f"{folder}/wisp.db", os.F_OK) and any(
        os.access(f"{folder}/{name}", os.F_OK) for name in (home.CONFIG_FILE, "owner.lock", "audit")
    )


def git_config_without_credentials(path: str) -> bytes | None:
    """None if `path` is not a repository's config, or holds none."""
    folder, name = os.path.split(path)
    is_git = os.path.basename(folder).casefold() == ".git" or os.path.lexists(os.path.join(folder, "HEAD"))
    if not (is_git and name.casefold() in ("config", "config.worktree")):
        return None
    cleaned, count = _GIT_CREDENTIALS.subn(b"", read_small(path))
    return cleaned if count else None


def read_small(path: str, limit: int = _MAX_READ_BYTES) -> bytes:
    """Nothing, for all but a readable file of at most `limit` bytes that is no link."""
    parent, name = os.path.split(path)
    with suppress(OSError, ValueError), nofollow.open_folder(parent) as folder:
        return nofollow.read(folder, name, limit)
    return b""


def glob_for(path: str) -> str:
    """The line of a `.gitignore` that matches `path` alone."""
    return "/" + re.sub(r"[\\*?[]| \Z", r"\\\g<0>", path).replace("\n", "?")


def how_to_reveal(root: str, wisp_home: str, secret: str) -> str:
    if is_wisp_home(os.path.join(root, secret)):
        return "Its folder holds a wisp.db, and so counts as a home of Wisp's, which is never revealed."
    words = ["wisp", "projects", "set", root, "--reveal", "".join(map(_typed, glob_for(secret)))]
    if wisp_home != os.path.expanduser(home.DEFAULT):
        words += ["--home", wisp_home]
    return f"If the task needs it, the owner can run `{shlex.join(words)}`."


def _typed(char: str) -> str:
    return char if char.isprintable() else "?" * len(os.fsencode(char))


def _fold(text: str) -> str:
    return normalize("NFC", text).lower()


@lru_cache(maxsize=256)
def _compile(globs: tuple[str, ...]) -> IgnoreFile:
    lines = (re.sub("^[#!]", r"\\\g<0>", _fold(glob)) for glob in globs)
    return IgnoreFile("", os.fsencode("\n".join(lines)))
