"""Which parts of a Project the agent may not see, and which it may not write. Paths are absolute.

Private paths are Wisp's home and config file, `/proc`, and the dot-entries of the user's home folder, with
its `AppData` on Windows and its `Library` on macOS. Those that lie in a Project are hidden there, as are
the secrets that hiding.py knows.
Instructions, skills and the files that control git may be read but not written, because a change to them
would steer later Runs, or run code outside the sandbox. The one exception is that the shell may write the
Project's own instructions and skills: see trust.py.
"""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from wisp.project.hiding import Globs, Secrets
from wisp.system import nofollow, user
from wisp.system.paths import is_link, resolved

INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
SKILL_FOLDERS = (".settings/skills", ".agents/skills", ".claude/skills")
SKILL_FILE = "SKILL.md"


def instruction_files(root: str) -> list[str]:
    """The INSTRUCTION_FILES that `root` has, in any letter case, in the order in which they count."""
    wanted = [name.casefold() for name in INSTRUCTION_FILES]
    found = {entry.name for entry in _scan(root) if entry.name.casefold() in wanted}
    found = found or {name for name in INSTRUCTION_FILES if os.path.lexists(os.path.join(root, name))}
    return sorted(
        found, key=lambda name: (wanted.index(name.casefold()), name not in INSTRUCTION_FILES, name)
    )


def skill_folders(root: str, skill_paths: Sequence[str]) -> list[str]:
    """The folders that may hold skills, in the order in which they are searched."""
    return [os.path.join(root, name) for name in (*SKILL_FOLDERS, *skill_paths)]


def is_within(path: str, folder: str) -> bool:
    return with_slash(path).startswith(with_slash(folder))


def with_slash(path: str) -> str:
    """`path` with `/` between its names, and after the last."""
    path = path.replace(os.sep, "/")
    return path if not path or path.endswith("/") else f"{path}/"


def normcase(path: str) -> str:
    """One spelling for all that a file system may take as the same path, ending in a slash.

    Case is ignored everywhere: refusing `agents.md` on Linux costs less than asking each mount. Windows
    compares names in upper case, which joins a few letters that `casefold` keeps apart.
    """
    return unicodedata.normalize("NFD", with_slash(path)).upper().casefold()


class PrivatePaths:
    """The private paths of this machine. They are looked up on first use, and then remembered."""

    def __init__(self, wisp_paths: Sequence[str]) -> None:
        self.wisp_paths = wisp_paths

    @cached_property
    def homes(self) -> set[str]:
        return user.home_folders()

    @cached_property
    def targets(self) -> dict[str, str]:
        """Each private path, with the `normcase` of its real path."""
        dot_entries = [entry for home in self.homes for entry in _scan(home) if entry.name.startswith(".")]
        links = [entry.path for entry in dot_entries if nofollow.is_link(entry)]
        settings = [os.path.join(home, name) for home in self.homes for name in user.SETTINGS_FOLDERS]
        # /proc holds the Runtime's own environment.
        paths = {path: normcase(path) for path in ["/proc", *(entry.path for entry in dot_entries)]}
        return paths | {path: normcase(resolved(path)) for path in [*links, *settings, *self.wisp_paths]}


class HiddenPaths:
    """The private paths and secrets of the Project at `root`. Test a resolved path with `path in hidden`."""

    def __init__(self, root: str, private: PrivatePaths, globs: Globs, homes: bool = True) -> None:
        self.root, self.globs, self.secrets = root, globs, Secrets(root, globs, homes)
        self._prefix = os.path.join(root, "")
        top = normcase(root)
        # An owner who puts a Project in a private folder, such as ~/.config/app, means the agent to see it.
        # The exception is a Project that is Wisp's home itself, which holds the secrets.
        self.paths = [
            path
            for path, real in private.targets.items()
            if not top.startswith(real) or (path in private.wisp_paths and top == real)
        ]
        prefixes = [private.targets[path] for path in self.paths]
        # These cover the dot-entries that do not exist yet, such as a new `.bash_profile`.
        prefixes += [normcase(home) + "." for home in private.homes]
        self._prefixes = tuple(prefix for prefix in prefixes if prefix.startswith(top))

    def __contains__(self, path: str) -> bool:
        return self.is_private(path) or self.secret_at(path) is not None

    def is_private(self, path: str) -> bool:
        return bool(self._prefixes) and normcase(path).startswith(self._prefixes)

    def secret_at(self, path: str) -> str | None:
        """The secret that `path` is or lies in, relative to the Project."""
        if not is_within(path, self.root):
            return None
        inside = path[len(self._prefix) :].replace(os.sep, "/")
        return self._link_targets.get(inside) or self.secrets.covering(inside)

    def is_secret_entry(self, inside: str, is_folder: bool) -> bool:
        """For a walk, which has checked the folders above. `inside` is relative to the Project."""
        return self.secrets.has(inside, is_folder) or inside in self._link_targets

    @cached_property
    def _link_targets(self) -> dict[str, str]:
        """By the file that it leads to, each of the usual secrets at the top that is a link."""
        links = (name for name in (".env", ".env.local") if is_link(self._prefix + name))
        targets = {resolved(self._prefix + name): name for name in links if self.secrets.has(name, False)}
        return {
            path[len(self._prefix) :].replace(os.sep, "/"): name
            for path, name in targets.items()
            if is_within(path, self.root) and os.path.isfile(path)
        }


def instruction_paths(root: str, skill_paths: Sequence[str]) -> list[str]:
    """Where instructions and skills are read from, whether or not they exist. Any may be a link."""
    files = [os.path.join(root, name) for name in (*INSTRUCTION_FILES, *instruction_files(root))]
    return files + skill_sources(skill_folders(root, skill_paths))


def skill_sources(folders: Sequence[str]) -> list[str]:
    """Folders of skills, and the links in them through which a skill is read from somewhere else."""
    skills = [entry.path for folder in folders for entry in _scan(folder)]
    skill_files = [*skills, *(os.path.join(skill, SKILL_FILE) for skill in skills)]
    return [*folders, *filter(is_link, skill_files)]


def git_control_paths(git_dir: str) -> list[str]:
    """The hooks and config in one repository's git folder, with those of its submodules and worktrees."""
    paths = []
    trees = [git_dir, *(entry.path for entry in _scan(os.path.join(git_dir, "worktrees")))]
    paths += [os.path.join(tree, "gitdir") for tree in trees[1:]]  # which says whose record each is
    for folder in (git_dir, *(each for tree in trees for each in _submodules(os.path.join(tree, "modules")))):
        hooks = os.path.join(folder, "hooks")
        paths += [hooks, os.path.join(folder, "config")]
        paths += [hook.path for hook in _scan(hooks) if hook.is_symlink()]
        for tree in (folder, *(entry.path for entry in _scan(os.path.join(folder, "worktrees")))):
            paths += [os.path.join(tree, name) for name in ("config.worktree", "commondir")]
    return paths


def _submodules(modules: str) -> Iterator[str]:
    """A submodule's name may hold slashes, and it may have submodules of its own."""
    for folder, folders, files in () if os.path.islink(modules) else os.walk(modules):
        if "config" in files:
            folders[:] = set(folders) - {"objects", "refs", "logs"}
            yield folder


def is_within_any(path: str, others: Iterable[str]) -> bool:
    """Whether a resolved path is, or lies in, the real path of one of `others`."""
    return normcase(path).startswith(tuple(normcase(resolved(other)) for other in others))


def _scan(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries
