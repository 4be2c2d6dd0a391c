"""Following a Project's folder to its new path.

The database moves in one commit, and then the Connectors, which have a file of their own. After a kill
between the two, the same request finds its move in the database, and does the rest.
"""

from wisp.api.handler import Call, Parts
from wisp.failures import Refusal, invalid
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.callers import OWNER
from wisp.records.moves import Move, is_under
from wisp.store import moves
from wisp.store.moves import Mention


async def move_project(wisp: Parts, call: Call) -> Response:
    body, store = call.body(), wisp.store
    new = await resolve_root(body["to"], field="to")
    move = Move(await _old_root(wisp, body["from"], new), new)
    if is_under(move.old, move.new) or is_under(move.new, move.old):
        raise invalid("from and to must differ, and neither may hold the other: go by way of a third folder.")
    async with store.tokens.changing, store.project_settings.changing:
        with wisp.sessions.moving(move):
            _check_idle(wisp, move.old)
            stored = await moves.mentions(store)
            if any(is_under(each.root, move.old) for each in stored) or not moves.is_latest(store.db, move):
                _check_known(move, stored + _of_connectors(wisp))
                await moves.move(store, move, stored)
            await wisp.connectors.move(move)
    return json_response({"from": move.old, "to": move.new})


async def get_key_root(wisp: Parts, call: Call) -> Response:
    root = call.query["projectRoot"]
    may_know = call.caller is OWNER or root in call.caller.projects
    return json_response({"keyRoot": moves.key_root(wisp.store.db, root) if may_know else root})


async def _old_root(wisp: Parts, given: str, new: str) -> str:
    """As it is stored, if it is. It may since have become a link to the new path, or be another system's."""
    path, known = given.rstrip("/") or given, await moves.mentions(wisp.store) + _of_connectors(wisp)
    if any(is_under(each.root, path) for each in known) or moves.is_latest(wisp.store.db, Move(path, new)):
        return path
    return await resolve_root(given, must_exist=False, field="from")


def _of_connectors(wisp: Parts) -> list[Mention]:
    return [
        Mention("connectors", root) for each in wisp.connectors.by_name.values() for root in each.projects
    ]


def _check_idle(wisp: Parts, folder: str) -> None:
    sessions = [task.journal.session for task in wisp.executor.tasks.values()]
    sessions += filter(None, map(wisp.store.sessions.get, wisp.executor.parked))
    for session in sessions:
        if is_under(session.project_root, folder):
            advice = f"The Session {session.id} has an unfinished Run there: let it end, or cancel it."
            raise Refusal(409, "project_busy", advice)


def _check_known(move: Move, known: list[Mention]) -> None:
    if not any(is_under(each.root, move.old) for each in known):
        raise Refusal(404, "not_found", "Wisp has stored nothing under the old path.")
    if tables := {each.table for each in known if is_under(each.root, move.new)} - moves.LEFTOVERS:
        what = ", ".join(sorted(tables)).replace("_", " ")
        raise Refusal(
            409, "project_exists", f"Wisp already has {what} under the new path, and merges nothing."
        )
