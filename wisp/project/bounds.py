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
        top, homes = key(root), _user_homes()
        dot_entries = [entry for home in homes for entry in _scan(home) if entry.name.startswith(".")]
        links = [entry.path for entry in dot_entries if entry.is_symlink()]
        # /proc holds the Runtime's own environment.
        leads_to = {path: path for path in ["/proc", *(entry.path for entry in dot_entries)]}
        leads_to |= {path: os.path.realpath(path) for path in [*links, *private]}
        # A Project inside such a place is the owner's choice. Wisp's home itself never opens.
        self.places = [
            path
            for path, real in leads_to.items()
            if not top.startswith(key(real)) or (path in private and top == key(real))
        ]
        prefixes = [key(leads_to[path]) for path in self.places]
        # These cover the dot-entries that do not exist yet, such as a new `.bash_profile`.
        prefixes += [key(home) + "." for home in homes]
        self._prefixes = tuple(prefix for prefix in prefixes if prefix.startswith(top))

    def __contains__(self, path: str) -> bool:
        return bool(self._prefixes) and key(path).startswith(self._prefixes)


def steering_places(root: str, skill_paths: Sequence[str]) -> list[str]:
    """Where instructions and skills are read from, whether or not they exist. Any may be a link."""
    folders = [os.path.join(root, folder) for folder in [*SKILL_FOLDERS, *skill_paths]]
    skills = [entry.path for folder in folders for entry in _scan(folder)]
    files = [os.path.join(root, name) for name in INSTRUCTION_FILES]
    inside = [*skills, *(os.path.join(skill, SKILL_FILE) for skill in skills)]
    return [*files, *folders, *filter(os.path.islink, inside)]


def git_places(git_dir: str) -> list[str]:
    """What git runs or obeys in one repository's own folder."""
    places = [os.path.join(git_dir, name) for name in ("hooks", "config", "config.worktree", "commondir")]
    return places + [hook.path for hook in _scan(places[0]) if hook.is_symlink()]


def covered(path: str, places: Iterable[str]) -> bool:
    """Whether a resolved path is, or lies in, what one of `places` leads to."""
    return key(path).startswith(tuple(key(os.path.realpath(place)) for place in places))


def _user_homes() -> set[str]:
    homes = {os.path.expanduser("~")}
    with suppress(KeyError):  # a container may run under an id that has no account
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return {os.path.realpath(home) for home in homes if os.path.isabs(home)}


def _scan(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries
