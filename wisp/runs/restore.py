"""Fills an empty home from a backup.

The files are made ready in a folder inside the home, and then moved up. That folder goes last, and no Runtime
starts while it is there, so a restore that is killed leaves nothing that could be served.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

import anyio

from wisp import home
from wisp.failures import ConfigError, WispError
from wisp.records.runs import Status
from wisp.runs.recovery import end_runs
from wisp.store import blobs, changes, health, runs, tokens
from wisp.store.backup import archive
from wisp.store.database import RESERVE, check_integrity
from wisp.store.store import RESTORING, Store
from wisp.system import disk, lock

# What a home may hold before it is first served.
_NOT_DATA = {home.CONFIG_FILE, home.LOG_FILE, f"{home.LOG_FILE}.1", "bin", "lost+found"}
_NOT_DATA |= {lock.OWNER_LOCK, lock.FOLDER_LOCK}


def restore(file: BinaryIO, home_dir: str) -> int:
    """Returns how many Runs were under way or parked. A config that the home already has is kept."""
    members, folder = archive.unpack(file), Path(home_dir)
    staging = folder / RESTORING
    _check_empty(folder, members)
    with lock.hold(home_dir, "restore"):
        for leftover in _check_empty(folder, members):  # again, since a Runtime may have come and gone
            (shutil.rmtree if leftover.is_dir() else os.unlink)(leftover)
        disk.sync_folder(home_dir)
        with suppress(FileNotFoundError):
            shutil.rmtree(staging)
        try:
            disk.make_private_folder(str(staging))
            cancelled = _prepare(members, staging)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        for path in list(staging.iterdir()):
            if not os.path.lexists(folder / path.name):
                path.rename(folder / path.name)
        disk.sync_folder(home_dir)
        shutil.rmtree(staging)
        disk.sync_folder(home_dir)
    return cancelled


def _check_empty(folder: Path, members: dict[str, Iterator[bytes]]) -> list[Path]:
    """Returns what an interrupted restore has left, which is all that may be replaced."""
    names = set(os.listdir(folder)) - _NOT_DATA if folder.is_dir() else set()
    own = {RESTORING, RESERVE, "audit", blobs.FOLDER, *members} if RESTORING in names else set()
    if others := names - own:
        raise WispError(
            f"{folder} is not empty (it holds {min(others)}): move the whole folder away,"
            " or use another --home"
        )
    return [folder / name for name in names - {RESTORING}]


def _prepare(members: dict[str, Iterator[bytes]], staging: Path) -> int:
    for name, pieces in members.items():
        disk.make_private_folder(str((path := staging / name).parent))
        with open(path, "xb", opener=disk.private_opener) as file:
            file.writelines(pieces)
            file.flush()
            disk.sync(file.fileno())
        disk.sync_folder(str(path.parent))
    with suppress(ConfigError):  # `wisp serve` will say what is wrong with it
        settings = home.read_config(config_file := str(staging / home.CONFIG_FILE))
        if settings.pop("wispHome", None):  # it would lead back to the home that was backed up
            disk.write_private(config_file, json.dumps(settings, indent=2) + "\n")
    with health.explaining(str(staging.parent), "the archive's wisp.db is damaged: try an older backup"):
        return anyio.run(_end_turns, str(staging))


async def _end_turns(folder: str) -> int:
    """The home that was backed up may have gone on with any open turn, so this one must not."""
    store = Store(folder)
    with closing(store.db):
        await store.db.scan(check_integrity)
        await store.audit.reconcile(accept_loss=True)  # a row that was added by hand must not bar the way
        parked = (store.runs.get(park.run_id) for park in store.runs.parked().values())
        unfinished = [*store.runs.unfinished(), *filter(None, parked)]
        await end_runs(store, unfinished, Status.CANCELLED)
        await store.db.write(
            runs.make_failures_final(), ("DELETE FROM deliveries", ()), *changes.forget_unchanged_files()
        )
        suspended = (token._replace(enabled=False, old_until=0) for token in store.tokens.by_id.values())
        await store.db.write(*map(tokens.save, suspended))
        await store.db.truncate_wal()
    # Apple's SQLite keeps these two when it closes. What the log still holds is not in wisp.db.
    wal, index = Path(folder, "wisp.db-wal"), Path(folder, "wisp.db-shm")
    if wal.exists() and wal.stat().st_size:
        raise WispError(f"{folder} cannot be written: is its disk full?")
    wal.unlink(missing_ok=True)
    index.unlink(missing_ok=True)
    return len(unfinished)
