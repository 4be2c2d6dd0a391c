"""What an error from SQLite means. Only its code tells: a wrong column and a full disk share one class."""

import sqlite3

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_FILE_TROUBLE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOLFS,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)
# To SQLite, a quota that is used up is an error in writing like any other.
_MAYBE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class Damage(sqlite3.DatabaseError):
    """What a check has found, where SQLite raised nothing."""


def is_damage(error: BaseException | None) -> bool:
    return isinstance(error, Damage) or _primary_code(error) in _DAMAGE


def is_disk_fault(error: BaseException) -> bool:
    """Whether the files are to blame. Otherwise the statement is, and it would fail the same way again."""
    return is_damage(error) or _primary_code(error) in _FILE_TROUBLE


def may_be_full(error: BaseException | None) -> bool:
    return _extended_code(error) in _MAYBE_FULL


def _extended_code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK)


def _primary_code(error: BaseException | None) -> int:
    return _extended_code(error) & 0xFF
