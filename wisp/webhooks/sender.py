"""Empties the outbox. Each webhook has a worker of its own, which sends one delivery at a time.

A try can fail because of that delivery or because of the receiver, so there are two backoffs:

- The delivery is postponed, for longer after each try, and given up after `MAX_TRIES`. Others pass it.
- Once different deliveries fail in a row, and not by a refusal, the receiver seems to be down, and the worker
  pauses between tries. A dead receiver therefore gets a trickle, however long its backlog. Most of that
  backlog never gets a try of its own, so a delivery is also given up once it has waited through so many
  failed tries that their pauses add up to a day.

Only a failed try gives anything up, and the clock never does. So a suspend or a wrong date loses nothing.
"""

import math
from contextlib import aclosing
from functools import partial
from itertools import count

import anyio

from wisp import log, metrics
from wisp.concurrency.tasks import backoff, supervise
from wisp.failures import StorageError
from wisp.http.client import Client
from wisp.records.clock import now
from wisp.store import webhooks
from wisp.store.database import Change
from wisp.store.store import Store
from wisp.store.webhooks import Delivery, Webhook
from wisp.webhooks.request import Failure, post

MAX_TRIES = 35  # a little over a day, by default
MAX_PAUSED_MS = 24 * 3600 * 1000
_MAX_WAIT_SECONDS = 3600
_MAX_PAUSE_BASES = 12  # a minute by default, so that a receiver which is back is soon noticed
_JITTER = 0.1
_NEVER_DUE_AFTER_MS = 2 * 1000 * _MAX_WAIT_SECONDS  # unless the clock was ahead at the try
_MAX_SLEEP_SECONDS = 60  # a sleep does not count the time that the machine is suspended


async def send_all(store: Store, retry_base_ms: int) -> None:
    """Keep one worker running for each webhook, as they are added and removed."""
    workers: dict[str, _Worker] = {}

    def wake(webhook_id: str) -> None:
        if webhook_id in workers:  # one that has yet to start will find the delivery by itself
            workers[webhook_id].enqueued.set()

    store.webhooks.on_enqueued(wake)
    async with aclosing(Client()) as client, anyio.create_task_group() as group:
        while True:
            wanted = {webhook.id: webhook for webhook in store.webhooks.all}
            for removed in workers.keys() - wanted.keys():
                workers.pop(removed).scope.cancel()
            for added in wanted.keys() - workers.keys():
                workers[added] = _Worker(store, client, wanted[added], retry_base_ms / 1000)
                group.start_soon(workers[added].run)
            await store.webhooks.changed.wait()


class _Worker:
    def __init__(self, store: Store, client: Client, webhook: Webhook, base_seconds: float) -> None:
        self.scope = anyio.CancelScope()
        self.enqueued = anyio.Event()
        self._db = store.db
        self._outbox = store.webhooks
        self._client = client
        self._webhook = webhook
        self._backoff = partial(backoff, first=base_seconds, jitter=_JITTER)
        self._longest_pause = min(_MAX_PAUSE_BASES * base_seconds, _MAX_WAIT_SECONDS)

    async def run(self) -> None:
        with self.scope:
            await supervise("webhook", self._send_forever)

    async def _send_forever(self) -> None:
        failures = 0  # in a row, not counting one delivery that fails again and again
        last_failed = None
        pause = 0.0
        while True:
            delivery = await self._next_due()
            if (body := self._outbox.body(delivery)) is None:
                continue
            failure = await post(self._client, self._webhook, delivery.id, body)
            if failure:
                await self._record_failure(delivery, failure)
            else:
                await self._commit(*webhooks.delivered(delivery))
                metrics.WEBHOOK_DELIVERIES.add("delivered")
            if not failure or failure.is_refusal:
                failures, last_failed, pause = 0, None, 0.0
                continue
            if pause:
                await self._give_up_backlog(pause)
            if delivery.id != last_failed:
                failures += 1
                last_failed = delivery.id
            pause = self._backoff(failures - 1, longest=self._longest_pause) if failures > 1 else 0.0
            pause = max(pause, min(failure.retry_after, _MAX_WAIT_SECONDS))
            await anyio.sleep(pause)

    async def _next_due(self) -> Delivery:
        while True:
            self.enqueued = anyio.Event()
            delivery = self._outbox.next_delivery(self._webhook.id)
            if not delivery:
                await self.enqueued.wait()
            elif delivery.due_at <= now():
                return delivery
            elif stranded := self._outbox.next_delivery(self._webhook.id, now() + _NEVER_DUE_AFTER_MS):
                return stranded
            else:
                with anyio.move_on_after(min((delivery.due_at - now()) / 1000, _MAX_SLEEP_SECONDS)):
                    await self.enqueued.wait()

    async def _record_failure(self, delivery: Delivery, failure: Failure) -> None:
        webhook_id = self._webhook.id
        log.info("webhook.try_failed", webhookId=webhook_id, deliveryId=delivery.id, cause=failure.message)
        error = webhooks.note_error(webhook_id, failure.message)
        if delivery.tries + 1 >= MAX_TRIES:
            await self._give_up([delivery.id], error)
        else:
            wait = self._backoff(delivery.tries + 1, longest=_MAX_WAIT_SECONDS)
            await self._commit(error, webhooks.postpone(delivery, now() + math.ceil(1000 * wait)))
            metrics.WEBHOOK_DELIVERIES.add("postponed")

    async def _give_up_backlog(self, pause: float) -> None:
        """The receiver is still down after a pause of this many seconds."""
        await self._commit(webhooks.add_pause(self._webhook.id, math.ceil(1000 * pause)))
        while expired := self._outbox.held_up_for(self._webhook.id, MAX_PAUSED_MS):
            await self._give_up(expired)

    async def _give_up(self, delivery_ids: list[str], *along: Change) -> None:
        changes = [change for each in delivery_ids for change in webhooks.give_up(self._webhook.id, each)]
        await self._commit(*changes, *along)
        metrics.WEBHOOK_DELIVERIES.add("failed", amount=len(delivery_ids))
        log.warning("webhook.gave_up", webhookId=self._webhook.id, deliveries=len(delivery_ids))

    async def _commit(self, *changes: Change) -> None:
        """Waits out a full disk. Going on would send the same delivery again and again."""
        for failures in count(1):
            try:
                await self._db.write(*changes)
            except StorageError:
                await anyio.sleep(backoff(failures))
            else:
                return
