"""The files that a sandboxed command sees, as bubblewrap's mounts. Everything here blocks.

A file is mounted at its real path only, so it has one place in the sandbox and one cover hides it.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from enum import Enum, auto
from pathlib import Path

from wisp import log
from wisp.config import Config

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "timezone", "os-release", "passwd", "group"),
    *("nsswitch.conf", "protocols", "services", "mime.types", "fonts", "java", "java-*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust"),
)
_ETC_NETWORK = ("resolv.conf", "hosts", "host.conf", "gai.conf")
_MAX_LINKS = 40


class _Access(Enum):
    WRITE = auto()
    READ = auto()
    NONE = auto()


class Mounts:
    """Starts with the system's programs. The access to a path is that of the nearest mount above it."""

    def __init__(self, stack: ExitStack) -> None:
        self.descriptors: list[int] = []
        self._stack = stack
        self._access: dict[Path, _Access] = {}
        self._aliases: dict[Path, Path] = {}
        for folder in _SYSTEM:
            self._show(Path(folder))

    def add_project(self, root: Path, hidden: Iterable[str], read_only: Iterable[str]) -> None:
        self._access[root] = _Access.WRITE
        for access, paths in ((_Access.NONE, hidden), (_Access.READ, read_only)):
            for path in map(Path, paths):
                self._protect(path, access)

    def add_extras(self, config: Config) -> None:
        """Parts of /etc and `bashReadPaths`, less the secrets among them. Call it after `add_project`."""
        for pattern in (*_ETC, *(_ETC_NETWORK if config.bash_network else ())):
            for path in Path("/etc").glob(pattern):
                self._show(path)
        own = [_real(config.wisp_home), _real(config.file)]
        for path in sorted(map(Path, config.bash_read_paths), key=_real):
            real = _real(path)
            # A command could point a symlink of the Project's anywhere.
            steerable = any(self._at(link.parent) is _Access.WRITE for link in _links_to(path))
            if not steerable and not any(map(real.is_relative_to, own)) and self._show(path):
                for entry in map(_real, Path(os.path.expanduser("~")).glob(".*")):
                    if real in entry.parents and entry not in self._access:
                        self._protect(entry, _Access.NONE)
        for path in own:
            self._protect(path, _Access.NONE)

    def arguments(self) -> list[str]:
        mounts: list[object] = []
        seals: list[object] = []
        for path, access in sorted(self._access.items()):  # parents first
            if access is not _Access.NONE:
                mounts += ["--bind-fd" if access is _Access.WRITE else "--ro-bind-fd", self._hold(path), path]
            elif path.is_dir():
                mounts += ["--perms", "0111", "--tmpfs", path]
                seals += ["--remount-ro", path]
            else:
                mounts += ["--ro-bind", os.devnull, path]  # no device can be opened on such a mount
        for name, real in self._aliases.items():
            if not self._at(name) and self._aliases.keys().isdisjoint(name.parents):
                mounts += ["--symlink", real, name]
        return [*map(str, mounts + seals)]

    def _at(self, path: Path) -> _Access | None:
        return next((self._access[place] for place in (path, *path.parents) if place in self._access), None)

    def _show(self, path: Path) -> bool:
        """Make a path readable under its own name, if it exists. True if that took a new mount."""
        real = _real(path)
        if not os.path.exists(real):
            return False
        if real != path:
            self._aliases[path] = real
        if self._at(real) in (_Access.READ, _Access.WRITE):
            return False
        self._access[real] = _Access.READ
        return True

    def _protect(self, path: Path, access: _Access) -> None:
        """Lower the access to a path, and hold in place every name that leads to it."""
        for link in _links_to(path):
            if self._at(link.parent) is _Access.WRITE:
                self._pin(link.parent)
                self._stack.callback(_restore, link, os.readlink(link))
        real = _real(path)
        if os.path.exists(real) and self._at(real) in (_Access.WRITE, _Access.READ):
            self._pin(real.parent)
            self._access[real] = access

    def _pin(self, folder: Path) -> None:
        """A mount point cannot be renamed, which is what stops `mv .git old && mkdir .git`."""
        for place in (folder, *folder.parents):
            if self._at(place) is _Access.WRITE:
                self._access[place] = _Access.WRITE

    def _hold(self, path: Path) -> int:
        """Open what is to be mounted, since another command could swap a name for a symlink meanwhile."""
        descriptor = os.open(path, os.O_PATH)
        self._stack.callback(os.close, descriptor)
        if os.readlink(f"/proc/self/fd/{descriptor}") != str(path):
            raise OSError(errno.ESTALE, "a folder has been moved or replaced by a symlink")
        self.descriptors.append(descriptor)
        return descriptor


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def _links_to(path: Path) -> list[Path]:
    """The symlinks that are followed in looking up a path."""
    links: list[Path] = []
    place, ahead = Path("/"), list(path.parts)
    while ahead and len(links) < _MAX_LINKS:
        step = Path(os.path.normpath(place / ahead.pop(0)))
        if os.path.islink(step):
            links.append(step)
            ahead[:0] = step.readlink().parts
        else:
            place = step
    return links


def _restore(link: Path, target: str) -> None:
    """Nothing can be mounted on a symlink, so one that was changed is put back. What replaced it is kept."""
    with suppress(OSError):
        if os.readlink(link) == target:
            return
    try:
        with suppress(FileNotFoundError):
            link.rename(f"{link}.refused-{os.urandom(4).hex()}")
        link.symlink_to(target)
    except OSError as error:
        log.error("sandbox.symlink_not_restored", error)
