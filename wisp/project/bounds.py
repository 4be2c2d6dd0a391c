"""Which parts of a Project may not be seen, and which may not be written. Paths are absolute."""

import os
import pwd
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
SKILL_FOLDERS = (".settings/skills", ".agents/skills", ".claude/skills")
SKILL_FILE = "SKILL.md"


def within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def key(path: str) -> str:
    """One spelling for all that a file system may take as the same path, ending in a slash.

    Case is ignored everywhere: refusing `agents.md` on Linux costs less than asking each mount.
    """
    return unicodedata.normalize("NFD", os.path.join(path, "")).casefold()


class Hidden:
    """What may not be seen under `root`, as the disk stands now: `path in hidden`."""

    def __init__(self, root: str, private: Sequence[str]) -> None:
        homes = _user_homes()
        dot_entries = [entry for home in homes for entry in _scan(home) if entry.name.startswith(".")]
        places = {
            "/proc",  # holds the Runtime's own environment
            *map(os.path.realpath, private),
            *(entry.path for entry in dot_entries if not entry.is_symlink()),
            *(os.path.realpath(entry.path) for entry in dot_entries if entry.is_symlink()),
        }
        # A place that the Project lies in is the owner's choice. Wisp's own home never is.
        self.places = sorted(place for place in places if key(place).startswith(key(root)))
        if not any(key(os.path.realpath(place)) == key(root) for place in private):
            self.places = [place for place in self.places if key(place) != key(root)]
        # The second part covers dot-entries that do not exist yet, such as a new `.bash_profile`.
        self._prefixes = (
            *map(key, self.places),
            *(key(home) + "." for home in homes if key(home).startswith(key(root))),
        )

    def __contains__(self, path: str) -> bool:
        return bool(self._prefixes) and key(path).startswith(self._prefixes)


def steering_places(root: str, skill_paths: Sequence[str]) -> set[str]:
    """Where instructions and skills are read from, links resolved, whether or not they exist."""
    folders = [*(os.path.join(root, folder) for folder in SKILL_FOLDERS), *skill_paths]
    skills = [entry.path for folder in folders for entry in _scan(folder)]
    files = [os.path.join(root, name) for name in INSTRUCTION_FILES]
    files += [os.path.join(skill, SKILL_FILE) for skill in skills]
    return {*map(os.path.realpath, folders), *map(os.path.realpath, skills), *map(os.path.realpath, files)}


def git_places(git_dir: str) -> set[str]:
    """What git runs or obeys in one repository's own folder, links resolved."""
    places = [os.path.join(git_dir, name) for name in ("hooks", "config", "config.worktree", "commondir")]
    hooks = [entry.path for entry in _scan(places[0]) if entry.is_symlink()]
    return set(map(os.path.realpath, [*places, *hooks]))


def covered(path: str, places: Iterable[str]) -> bool:
    return key(path).startswith(tuple(map(key, places)))


def _user_homes() -> set[str]:
    homes = {os.path.expanduser("~")}
    with suppress(KeyError):  # a container may run under an id that has no account
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return {os.path.realpath(home) for home in homes if os.path.isabs(home)}


def _scan(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries
