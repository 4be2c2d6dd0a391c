"""Whether the home is well: sound, and able to take a Run's writes.

SQLite's check for damage reads the whole database. So a start waits for it only if the database is small, or
if damage has been seen before. Otherwise it runs in the background, and until it has ended a read or a write
may be the first to meet the damage. Whichever finds it, nothing more is written and the Runtime stops.
"""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

from wisp.failures import ConfigError, NoRoomError, StorageError, first_cause
from wisp.store.database import DAMAGE_MARK, Database, check_integrity
from wisp.store.errors import is_damage
from wisp.store.store import Store
from wisp.system.disk import NO_ROOM

MAX_BYTES_CHECKED_AT_START = 8 * 2**20
FIRST_CHECK_SECONDS = 5  # so that it does not compete with the Runs that were waiting for the start
CHECK_INTERVAL_SECONDS = 24 * 3600
_PROBE_BYTES = 2**18  # a little more than a plain Run writes


async def check_at_start(database: Database) -> None:
    mark = os.path.join(database.folder, DAMAGE_MARK)
    if os.path.exists(mark) or database.size() <= MAX_BYTES_CHECKED_AT_START:
        await database.scan(check_integrity)
        with suppress(FileNotFoundError):
            os.unlink(mark)


async def keep_checking(database: Database) -> None:
    pause = FIRST_CHECK_SECONDS if database.size() > MAX_BYTES_CHECKED_AT_START else CHECK_INTERVAL_SECONDS
    while True:
        await anyio.sleep(pause)
        pause = CHECK_INTERVAL_SECONDS
        with suppress(StorageError):  # damage has set `database.damaged`, and `storage_error` tells the rest
            await database.scan(check_integrity)


async def storage_error(store: Store) -> str | None:
    """Why a Run could not be stored now. What failed last time is tried again, as it may work by now."""
    try:
        store.db.check_usable()
        await anyio.to_thread.run_sync(_probe, store.db.folder, limiter=store.db.threads)
        if store.db.has_failed:
            await store.db.sync()
        if store.audit.has_failed:
            await store.audit.check_writable()
    except OSError as error:
        return f"the home cannot be written: {error.strerror}"
    except StorageError as error:
        return str(error)
    return None


def _probe(folder: str) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_PROBE_BYTES))


def damaged(home_dir: str) -> ConfigError:
    return ConfigError(
        f"wisp.db in {home_dir} is damaged: restore a backup with `wisp restore`, or move wisp.db away and"
        " start without its Sessions, keys and Rules with `wisp serve --accept-loss`"
    )


@contextmanager
def explaining(home_dir: str, if_damaged: str | None = None) -> Iterator[None]:
    """Turn an error that comes of damage or of a full disk, however it was wrapped, into one that says so."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = first_cause(error)
        while cause:
            if is_damage(cause):
                raise (ConfigError(if_damaged) if if_damaged else damaged(home_dir)) from None
            if _is_lack_of_room(cause, home_dir):
                raise NoRoomError(f"there is no room left in {home_dir}: free some on its disk") from None
            cause = cause.__cause__ or cause.__context__
        raise


def _is_lack_of_room(error: BaseException, home_dir: str) -> bool:
    if not isinstance(error, sqlite3.OperationalError):
        return isinstance(error, OSError) and error.errno in NO_ROOM
    try:  # SQLite reports a quota, or no room for its shared memory, as it does a failing disk
        _probe(home_dir)
    except OSError as refusal:
        return refusal.errno in NO_ROOM
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
