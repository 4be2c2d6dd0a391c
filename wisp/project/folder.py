"""Confined access to a Project's files. Every read and write of them passes through a Folder.

A path is resolved, checked against the Project's bounds, and then opened without following any link.
Paths that come in are relative to the Project, or absolute; paths that go out are relative, with `/` between
their names on every system. Every method blocks.
"""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary

from wisp import log
from wisp.project import bounds, errors, hiding, survey
from wisp.project.errors import FolderError
from wisp.project.listing import DirEntry, Kind, Lister, as_stored
from wisp.project.programs import Programs
from wisp.system import install, nofollow
from wisp.system.nofollow import AtomicWrite
from wisp.text.decoding import as_text
from wisp.text.jsontext import fix_surrogates

MAX_FILE_BYTES = 16 * 2**20
MAX_PATH_CHARS = 4096

# One for each file that is being written. They are shared by all Folders, because Projects can overlap.
_write_locks: "WeakValueDictionary[str, threading.Lock]" = WeakValueDictionary()
_write_locks_guard = threading.Lock()


class FileContent(NamedTuple):
    path: str  # resolved
    data: bytes | None  # None if there is no such file

    def existing(self) -> bytes:
        if self.data is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self.data


class Folder(NamedTuple):
    root: str  # resolved
    wisp_paths: tuple[str, ...]  # Wisp's home and config file
    skill_paths: tuple[str, ...] = ()
    globs: hiding.Globs = hiding.Globs()
    programs: tuple[str, ...] = ()  # the absolute paths that Connectors' commands may name
    private_paths: bounds.PrivatePaths | None = None  # if None, each access looks them up again
    passed_over: set[str] | None = None  # collects the secrets that listings and searches leave out

    def for_batch(self) -> "Folder":
        """A copy for several reads in a row, which looks up the private paths only once."""
        return self._replace(private_paths=self.private_paths or bounds.PrivatePaths(self.wisp_paths))

    def exists(self, path: str) -> bool:
        """A cheap test before opening. It ignores the bounds, so the path may still be refused."""
        return os.path.lexists(os.path.join(self.root, path))

    def resolve(self, path: str) -> str:
        """Where `path` leads, which need not exist. The Project itself is `""`."""
        hidden = self.hidden()
        resolved = self._resolve(path, hidden)
        if shared := survey.shared_inodes(self.root, [resolved]):
            for secret in self._secrets_with_names(hidden):
                if shared == survey.shared_inodes(self.root, [secret]):
                    raise self._hidden_error(path, secret)
        return resolved

    def real_path(self, path: str) -> str:
        """As `resolve`, but absolute, and it ignores the bounds."""
        if len(path) > MAX_PATH_CHARS:
            raise FolderError(f"A path has at most {MAX_PATH_CHARS} characters.")
        with self.translate_errors("find", path):
            real = nofollow.resolve(self.root, os.path.expanduser(path) if path.startswith("~/") else path)
            if path.isascii() or os.path.lexists(real) or not bounds.is_within(real, self.root):
                return real
            return as_stored(self.root, real)

    @contextmanager
    def open_file(self, path: str) -> Iterator[BinaryIO]:
        parent, name = os.path.split(self.resolve(path))
        with (
            self.translate_errors("read", path),
            self._open(parent) as folder,
            nofollow.open_file(folder, name or ".") as file,
        ):
            yield file

    def read_bytes(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
        parent, name = os.path.split(self.resolve(path))
        with self.translate_errors("read", path), self._open(parent) as folder:
            return nofollow.read(folder, name or ".", limit)

    def read_text(self, path: str, limit: int) -> str:
        """For instructions, which must not be garbled. Line ends are turned into LF."""
        if (text := as_text(self.read_bytes(path, limit))) is not None:
            return re.sub("\r\n?", "\n", text)
        raise FolderError(f"{path} is not UTF-8 text. Save it as UTF-8.")

    def write(self, path: str, data: bytes, atomic: AtomicWrite | None = None) -> str:
        """Create or replace a file, and the folders that lead to it. Returns the resolved path.

        Pass `atomic` to be able to cancel the write from another thread.
        """
        with self._lock_for_writing(path) as resolved, self._open("") as root:
            _save(root, resolved, data, atomic)
        return resolved

    def edit(
        self, path: str, change: Callable[[FileContent], bytes], atomic: AtomicWrite | None = None
    ) -> str:
        """As `write`, with `change` of what is there. No other Run can write the file in between.

        Other programs take no lock, so the file is read once more when the slow steps are over.
        """
        with self._lock_for_writing(path) as resolved, self._open("") as root:
            before = nofollow.read_for_writing(root, resolved, MAX_FILE_BYTES)

            def last_check() -> None:
                if nofollow.read_for_writing(root, resolved, MAX_FILE_BYTES) != before:
                    raise FolderError(
                        f"{path} has just been changed by another program.", advice=errors.READ_AGAIN
                    )

            _save(root, resolved, change(FileContent(resolved, before)), atomic, last_check)
        return resolved

    def copy_in(
        self, path: str, source: BinaryIO, last_check: Callable[[], object], atomic: AtomicWrite
    ) -> None:
        """As `write`, from an open file of any size. `last_check` may still forbid it, by raising."""
        with self._lock_for_writing(path) as resolved, self._open("") as root:
            _save(root, resolved, source, atomic, last_check)

    def resolve_for_writing(self, path: str) -> str:
        """As `resolve`, but it also refuses a protected path."""
        with self._lock_for_writing(path) as resolved:
            return resolved

    def read_for_writing(self, path: str) -> FileContent:
        """What `edit` would start from. It refuses the same paths."""
        with self._lock_for_writing(path) as resolved, self._open("") as root:
            return FileContent(resolved, nofollow.read_for_writing(root, resolved, MAX_FILE_BYTES))

    def list_in_batches(self, path: str) -> Iterator[list[DirEntry]]:
        """One folder's entries in no order, a few at a time, so that a huge folder need not fit in memory."""
        hidden = self.hidden()
        start = self._resolve(path, hidden)
        with (
            self.translate_errors("list", path or "."),
            self._open(start) as top,
            nofollow.open_listing(top) as folder,
        ):
            yield from Lister(hidden, self.passed_over).batches(folder, start)

    def walk(self, path: str, enter: Callable[[DirEntry], bool] = lambda _: False) -> Iterator[DirEntry]:
        """A folder's entries by name, each subfolder followed by its own if `enter` says so."""
        return (entry for _, entry in self._walk(path, enter))

    def open_files(
        self, path: str, want: Callable[[DirEntry], bool], enter: Callable[[DirEntry], bool]
    ) -> Iterator[tuple[str, BinaryIO | None]]:
        """The file at `path`, or each wanted one that `walk` finds there. None if it cannot be opened.

        `want` is asked about every entry, before `enter`. A file is closed when the next is asked for.
        """
        start = self.resolve(path)
        if not os.path.isdir(os.path.join(self.root, start)):
            with self.open_file(path) as only:
                yield start, only
            return
        secret_inodes = cache(lambda: survey.shared_inodes(self.root, survey.take(self.hidden()).secrets))
        for folder, entry in self._walk(path, enter):
            if want(entry) and entry.kind is Kind.FILE:
                with ExitStack() as stack:
                    file = None
                    with suppress(OSError):
                        opened = stack.enter_context(nofollow.open_file(folder, entry.name))
                        status = os.fstat(opened.fileno())
                        if status.st_nlink < 2 or (status.st_dev, status.st_ino) not in secret_inodes():
                            file = opened
                    yield entry.path, file

    def hidden(self, *, homes: bool = True) -> bounds.HiddenPaths:
        with self.translate_errors("inspect", "the Project"):
            private = self.private_paths or bounds.PrivatePaths(self.wisp_paths)
            return bounds.HiddenPaths(self.root, private, self.globs, homes)

    def hidden_among(self, paths: Iterable[str]) -> list[str]:
        hidden = self.hidden()
        return [path for path in paths if os.path.join(self.root, path) in hidden]

    def how_to_reveal(self, secret: str) -> str:
        return fix_surrogates(hiding.how_to_reveal(self.root, next(iter(self.wisp_paths), ""), secret))

    def hidden_notes(self, secrets: Iterable[str]) -> list[str]:
        """What the model is told of secrets that it has gone without."""
        if not (names := sorted(secrets)):
            return []
        more = f" and {len(names) - 3} more" if names[3:] else ""
        listed = fix_surrogates(", ".join(name[:200] for name in names[:3]))
        return [f"Hidden from you, as secrets: {listed}{more}. {self.how_to_reveal(names[0])}"]

    def git_control_paths(self, entry: str) -> list[str]:
        """The hooks and config of a `.git` entry, which is git's folder or a file that points to it."""
        path = os.path.join(self.root, entry)
        try:
            pointer = os.fsdecode(self.read_bytes(entry, MAX_PATH_CHARS))
        except FolderError:
            return bounds.git_control_paths(path)
        target = pointer.removeprefix("gitdir:").partition("\0")[0].strip()
        return [path, *bounds.git_control_paths(os.path.join(os.path.dirname(path), target))]

    @contextmanager
    def translate_errors(self, verb: str, path: str) -> Iterator[None]:
        """Turn the operating system's errors into FolderErrors, whose messages are for the model."""
        try:
            yield
        except OSError as error:
            self._check_root()
            raise errors.from_os_error(verb, path, error) from None
        except RecursionError:
            raise FolderError(f"Cannot {verb} {path}: a chain of links is too long.") from None
        except ValueError:  # NUL, or half a surrogate pair
            raise FolderError(f"{path!r} is not a usable path.") from None

    def _resolve(self, path: str, hidden: bounds.HiddenPaths) -> str:
        real = self.real_path(path)
        if not bounds.is_within(real, self.root):
            self._check_root()
            raise FolderError(f"{path} is outside the Project.", advice=errors.STAY_INSIDE)
        if hidden.is_private(real):
            raise FolderError(f"{path} is private, and closed to the agent.", advice=errors.GO_WITHOUT)
        for name in {real, os.path.normpath(os.path.join(self.root, path))}:  # a link may have the name
            if (secret := hidden.secret_at(name)) is not None:
                raise self._hidden_error(path, secret)
        return real[len(self.root) :].replace(os.sep, "/").lstrip("/")

    def _secrets_with_names(self, hidden: bounds.HiddenPaths) -> list[str]:
        """This searches the whole Project, so it is only for a file that has several hard links."""
        return [path for path in survey.take(hidden).secrets if hidden.secrets.covering(path) is not None]

    def _hidden_error(self, path: str, secret: str) -> FolderError:
        return FolderError(f"{path} is hidden, since it may hold a secret. {self.how_to_reveal(secret)}")

    def _open(self, resolved: str) -> AbstractContextManager[int]:
        return nofollow.open_folder(os.path.join(self.root, resolved))

    @contextmanager
    def _lock_for_writing(self, path: str) -> Iterator[str]:
        """Refuse a protected path, and hold the file's lock for any other. Gives the resolved path."""
        resolved = self.resolve(path)
        real = os.path.join(self.root, resolved)
        if not resolved or path.endswith(("/", os.sep)):
            raise FolderError(f"Cannot write {path or '.'}: it names a folder.", advice="Add a file's name.")
        with self.translate_errors("write", path):
            if bounds.is_within_any(real, bounds.instruction_paths(self.root, self.skill_paths)):
                raise errors.protected(path, "the agent cannot change its instructions or skills")
            if bounds.is_within_any(real, install.code_places(self.root)):
                raise errors.protected(path, "it is part of Wisp, or of the Python that runs it")
            if Programs(self.root, self.programs).covers(real):
                raise errors.protected(path, errors.CONNECTORS_CODE)
            if self._belongs_to_git(resolved) or "/.git/" in bounds.normcase("/" + os.path.normpath(path)):
                raise errors.protected(path, "the agent cannot change git's own files")
            with _write_locks_guard:
                lock = _write_locks.setdefault(bounds.normcase(real), threading.Lock())
            with lock:
                yield resolved

    def _walk(self, path: str, enter: Callable[[DirEntry], bool]) -> Iterator[tuple[int, DirEntry]]:
        hidden = self.hidden()
        start = self._resolve(path, hidden)
        with self.translate_errors("list", path or "."), self._open(start) as top:
            yield from Lister(hidden, self.passed_over).walk(top, start, enter)

    def _belongs_to_git(self, resolved: str) -> bool:
        if "/.git/" in bounds.normcase("/" + resolved):
            return True
        parts = resolved.split("/")
        entries = ("/".join([*parts[:depth], ".git"]) for depth in range(len(parts)))
        paths = [path for entry in entries if self.exists(entry) for path in self.git_control_paths(entry)]
        return bounds.is_within_any(os.path.join(self.root, resolved), paths)

    def _check_root(self) -> None:
        if os.path.realpath(self.root) != self.root or not os.path.isdir(self.root):
            raise FolderError(
                "The Project's folder is gone: it was moved or deleted.",
                missing=True,
                advice="Say so in your answer.",
            )


def _save(
    root: int,
    path: str,
    data: bytes | BinaryIO,
    atomic: AtomicWrite | None,
    last_check: Callable[[], object] = lambda: None,
) -> None:
    if isinstance(data, bytes):
        nofollow.check_size(len(data), MAX_FILE_BYTES)
    atomic = atomic or AtomicWrite()
    atomic.run(root, path, data, last_check)
    if atomic.sync_error:
        log.error("file.sync_failed", errno=atomic.sync_error.errno)
