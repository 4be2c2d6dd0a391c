"""Moving all that the database holds of a Project to another path, and the list of past moves.

Any table that has a `project_root` column is found and moved, so a new one needs no code here. Unless it is a
`ProjectTable`, a copy of it in memory must be read again in `move`.
"""

import sqlite3
from typing import NamedTuple

from wisp.records.moves import Move, is_under
from wisp.store import tokens, usage
from wisp.store.database import Change, Database
from wisp.store.projects import ProjectTable
from wisp.store.store import Store
from wisp.text.jsontext import Json

_TABLES = """SELECT tables.name FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
    WHERE tables.type = 'table' AND columns.name = 'project_root'"""
# These outlast a Project's Sessions and the owner cannot delete them, so they are in no move's way.
LEFTOVERS = {"usage", "records", "marks"}
# A record with no Session holds no turn's changes. Under a root that is no path, the next sweep empties it.
_SET_RECORD_ASIDE = "UPDATE records SET project_root = id WHERE project_root = ?"


class Mention(NamedTuple):
    table: str
    root: str


async def mentions(store: Store) -> list[Mention]:
    """Each Project that each table knows."""

    def read(db: sqlite3.Connection) -> list[Mention]:
        queries = {name: f"SELECT DISTINCT project_root FROM {name}" for (name,) in db.execute(_TABLES)}
        queries["usage"] = usage.PROJECTS
        return [Mention(table, root) for table, sql in queries.items() for (root,) in db.execute(sql) if root]

    await store.db.flush()
    found = await store.db.scan(read)
    return found + [
        Mention("tokens", root) for each in store.tokens.by_id.values() for root in each.caller.projects
    ]


async def move(store: Store, move: Move, stored: list[Mention]) -> None:
    """One commit. The caller holds the `changing` locks of the tokens and of the Projects' settings."""
    changes: list[Change] = [("INSERT INTO moves (old, new) VALUES (?, ?)", move)]
    for table, root in stored:
        if table == "records" and is_under(root, move.new):
            changes.append((_SET_RECORD_ASIDE, (root,)))
    for table, root in (each for each in stored if is_under(each.root, move.old)):
        if table == "usage":
            changes += usage.merge_project(root, move.apply(root))
        elif table != "tokens":
            sql = f"UPDATE OR REPLACE {table} SET project_root = ? WHERE project_root = ?"
            changes.append((sql, (move.apply(root), root)))
    changes += store.marks.copy_from_around(move.old, move.new)
    for root, settings in store.project_settings.by_root.items():
        if is_under(root, move.old):
            changes.append(store.project_settings.change(move.apply(root), _moved_settings(settings, move)))
    moved_tokens = {
        token_id: token._replace(
            caller=token.caller._replace(projects=sorted(map(move.apply, token.caller.projects)))
        )
        for token_id, token in store.tokens.by_id.items()
    }
    await store.db.write(*changes, *map(tokens.save, moved_tokens.values()))

    store.tokens.by_id.update(moved_tokens)
    store.rules.reload()
    store.marks.reload()
    store.webhooks.reload()
    for part in vars(store).values():
        if isinstance(part, ProjectTable):
            part.reload()


def _moved_settings(settings: Json, move: Move) -> Json:
    """The shell's paths follow, where they were inside the folder."""
    moved = dict(settings)
    for name in settings.keys() & {"bashReadPaths", "bashPath"}:
        moved[name] = list(map(move.apply, settings[name]))
    if settings.get("bashRepository"):
        moved["bashRepository"] = move.apply(settings["bashRepository"])
    return moved


def is_latest(database: Database, move: Move) -> bool:
    """Whether this very move is the last that concerned either of its folders."""
    return next((past for past in _newest_first(database) if {*past} & {*move}), None) == move


def key_root(database: Database, root: str) -> str:
    """The path that a Project had before any move, from which the CLI makes its Sessions' keys.

    Those keys are hashes, and so are the keys of deleted Sessions, so a move cannot rewrite them. Instead the
    two folders swap this name. A new Project at the old path then meets none of the moved one's keys.
    """
    for past in _newest_first(database):
        root = past.swap(root)
    return root


def _newest_first(database: Database) -> list[Move]:
    return [Move(*row) for row in database.rows("SELECT old, new FROM moves ORDER BY seq DESC")]
