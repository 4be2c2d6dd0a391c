"""The webhooks, and the outbox of deliveries that wait to be sent to them.

A delivery is a row that is committed together with what it announces, and deleted only once its receiver has
taken it or it has been given up. So a crash can repeat a delivery, but cannot lose one.

A dead receiver's backlog can be long, so nothing here reads or deletes all of it at once, and the database's
triggers keep its count. The webhooks themselves are few, and a copy of them stays in memory.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import anyio

from wisp.records.clock import new_id, now, rfc3339
from wisp.records.runs import Session
from wisp.store.database import Change, Database
from wisp.text.jsontext import Json, dumps

_BATCH = 200  # deliveries deleted in one commit, for which a Run's own commit may have to wait

_COLUMNS = "id, url, secret, project_root, created_at, events, headers"
# Adds nothing if the webhook was removed while this change waited for its commit.
_ENQUEUE = """INSERT INTO deliveries (webhook_id, id, session_id, paused_before, body)
    SELECT id, ?2, ?3, paused_ms, ?4 FROM webhooks WHERE id = ?1"""
_DELETE = "DELETE FROM deliveries WHERE id = ?"


class Webhook(NamedTuple):
    id: str
    url: str
    secret: str
    project_root: str | None  # None for every Project
    created_at: int
    events: Sequence[str]
    headers: Mapping[str, str] = {}  # as secret as `secret`

    def hears(self, event: str, project_root: str) -> bool:
        return event in self.events and self.project_root in (None, project_root)


class ReceiverHealth(NamedTuple):
    pending: int = 0
    failed: int = 0
    last_error: str | None = None


class Delivery(NamedTuple):
    id: str
    webhook_id: str
    tries: int
    due_at: int  # 0 until its first try


class Webhooks:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.all = self._read()
        self.changed = anyio.Event()  # set, and replaced, whenever `all` changes

    def get(self, webhook_id: str) -> Webhook | None:
        return next((webhook for webhook in self.all if webhook.id == webhook_id), None)

    def health(self, webhook_id: str) -> ReceiverHealth:
        sql = "SELECT pending, failed, last_error FROM webhooks WHERE id = ?"
        row = self._db.row(sql, webhook_id)
        return ReceiverHealth(*row) if row else ReceiverHealth()

    async def add(self, webhook: Webhook) -> None:
        sql = f"INSERT INTO webhooks ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        row = webhook._asdict() | {"events": dumps(webhook.events), "headers": dumps(webhook.headers)}
        await self._change((sql, tuple(row.values())))

    async def remove(self, webhook_id: str) -> None:
        """The webhook goes last, so that a crash on the way leaves no delivery without one."""
        some = "DELETE FROM deliveries WHERE id IN (SELECT id FROM deliveries WHERE webhook_id = ? LIMIT ?)"
        while await self._db.write((some, (webhook_id, _BATCH))) == _BATCH:
            pass
        await self._change(
            ("DELETE FROM deliveries WHERE webhook_id = ?", (webhook_id,)),
            ("DELETE FROM webhooks WHERE id = ?", (webhook_id,)),
        )
        await self._db.truncate_wal()

    async def _change(self, *changes: Change) -> None:
        await self._db.write(*changes)
        self.reload()

    def reload(self) -> None:
        """For a caller that has committed a change to the webhooks."""
        self.all = self._read()
        self.changed.set()
        self.changed = anyio.Event()

    def _read(self) -> tuple[Webhook, ...]:
        rows = self._db.rows(f"SELECT {_COLUMNS} FROM webhooks ORDER BY id")
        return tuple(
            Webhook(webhook_id, url, secret, root, created_at, json.loads(events), json.loads(headers))
            for webhook_id, url, secret, root, created_at, events, headers in rows
        )

    # Filling the outbox.

    def hears(self, event: str, project_root: str) -> bool:
        return any(webhook.hears(event, project_root) for webhook in self.all)

    def announce(self, event: str, session: Session, data: Json) -> list[Change]:
        """A delivery for each webhook that hears `event`. Commit them together with what they announce."""
        hearing = [webhook for webhook in self.all if webhook.hears(event, session.project_root)]
        if not hearing:
            return []
        body = payload(event, data)
        return [(_ENQUEUE, (webhook.id, new_id("msg"), session.id, body)) for webhook in hearing]

    def drop_unsent(self, session_id: str) -> Change:
        return "DELETE FROM deliveries WHERE session_id = ?", (session_id,)

    # Emptying it.

    def on_enqueued(self, callback: Callable[[str], None]) -> None:
        """Have `callback` called with a webhook's id whenever a delivery to it has been committed."""
        self._db.after_commit(_ENQUEUE, lambda values: callback(str(values[0])))

    def next_delivery(self, webhook_id: str, due_after: int = -1) -> Delivery | None:
        """Those not yet tried come first, so that the ones which a receiver refuses cannot hold them up."""
        sql = f"""SELECT {", ".join(Delivery._fields)} FROM deliveries WHERE webhook_id = ? AND due_at > ?
            ORDER BY due_at, rowid LIMIT 1"""
        row = self._db.row(sql, webhook_id, due_after)
        return Delivery(*row) if row else None

    def body(self, delivery: Delivery) -> bytes | None:
        """None if its Session has just been deleted."""
        row = self._db.row("SELECT body FROM deliveries WHERE id = ?", delivery.id)
        return bytes(row[0]) if row else None

    def held_up_for(self, webhook_id: str, paused_ms: int) -> list[str]:
        """The ids of one batch of the deliveries that have waited through this much of `add_pause`."""
        sql = """SELECT id FROM deliveries WHERE webhook_id = ?1
            AND paused_before <= (SELECT paused_ms FROM webhooks WHERE id = ?1) - ?2 LIMIT ?3"""
        return [row[0] for row in self._db.rows(sql, webhook_id, paused_ms, _BATCH)]


def payload(event: str, data: Json) -> bytes:
    return dumps({"type": event, "timestamp": rfc3339(now()), "data": data}).encode()


def delivered(delivery: Delivery) -> list[Change]:
    recovered = "UPDATE webhooks SET last_error = NULL WHERE id = ?"
    return [(_DELETE, (delivery.id,)), (recovered, (delivery.webhook_id,))]


def note_error(webhook_id: str, error: str) -> Change:
    return "UPDATE webhooks SET last_error = ? WHERE id = ?", (error, webhook_id)


def add_pause(webhook_id: str, paused_ms: int) -> Change:
    return "UPDATE webhooks SET paused_ms = paused_ms + ? WHERE id = ?", (paused_ms, webhook_id)


def postpone(delivery: Delivery, due_at: int) -> Change:
    return "UPDATE deliveries SET tries = tries + 1, due_at = ? WHERE id = ?", (due_at, delivery.id)


def give_up(webhook_id: str, delivery_id: str) -> list[Change]:
    # `changes()` is what the DELETE removed, which is nothing if the Session has been deleted meanwhile.
    count = "UPDATE webhooks SET failed = failed + changes() WHERE id = ?"
    return [(_DELETE, (delivery_id,)), (count, (webhook_id,))]
