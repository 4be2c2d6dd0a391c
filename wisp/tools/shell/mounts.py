"""Turns the access to paths, which layout.py chooses, into bubblewrap's mounts. Everything here blocks.

The system's programs are mounted read-only and the Project writable. A protected path in the Project gets a
read-only mount on top, and a hidden one a mask that cannot be opened. A file is mounted at its real path
only, and its other names are symlinks, so one mount is enough to hide it.

Mounts alone leave four gaps:

- A command could rename the folder above a protected path and make a new one. So each such folder is
  pinned: it is mounted on itself, because a mount point cannot be renamed. The Project is mounted once more
  over those, since no file can be renamed from one mount to another.
- Nothing can be mounted on a symlink. A protected symlink that a command changes is restored afterwards.
- Nothing can be mounted on a path that does not exist. What a command creates at a protected path is moved
  aside afterwards.
- A mount falls off a file that is saved from outside by renaming a new one over it. That is reported
  afterwards. It would be too late for Wisp's secrets, so those are hidden only by mounts on whole folders.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto
from pathlib import Path

from wisp.failures import ToolError
from wisp.system import nofollow
from wisp.system.paths import SYSTEM_FOLDERS, is_in, links_to, real_path
from wisp.tools.shell import repairs, scratch

MAX_MOUNTS = 500
HOME = "/tmp"
# These top folders lie on the sandbox's root, which ends up read-only. So a small file can be copied there,
# which is far quicker than to mount it.
_COPIED_IN = ("etc", ".sandbox")
_MAX_COPIED_BYTES = 2**18


class Access(Enum):
    WRITE = auto()
    READ = auto()
    NONE = auto()


class Mounts:
    """Starts with the system's programs. The access to a path is that of the nearest mount above it."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        # These three are filled by `close`.
        self.reverted: list[str] = []  # messages for the model
        self.lifted: list[Path] = []  # the protected paths whose mounts fell off
        self.has_leaked = False  # one of those was hidden
        self.secrets: list[str] = []  # those of the Project that are masked, relative to it
        self._stack = ExitStack()
        self._stand_ins: dict[Path, bytes] = {}  # shown in place of the real files
        self.access: dict[Path, Access] = {}
        self.own: list[Path] = []  # the Project and its repository: a command may have written them
        self._guards: set[Path] = set()
        self._hiding: list[tuple[Path, int]] = []  # the guards that hide something, each with its descriptor
        self._pinned: set[Path] = set()
        self._aliases: dict[Path, Path] = {}
        self._files: dict[Path, str] = {}
        for folder in SYSTEM_FOLDERS:
            self.expose(Path(folder))

    def close(self) -> None:
        """After the command: put back what mounts could not protect, and close the descriptors."""
        self._stack.close()

    @property
    def masks(self) -> list[Path]:
        """Those in the Project."""
        return [path for path in self._guards if self.access[path] is Access.NONE and is_in(path, self.own)]

    def stand_in(self, path: Path, data: bytes) -> None:
        if self.access_to(path) in (Access.READ, Access.WRITE):
            self.protect([str(path)], Access.READ)
            self.access[path], self._stand_ins[path] = Access.READ, data

    def add_file(self, path: Path | str, text: str) -> None:
        """A file that exists only in the sandbox, unless the real one can be seen."""
        if not self.access_to(Path(path)):
            self._files[Path(path)] = text

    def arguments(self, tmp: str | None = None) -> list[str]:
        """`tmp` is the Run's scratch folder."""
        # A mount point cannot be renamed, which is what stops `mv .git old && mkdir .git`.
        pins = sorted(path for path in self._pinned if self.access_to(path) is Access.WRITE)
        if len({*self.access, *pins}) > MAX_MOUNTS:  # each mount costs a descriptor, and slows down the next
            raise ToolError(
                "The Project holds too many repositories and hidden files for the shell to protect them all. "
                "`wisp projects show` lists those files: the owner can --hide their folder, or reveal them."
            )
        occupied = {
            path
            for path in (*self.access, *self._files, *self._aliases)
            if tmp and path.is_relative_to(HOME) and not scratch.clear_way(tmp, path.relative_to(HOME))
        }
        mounts: list[object] = ["--bind", tmp, HOME] if tmp else []
        remounts: list[object] = []
        for path, access in (*((pin, Access.WRITE) for pin in pins), *sorted(self.access.items())):
            source = self._open_source(path, access)
            if access is Access.READ and path in self._stand_ins:
                mounts += ["--perms", "0444", "--ro-bind-data", self._open_data(self._stand_ins[path]), path]
            elif access is Access.READ and (copy := self._copy_options(path, source)):
                mounts += copy
            elif access is not Access.NONE:
                self.descriptors.append(source)
                mounts += ["--bind-fd" if access is Access.WRITE else "--ro-bind-fd", source, path]
            elif path.is_dir():
                # In a folder that it can enter, git takes the tracked files for deleted.
                is_way = any(path in other.parents for other in (*self.access, *self._aliases))
                mounts += ["--perms", "0111" if is_way else "0000", "--tmpfs", path]
                remounts += ["--remount-ro", path]
            else:
                mounts += ["--ro-bind", os.devnull, path]  # no device can be opened on such a mount
        for path, text in self._files.items():
            is_copied = path.parts[1] in _COPIED_IN and not self.access_to(path)
            option = "--file" if is_copied else "--ro-bind-data"
            mounts += ["--perms", "0555", option, self._open_data(os.fsencode(text)), path]
        for name, real in self._aliases.items():
            if not (self.access_to(name) or name in occupied or self._aliases.keys() & name.parents):
                mounts += ["--symlink", real, name]
        return [*map(str, mounts + remounts)]

    def access_to(self, path: Path) -> Access | None:
        return next((self.access[mount] for mount in (path, *path.parents) if mount in self.access), None)

    def expose(self, path: Path) -> bool:
        """Make a path readable, if it exists. True if that took a new mount."""
        real = real_path(path)
        if not os.path.exists(real):
            return False
        if real != path:
            self._aliases[path] = real
        if self.access_to(real) in (Access.READ, Access.WRITE):
            return False
        self.access[real] = Access.READ
        return True

    def link_from_home(self, paths: list[Path]) -> None:
        """Programs look for ~/.gitconfig and the like under the command's HOME, which is not the user's."""
        for path in paths:
            with suppress(ValueError):  # it is not in the user's home
                name = HOME / path.relative_to(os.path.expanduser("~"))
                if name != Path(HOME) and not any(mount.is_relative_to(name) for mount in self.access):
                    self._aliases.setdefault(name, real_path(path))

    def protect(self, names: list[str], access: Access) -> None:
        """Lower the access to the real paths among `names`, and guard the folders and links above them."""
        for path in sorted(map(Path, names)):
            lowers = self.access_to(path) in {Access.WRITE, Access.READ} - {access}
            if lowers and path == real_path(path) and os.path.exists(path):
                self._pinned.update(path.parents)
                self._guards.add(path)
                self.access[path] = access
        self.guard_links(names)

    def guard_links(self, names: list[str]) -> None:
        """Arrange for the writable symlinks on the way to `names` to be restored after the command."""
        for link in {link for name in names for link in links_to(Path(name))}:
            if self.access_to(link.parent) is Access.WRITE:
                self._pinned.update(link.parents)
                self._stack.callback(repairs.restore_link, self.reverted, link, os.readlink(link))

    def guard_absent(self, names: list[str]) -> None:
        """Arrange for whatever the command creates at `names` to be moved aside afterwards."""
        self.guard_links(names)
        for path in set(map(real_path, names)):
            missing = [step for step in (path, *path.parents) if not os.path.lexists(step)]
            if missing and self.access_to(path) is Access.WRITE:
                self._pinned.update(missing[-1].parents)
                self._stack.callback(repairs.move_created_aside, self.reverted, missing)

    def guard_new(self, find: Callable[[], list[str]], reason: str) -> None:
        """As `guard_absent`, for names that cannot be listed beforehand: all that `find` then newly gives."""
        self._stack.callback(repairs.move_new_aside, self.reverted, find, {*find()}, reason)

    def _open_source(self, path: Path, access: Access) -> int:
        """Open what is to be mounted, since another command could swap a name for a symlink meanwhile."""
        descriptor = os.open(path, nofollow.O_PATH)
        self._stack.callback(os.close, descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}") != str(path):
            raise OSError(errno.ESTALE, "a folder has been moved or replaced by a symlink", str(path))
        if access is Access.WRITE:
            self._stack.callback(repairs.restore_mode, descriptor, os.fstat(descriptor).st_mode)
        if path in self._guards:
            self._stack.callback(self._check_guard, path, descriptor)
            if self._hides(path):
                self._hiding.append((path, descriptor))
        return descriptor

    def _copy_options(self, path: Path, source: int) -> list[object]:
        """Empty if it must be mounted."""
        status = os.fstat(source)
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_COPIED_BYTES
        if is_small and path.parts[1] in _COPIED_IN and not self.access_to(path.parent):
            with suppress(PermissionError), open(f"/proc/self/fd/{source}", "rb", buffering=0) as file:
                return [
                    "--perms",
                    f"{status.st_mode & 0o555:04o}",
                    "--file",
                    self._open_data(file.read()),
                    path,
                ]
        return []

    def _check_guard(self, path: Path, descriptor: int) -> None:
        if not _is_in_place(path, descriptor):
            self.lifted.append(path)
            self.has_leaked |= self._hides(path)

    def _hides(self, path: Path) -> bool:
        return self.access[path] is Access.NONE or path in self._stand_ins

    def is_leaking(self) -> bool:
        """What `has_leaked` would be if the command ended now."""
        return not all(_is_in_place(*guard) for guard in self._hiding)

    def _open_data(self, data: bytes) -> int:
        assert sys.platform == "linux"
        descriptor = os.memfd_create("sandbox")
        self._stack.callback(os.close, descriptor)
        os.pwrite(descriptor, data, 0)
        self.descriptors.append(descriptor)
        return descriptor


def _is_in_place(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except OSError:
        return False
