"""Tool calls, each a row. They are found by their turn, and go with its Runs."""

import json

from wisp.records.calls import Call, CallState, Handover, Preview, Result, Wait
from wisp.records.runs import Run
from wisp.records.taint import Taint
from wisp.store import parts
from wisp.store.database import Change, Database, Row
from wisp.text.jsontext import Json, dumps

_COLUMNS = ", ".join(Call._fields)
_SELECT = f"SELECT {_COLUMNS} FROM calls WHERE turn_id = ?"
_SAVE = f"""INSERT OR REPLACE INTO calls (wait_id, handover_id, {_COLUMNS})
    VALUES (?, ?{", ?" * len(Call._fields)})"""
_WAITING = f"state IN ('{CallState.WAITING}', '{CallState.HANDED_OVER}')"
_ASKED = f"""({_WAITING} OR state = '{CallState.ANSWERED}'
    OR (state = '{CallState.READY}' AND wait_id IS NOT NULL))"""


class CallTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def of_turn(self, turn_id: str) -> list[Call]:
        return [_call(row) for row in self._db.rows(f"{_SELECT} ORDER BY number", turn_id)]

    def of_park(self, run: Run) -> list[Call]:
        """The calls that a parked Run has asked about: those that wait, and those that have their answer."""
        asked = [_call(row) for row in self._db.rows(f"{_SELECT} AND {_ASKED} ORDER BY number", run.turn_id)]
        asked = [call for call in asked if not (call.is_handed_over and call.is_for_a_child)]
        return [call for call in asked if call.is_handed_over] or asked  # decisions came at an earlier park

    def waiting(self, run: Run) -> list[Call]:
        return [_call(row) for row in self._db.rows(f"{_SELECT} AND {_WAITING} ORDER BY number", run.turn_id)]

    def count_waiting(self, run: Run) -> int:
        sql = f"SELECT count(*) FROM calls WHERE turn_id = ? AND {_WAITING}"
        return int(self._db.rows(sql, run.turn_id)[0][0])

    def has_handover(self, run: Run) -> bool:
        """Whether the Run waits for its caller, and not for a person."""
        sql = "SELECT 1 FROM calls WHERE turn_id = ? AND state = ?"
        return bool(self._db.row(sql, run.turn_id, CallState.HANDED_OVER))

    def grants_used(self, turn_id: str) -> list[int]:
        sql = "SELECT grant FROM calls WHERE turn_id = ? AND grant IS NOT NULL AND state != ?"
        return [grant for (grant,) in self._db.rows(sql, turn_id, CallState.VOID)]

    def with_wait(self, run: Run, wait_id: str) -> Call | None:
        row = self._db.row(f"{_SELECT} AND run_id = ? AND wait_id = ?", run.turn_id, run.id, wait_id)
        return _call(row) if row else None

    def with_handover(self, run: Run, handover_id: str) -> Call | None:
        row = self._db.row(f"{_SELECT} AND run_id = ? AND handover_id = ?", run.turn_id, run.id, handover_id)
        return _call(row) if row else None


def save(call: Call) -> Change:
    row = call._asdict()
    row["argument_types"] = dumps(call.argument_types)
    row["wait"] = dumps(call.wait._asdict()) if call.wait else None
    row["handover"] = _handover_json(call.handover) if call.handover else None
    return _SAVE, (call.wait and call.wait.id, call.handover and call.handover.id, *row.values())


def _call(row: Row) -> Call:
    fields = dict(zip(Call._fields, row, strict=True))
    fields["argument_types"] = json.loads(fields["argument_types"])
    fields["ok"] = bool(fields["ok"])
    fields["wait"] = _wait(json.loads(fields["wait"])) if fields["wait"] else None
    fields["handover"] = _handover(json.loads(fields["handover"])) if fields["handover"] else None
    return Call(**fields)


def _wait(fields: Json) -> Wait:
    preview, taint = fields.pop("preview", None), fields.pop("tainted_by", None)
    return Wait(**fields, preview=preview and Preview(*preview), tainted_by=taint and Taint(*taint))


def _handover_json(handover: Handover) -> str:
    result = handover.result and [handover.result.text, parts.as_blocks(handover.result.attachments)]
    return dumps(handover._asdict() | {"result": result})


def _handover(fields: Json) -> Handover:
    if stored := fields.pop("result"):
        text, blocks = stored
        fields["result"] = Result(
            text, [part for part in parts.of_blocks(blocks) if not isinstance(part, str)]
        )
    return Handover(**fields)
