"""A copy of the home as it was at one moment, made while Runs go on.

That moment is the start of a read transaction, which holds up no writer. SQLite copies what the transaction
sees into a file that has no name, so that not even a kill leaves conversations behind in it. On macOS and
Windows it needs one meanwhile, and the next start deletes what a kill has left. The audit's files only grow,
so their sizes at that moment stand for their contents. Of the record's blobs, which never change, only those
of turns' changes are taken.
"""

import os
import shutil
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import anyio

from wisp.failures import StorageError
from wisp.home import CONFIG_FILE
from wisp.store import blobs, changes
from wisp.store.backup import archive
from wisp.store.backup.archive import Member
from wisp.store.database import COPY_PREFIX, FILE, check_integrity
from wisp.store.store import Store
from wisp.system import disk

_PAGES_AT_ONCE = 4096
_ROOM_FOR_RUNS = 2 * 2**20
_copying = anyio.Lock()  # so that each copy knows how much room the others have left


async def take(store: Store, config_file: str) -> AsyncIterator[bytes]:
    """The archive's pieces. Raises StorageError, which is before the first of them."""
    home = Path(store.db.folder)

    def copy(source: sqlite3.Connection) -> AsyncIterator[bytes]:
        source.execute("BEGIN")
        audit = anyio.from_thread.run(store.audit.sizes_at, partial(_start_reading, source))
        documents = _documents(home, Path(config_file))
        check_integrity(source)  # or a damaged home would replace the owner's last good backup
        kept = [home / blobs.FOLDER / record / digest for record, digest in changes.blobs_of_changes(source)]
        return _stream(_copy_database(source, home), documents, audit, kept, store.db.threads)

    try:
        async with _copying:
            return await store.db.scan(copy)
    except OSError as error:
        raise StorageError(f"the home cannot be copied: {error.strerror}") from None


def _start_reading(source: sqlite3.Connection) -> None:
    source.execute("SELECT * FROM audit_written").fetchall()


def _documents(home: Path, config_file: Path) -> dict[str, bytes]:
    paths = {path.name: path for path in home.glob("*.json") if archive.NAMES.fullmatch(path.name)}
    documents = {}
    for name, path in (paths | {CONFIG_FILE: config_file}).items():
        with suppress(FileNotFoundError):
            documents[name] = path.read_bytes()
    return documents


def _copy_database(source: sqlite3.Connection, home: Path) -> BinaryIO:
    sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    (size,) = source.execute(sql).fetchone()
    needed = size + _ROOM_FOR_RUNS
    if shutil.disk_usage(home).free < needed:
        raise StorageError(f"a backup needs {needed // 2**20 + 1} MiB free on the home's disk")
    with ExitStack() as on_failure:
        path = home / f"{COPY_PREFIX}{os.urandom(8).hex()}"
        file = on_failure.enter_context(open(path, "x+b", opener=disk.private_opener))
        try:
            with closing(sqlite3.connect(path)) as target:
                # Apple's SQLite ignores OFF. The file is new, so the journal stays empty.
                target.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
                if disk.SQLITE_CAN_LOSE_ITS_NAME:
                    path.unlink()
                source.backup(target, pages=_PAGES_AT_ONCE, progress=lambda *_: _after_step(file))
        finally:
            path.unlink(missing_ok=True)
        on_failure.pop_all()
    return file


def _after_step(copy: BinaryIO) -> None:
    anyio.from_thread.check_cancelled()
    disk.sync(copy.fileno())  # or the system may write it all out at once, and hold up the Runs' commits


async def _stream(
    database: BinaryIO,
    documents: dict[str, bytes],
    audit: dict[str, int],
    kept: list[Path],
    threads: anyio.CapacityLimiter,
) -> AsyncIterator[bytes]:
    def members() -> Iterator[Member]:
        yield Member(FILE, database, os.fstat(database.fileno()).st_size)
        database.close()  # here in the thread, since it takes a while to free a large file
        yield from (Member(name, BytesIO(data), len(data)) for name, data in documents.items())
        for path, size in audit.items():
            with open(path, "rb") as file:
                yield Member(f"audit/{os.path.basename(path)}", file, size)
        for blob in kept:
            with suppress(FileNotFoundError), open(blob, "rb") as file:  # its Run may have been erased since
                yield Member("/".join(blob.parts[-3:]), file, os.fstat(file.fileno()).st_size)

    with database:
        pieces = archive.pack(members())
        while (piece := await anyio.to_thread.run_sync(next, pieces, None, limiter=threads)) is not None:
            yield piece
