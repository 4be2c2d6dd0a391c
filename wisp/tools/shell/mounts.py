"""The files that a sandboxed command sees, as bubblewrap's mounts. Everything here blocks.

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
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from pathlib import Path

from wisp import log
from wisp.config import Config
from wisp.failures import ToolError
from wisp.project import hiding, protected, survey
from wisp.project.folder import Folder
from wisp.project.skills import Skill
from wisp.records.rules import ProjectSettings
from wisp.system import nofollow
from wisp.system.paths import SYSTEM_FOLDERS, has_link_in, is_in, links_to, real_path
from wisp.tools.shell import git, scratch

MAX_MOUNTS = 500
HOME = "/tmp"

_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "timezone", "os-release", "group"),
    *("nsswitch.conf", "protocols", "services", "mime.types", "fonts", "java", "java-*"),
    *("maven/m2.conf", "maven/logging", "maven/toolchains.xml"),  # its settings.xml can hold passwords
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust"),
)
_READ_PATH_SIGHTING = survey.Sighting(set(), [""], 20)  # after the first search, only near the top
_ETC_NETWORK = ("resolv.conf", "hosts", "host.conf", "gai.conf")


class _Access(Enum):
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
        self._access: dict[Path, _Access] = {}
        self._own: list[Path] = []  # the Project and its repository: a command may have written them
        self._guards: set[Path] = set()
        self._pinned: set[Path] = set()
        self._aliases: dict[Path, Path] = {}
        self._files: dict[Path, str] = {}
        for folder in SYSTEM_FOLDERS:
            self._expose(Path(folder))

    def close(self) -> None:
        """After the command: put back what mounts could not protect, and close the descriptors."""
        self._stack.close()

    def add_project(
        self, folder: Folder, settings: ProjectSettings, sighting: survey.Sighting | None = None
    ) -> None:
        root = Path(folder.root)
        self._own = [root]
        # Fail if these cannot be read. The protected paths in them would be missed, and a command could
        # reach those after a chmod.
        os.scandir(root).close()
        for name in (".git/config", *folder.skill_paths):
            if (root / name).is_relative_to(root):
                _check_reachable(root / name)
        repository = settings.bash_repository
        if repository and os.path.isdir(repository) and not Path(repository).is_relative_to(root):
            if is_in(Path(repository), map(real_path, folder.wisp_paths)):
                raise ToolError(
                    "The shell cannot run, because the Project's bashRepository is in Wisp's home."
                )
            _check_reachable(Path(repository, "config"))
            self._own.append(Path(repository))
        self._access |= dict.fromkeys(self._own, _Access.READ if settings.bash_read_only else _Access.WRITE)
        self._protect(protected.unreadable(folder), _Access.NONE)
        hidden = folder.hidden()
        if hiding.is_wisp_home(folder.root):
            self._protect([folder.root], _Access.NONE)
        found = survey.take(hidden, sighting)
        self.secrets = self._mask(root, git.not_committed(root, found.secrets))
        read_only = set(protected.read_only(folder, found.git_entries, repository))
        present = set(filter(os.path.lexists, read_only))
        self._protect([*present], _Access.READ)
        self._guard_absent([*read_only - present])
        for name in present:
            cleaned = hiding.git_config_without_credentials(name)
            if cleaned is not None and (name in hidden or not Path(name).is_relative_to(root)):
                self._stand_in(Path(name), cleaned)

    @property
    def masks(self) -> list[Path]:
        """Those in the Project."""
        return [
            path for path in self._guards if self._access[path] is _Access.NONE and is_in(path, self._own)
        ]

    def _mask(self, root: Path, secrets: Sequence[str]) -> list[str]:
        """Gives those that it masked. A repository's config is replaced instead, since git must read it."""
        masked = []
        for secret in secrets:
            real = real_path(root / secret)
            if (cleaned := hiding.git_config_without_credentials(str(real))) is not None:
                self._stand_in(real, cleaned)
            # A link to a folder or a program could have been made by a command, to close those to the next.
            elif real == root / secret or (real.is_relative_to(root) and real.is_file()):
                self._protect([str(real)], _Access.NONE)
                masked.append(secret)
        return masked

    def _stand_in(self, path: Path, data: bytes) -> None:
        if self._access_to(path) in (_Access.READ, _Access.WRITE):
            self._protect([str(path)], _Access.READ)
            self._access[path], self._stand_ins[path] = _Access.READ, data

    def add_extras(self, config: Config, settings: ProjectSettings, skills: Sequence[Skill]) -> None:
        """Parts of /etc, `bashReadPaths` and skills, less the secrets among them. Follows `add_project`."""
        for pattern in (*_ETC, *(_ETC_NETWORK if settings.bash_network else ())):
            for path in Path("/etc").glob(pattern):
                self._expose(path)
        self.add_file("/etc/passwd", _passwd())
        self._hide_secrets(config)
        secrets = [real_path(config.wisp_home), real_path(config.file)]
        folders = [skill.folder for skill in skills if not has_link_in(Path(skill.path), self._own)]
        granted = []
        for path in sorted(map(Path, (*settings.bash_read_paths, *folders)), key=real_path):
            real = real_path(path)
            secret = real in secrets or (is_in(real, secrets) and str(real) not in folders)
            # A command could point a symlink in the Project anywhere, and so choose what the next one reads.
            if has_link_in(path, self._own) or secret or undoes_sandbox(real) or not os.path.exists(real):
                continue
            granted.append(path)
            if self._expose(path):
                private = protected.unreadable(Folder(str(real), ()))
                self._protect([name for name in private if Path(name) not in self._access], _Access.NONE)
                self._hide_secrets(config)
                self._mask_in_read_path(real)
        self._link_from_home(granted)

    def _mask_in_read_path(self, real: Path) -> None:
        found = survey.take(Folder(str(real), ()).hidden(), _READ_PATH_SIGHTING)
        paths = (
            real / path for path in (*found.secrets, *(f"{entry}/config" for entry in found.git_entries))
        )
        wanted = [
            str(path.relative_to(real))
            for path in paths
            if not (is_in(path, self._own) or path in self._access)
            and (path.name != "config" or hiding.git_config_without_credentials(str(path)) is not None)
        ]
        self._mask(real, wanted)

    def add_file(self, path: Path | str, text: str) -> None:
        """A file that exists only in the sandbox, unless the real one can be seen."""
        if not self._access_to(Path(path)):
            self._files[Path(path)] = text

    def make_read_only(self, paths: Sequence[Path]) -> None:
        self._protect([*map(str, paths)], _Access.READ)

    def arguments(self, tmp: str | None = None) -> list[str]:
        """`tmp` is the Run's scratch folder."""
        # A mount point cannot be renamed, which is what stops `mv .git old && mkdir .git`.
        pins = sorted(path for path in self._pinned if self._access_to(path) is _Access.WRITE)
        if len({*self._access, *pins}) > MAX_MOUNTS:  # each mount costs a descriptor, and slows down the next
            raise ToolError(
                "The Project holds too many repositories and hidden files for the shell to protect them all. "
                "`wisp projects show` lists those files: the owner can --hide their folder, or reveal them."
            )
        occupied = {
            path
            for path in (*self._access, *self._files, *self._aliases)
            if tmp and path.is_relative_to(HOME) and not scratch.clear_way(tmp, path.relative_to(HOME))
        }
        mounts: list[object] = ["--bind", tmp, HOME] if tmp else []
        remounts: list[object] = []
        for path, access in (*((pin, _Access.WRITE) for pin in pins), *sorted(self._access.items())):
            source = self._open_source(path, access)
            if access is _Access.READ and path in self._stand_ins:
                mounts += ["--perms", "0444", "--ro-bind-data", self._open_data(self._stand_ins[path]), path]
            elif access is not _Access.NONE:
                self.descriptors.append(source)
                mounts += ["--bind-fd" if access is _Access.WRITE else "--ro-bind-fd", source, path]
            elif path.is_dir():
                # In a folder that it can enter, git takes the tracked files for deleted.
                is_way = any(path in other.parents for other in (*self._access, *self._aliases))
                mounts += ["--perms", "0111" if is_way else "0000", "--tmpfs", path]
                remounts += ["--remount-ro", path]
            else:
                mounts += ["--ro-bind", os.devnull, path]  # no device can be opened on such a mount
        for path, text in self._files.items():
            mounts += ["--perms", "0555", "--ro-bind-data", self._open_data(os.fsencode(text)), path]
        for name, real in self._aliases.items():
            if not (self._access_to(name) or name in occupied or self._aliases.keys() & name.parents):
                mounts += ["--symlink", real, name]
        return [*map(str, mounts + remounts)]

    def _hide_secrets(self, config: Config) -> None:
        """Hide the home, and the whole folder of the config, which is saved by renaming."""
        for name in (config.wisp_home, config.file):
            _check_reachable(Path(name))
        self._protect([config.wisp_home, str(real_path(config.wisp_home))], _Access.NONE)
        self._guard_links([config.file])
        for folder in {real_path(Path(config.file).parent), real_path(config.file).parent}:
            if self._access_to(folder) not in (_Access.READ, _Access.WRITE):
                continue
            # The folder of a Project cannot be hidden: git would take its files for deleted.
            if is_in(folder, self._own) or folder in self._access or not folder.is_dir():
                raise ToolError(
                    f"The shell cannot run, because it would see the folder of Wisp's config, {folder}. The "
                    "owner must move that file into Wisp's home, or out of the Project and its read paths."
                )
            self._protect([str(folder)], _Access.NONE)

    def _access_to(self, path: Path) -> _Access | None:
        return next((self._access[mount] for mount in (path, *path.parents) if mount in self._access), None)

    def _expose(self, path: Path) -> bool:
        """Make a path readable, if it exists. True if that took a new mount."""
        real = real_path(path)
        if not os.path.exists(real):
            return False
        if real != path:
            self._aliases[path] = real
        if self._access_to(real) in (_Access.READ, _Access.WRITE):
            return False
        self._access[real] = _Access.READ
        return True

    def _link_from_home(self, paths: list[Path]) -> None:
        """Programs look for ~/.gitconfig and the like under the command's HOME, which is not the user's."""
        for path in paths:
            with suppress(ValueError):  # it is not in the user's home
                name = HOME / path.relative_to(os.path.expanduser("~"))
                if name != Path(HOME) and not any(mount.is_relative_to(name) for mount in self._access):
                    self._aliases.setdefault(name, real_path(path))

    def _protect(self, names: list[str], access: _Access) -> None:
        """Lower the access to the real paths among `names`, and guard the folders and links above them."""
        for path in sorted(map(Path, names)):
            lowers = self._access_to(path) in {_Access.WRITE, _Access.READ} - {access}
            if lowers and path == real_path(path) and os.path.exists(path):
                self._pinned.update(path.parents)
                self._guards.add(path)
                self._access[path] = access
        self._guard_links(names)

    def _guard_links(self, names: list[str]) -> None:
        """Arrange for the writable symlinks on the way to `names` to be restored after the command."""
        for link in {link for name in names for link in links_to(Path(name))}:
            if self._access_to(link.parent) is _Access.WRITE:
                self._pinned.update(link.parents)
                self._stack.callback(self._restore_link, link, os.readlink(link))

    def _restore_link(self, link: Path, target: str) -> None:
        with suppress(OSError):
            if os.readlink(link) == target:
                return
        self.reverted.append(f"{link} is protected, and has been put back")
        try:
            with suppress(FileNotFoundError):
                _move_aside(link)
            link.symlink_to(target)
        except OSError as error:
            log.error("sandbox.symlink_not_restored", error)

    def _guard_absent(self, names: list[str]) -> None:
        """Arrange for whatever the command creates at `names` to be moved aside afterwards."""
        self._guard_links(names)
        for path in set(map(real_path, names)):
            missing = [step for step in (path, *path.parents) if not os.path.lexists(step)]
            if missing and self._access_to(path) is _Access.WRITE:
                self._pinned.update(missing[-1].parents)
                self._stack.callback(self._move_created_aside, missing)

    def _move_created_aside(self, missing: list[Path]) -> None:
        """Move aside what is now at `missing[0]`. The rest of `missing` are its parents that did not exist.

        If one of those is now a symlink or cannot be entered, that parent is moved instead.
        """
        with suppress(OSError):
            try:
                missing[0].lstat()
            except (FileNotFoundError, NotADirectoryError):
                return
        for path in missing:
            with suppress(OSError):
                self.reverted.append(f"{missing[0]} is protected, and has been moved to {_move_aside(path)}")
                return
        log.error("sandbox.new_path_not_moved")

    def _open_source(self, path: Path, access: _Access) -> int:
        """Open what is to be mounted, since another command could swap a name for a symlink meanwhile."""
        descriptor = os.open(path, nofollow.O_PATH)
        self._stack.callback(os.close, descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}") != str(path):
            raise OSError(errno.ESTALE, "a folder has been moved or replaced by a symlink", str(path))
        if access is _Access.WRITE:
            self._stack.callback(_restore_mode, descriptor, os.fstat(descriptor).st_mode)
        if path in self._guards:
            self._stack.callback(self._check_guard, path, descriptor)
        return descriptor

    def _check_guard(self, path: Path, descriptor: int) -> None:
        with suppress(OSError):
            if os.path.samestat(path.lstat(), os.fstat(descriptor)):
                return
        self.lifted.append(path)
        self.has_leaked |= self._access[path] is _Access.NONE or path in self._stand_ins

    def _open_data(self, data: bytes) -> int:
        assert sys.platform == "linux"
        descriptor = os.memfd_create("sandbox")
        self._stack.callback(os.close, descriptor)
        os.pwrite(descriptor, data, 0)
        self.descriptors.append(descriptor)
        return descriptor


def _passwd() -> str:
    """With the sandbox's HOME as the user's, since Java and ssh look here and not at the variable."""
    assert sys.platform == "linux"
    text = os.fsdecode(hiding.read_small(str(real_path("/etc/passwd"))))
    return re.sub(rf"(?m)^((?:[^:\n]*:){{2}}{os.getuid()}:(?:[^:\n]*:){{2}})[^:\n]*", rf"\1{HOME}", text)


def undoes_sandbox(real: Path) -> bool:
    return real in (Path("/"), Path("/dev")) or real.is_relative_to("/proc")


def _move_aside(path: Path) -> Path:
    """Rename rather than delete, since the owner may have made it. Follows no link out of the Project."""
    aside = path.with_name(f"{path.name}.refused-{os.urandom(4).hex()}")
    with nofollow.open_folder(str(path.parent)) as folder:
        os.rename(path.name, aside.name, src_dir_fd=folder, dst_dir_fd=folder)
    return aside


def _check_reachable(path: Path) -> None:
    """Raise an OSError if a folder above `path` cannot be entered."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.lstat()


def _restore_mode(descriptor: int, mode: int) -> None:
    """Undo a `chmod 0`, which would keep the next call from finding what it must protect in this folder."""
    with suppress(OSError):
        if lost := mode & stat.S_IRWXU & ~(now := os.fstat(descriptor).st_mode):
            os.chmod(f"/proc/self/fd/{descriptor}", now | lost)
