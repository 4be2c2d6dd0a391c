"""The rows of each Project's record: the files as last seen, the calls that are open, and turns' changes.

Paths are stored as bytes, since a file's name need not be text.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wisp.records.changes import Entry, FileChange, Subject, Version, Watch
from wisp.records.clock import new_id
from wisp.store.database import Change, Database

MAX_ARTIFACTS = 1000

_VERSIONS = "before_mode, before_size, before_digest, after_mode, after_size, after_digest"
_IS_FILE = "& 61440 = 32768"  # S_ISREG, of the mode before it
_ARTIFACTS = f"""SELECT path, record_id, after_digest FROM changes AS this INDEXED BY changes_by_turn
    WHERE turn_id = ?1 AND subject = 'file' AND pinned AND after_mode {_IS_FILE}
    AND (before_mode != after_mode OR coalesce(before_digest != after_digest, 1))
    AND NOT EXISTS (
        SELECT 1 FROM changes WHERE turn_id = ?1 AND path = this.path AND pinned AND seq > this.seq)
    ORDER BY seq LIMIT {MAX_ARTIFACTS}"""
_HAS_RUNS = """EXISTS (SELECT 1 FROM sessions JOIN runs ON runs.session_id = sessions.id
    WHERE sessions.project_root = records.project_root)"""
# A change that goes on from the turn's last one to that path replaces its `after`.
_EXTEND = """UPDATE changes SET after_mode = ?9, after_size = ?10, after_digest = ?11
    WHERE seq = (SELECT max(seq) FROM changes WHERE turn_id = ?2 AND path = ?3 AND subject = ?4)
    AND record_id = ?1 AND pinned = ?5 AND after_mode = ?6 AND after_size = ?7 AND after_digest = ?8"""
_ADD_UNLESS_EXTENDED = f"""INSERT INTO changes (record_id, turn_id, path, subject, pinned, {_VERSIONS})
    SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11
    WHERE changes() = 0 AND EXISTS (SELECT 1 FROM runs WHERE id = ?2)"""  # the turn may have been erased


class Artifact(NamedTuple):
    path: str
    record_id: str
    digest: str | None


class ChangeTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    # Records.

    def record_of(self, project_root: str) -> str | None:
        row = self._db.row("SELECT id FROM records WHERE project_root = ?", project_root)
        return str(row[0]) if row else None

    async def add_record(self, project_root: str) -> None:
        sql = "INSERT OR IGNORE INTO records (id, project_root) VALUES (?, ?)"
        await self._db.write((sql, (new_id("rec"), project_root)))

    def held_bytes(self, record_id: str) -> int:
        """About how many are kept only because a turn's change refers to them."""
        return int(self._db.rows("SELECT held_bytes FROM records WHERE id = ?", record_id)[0][0])

    def has_runs(self, record_id: str) -> bool:
        return bool(self._db.row(f"SELECT 1 FROM records WHERE id = ? AND {_HAS_RUNS}", record_id))

    async def untidy_records(self, all_of_them: bool) -> list[str]:
        sql = f"""SELECT id FROM records WHERE ? OR untidy
            OR (NOT {_HAS_RUNS} AND EXISTS (SELECT 1 FROM record_files WHERE record_id = records.id))"""
        return await self._db.scan_ids(sql, (all_of_them,))

    def roots_with_watches(self) -> list[str]:
        sql = "SELECT project_root FROM records WHERE id IN (SELECT record_id FROM watches)"
        return [root for (root,) in self._db.rows(sql)]

    def watches(self, record_id: str) -> list[Watch]:
        rows = self._db.rows("SELECT id, turn_id, path FROM watches WHERE record_id = ?", record_id)
        return [Watch(id, turn_id, None if path is None else os.fsdecode(path)) for id, turn_id, path in rows]

    async def files(self, record_id: str) -> dict[str, Entry]:
        def read(connection: sqlite3.Connection) -> dict[str, Entry]:
            sql = "SELECT path, mode, size, digest, stamp FROM record_files WHERE record_id = ?"
            return {
                os.fsdecode(path): Entry(Version(mode, size, digest), stamp)
                for path, mode, size, digest, stamp in connection.execute(sql, (record_id,))
            }

        return await self._db.scan(read)

    async def sizes_in_changes(self, record_id: str) -> dict[str, int]:
        """By digest, the blobs that turns' changes refer to."""
        sql = """SELECT before_digest, before_size FROM changes WHERE record_id = ?1 AND before_digest != ''
            UNION SELECT after_digest, after_size FROM changes WHERE record_id = ?1 AND after_digest != ''"""
        return await self._db.scan(lambda connection: dict(connection.execute(sql, (record_id,))))

    async def changed_paths(self, record_id: str) -> list[str]:
        sql = "SELECT DISTINCT path FROM changes WHERE record_id = ?"
        return await self._db.scan(
            lambda db: [os.fsdecode(path) for (path,) in db.execute(sql, (record_id,))]
        )

    # A turn's changes.

    async def of_turn(self, turn_id: str) -> list[FileChange]:
        """In the order in which they were made."""

        def read(connection: sqlite3.Connection) -> list[FileChange]:
            sql = f"SELECT path, subject, pinned, {_VERSIONS} FROM changes WHERE turn_id = ? ORDER BY seq"
            return [
                FileChange(os.fsdecode(path), Version(*rest[:3]), Version(*rest[3:]), subject, bool(pinned))
                for path, subject, pinned, *rest in connection.execute(sql, (turn_id,))
            ]

        return await self._db.scan(read)

    def artifacts(self, turn_id: str) -> list[Artifact]:
        rows = self._db.rows(_ARTIFACTS, turn_id)
        return [Artifact(os.fsdecode(path), record_id, digest) for path, record_id, digest in rows]

    def repository_fate(self, turn_id: str, repository: str) -> str | None:
        """Whether the turn has made or destroyed that repository, whichever it did first."""
        sql = "SELECT subject FROM changes WHERE turn_id = ? AND path = ? AND subject IN (?, ?) ORDER BY seq"
        row = self._db.row(
            sql, turn_id, os.fsencode(repository), Subject.NEW_REPOSITORY, Subject.LOST_REPOSITORY
        )
        return str(row[0]) if row else None


def blobs_of_changes(connection: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    """Each one's record and digest."""
    sql = """SELECT record_id, before_digest FROM changes WHERE before_digest != ''
        UNION SELECT record_id, after_digest FROM changes WHERE after_digest != ''"""
    return connection.execute(sql)


def add(record_id: str, turn_id: str, change: FileChange) -> list[Change]:
    what = os.fsencode(change.path), change.subject, change.pinned, *change.before, *change.after
    return [(sql, (record_id, turn_id, *what)) for sql in (_EXTEND, _ADD_UNLESS_EXTENDED)]


def save_file(record_id: str, path: str, entry: Entry | None) -> Change:
    if entry is None:
        return "DELETE FROM record_files WHERE record_id = ? AND path = ?", (record_id, os.fsencode(path))
    values = record_id, os.fsencode(path), *entry.version, entry.stamp
    return "INSERT OR REPLACE INTO record_files VALUES (?, ?, ?, ?, ?, ?)", values


def forget_files(record_id: str) -> Change:
    return "DELETE FROM record_files WHERE record_id = ?", (record_id,)


def erase_bytes(record_id: str, paths: Sequence[str]) -> list[Change]:
    """Leave nothing that refers to the blobs of these paths. An empty digest stands for no bytes."""
    unrefer = """UPDATE changes SET before_digest = CASE before_digest WHEN '' THEN '' END,
        after_digest = CASE after_digest WHEN '' THEN '' END
        WHERE record_id = ? AND hex(path) IN (SELECT value FROM json_each(?))"""
    listed = json.dumps([os.fsencode(path).hex().upper() for path in paths])
    return [(unrefer, (record_id, listed)), *(save_file(record_id, path, None) for path in paths)]


def open_watch(record_id: str, watch: Watch) -> Change:
    path = None if watch.path is None else os.fsencode(watch.path)
    return "INSERT INTO watches VALUES (?, ?, ?, ?)", (watch.id, record_id, watch.turn_id, path)


def close_watch(watch: Watch) -> Change:
    return "DELETE FROM watches WHERE id = ?", (watch.id,)


def mark_untidy(record_id: str, more_held_bytes: int) -> Change:
    sql = "UPDATE records SET untidy = 1, held_bytes = held_bytes + ? WHERE id = ?"
    return sql, (more_held_bytes, record_id)


def mark_tidy(record_id: str) -> Change:
    return "UPDATE records SET untidy = 0 WHERE id = ?", (record_id,)


def set_held_bytes(record_id: str, held_bytes: int) -> Change:
    return "UPDATE records SET held_bytes = ? WHERE id = ?", (held_bytes, record_id)


def delete_of_turns(turns: str, value: str) -> list[Change]:
    """`turns` is SQL for their ids, which takes `value`."""
    untidy = f"""UPDATE records SET untidy = 1
        WHERE id IN (SELECT record_id FROM changes WHERE turn_id IN ({turns}))"""
    deletes = [
        f"DELETE FROM {table} WHERE turn_id IN ({turns})" for table in ("changes", "watches", "turn_marks")
    ]
    return [(sql, (value,)) for sql in (untidy, *deletes)]


def forget_unchanged_files() -> list[Change]:
    """For a home that was restored, since a backup holds no copies of them."""
    return [("DELETE FROM record_files", ()), ("DELETE FROM watches", ())]
