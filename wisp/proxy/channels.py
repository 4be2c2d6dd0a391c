"""The Runtime's channels: the current one, and earlier ones for as long as something still uses them.

A channel's settings never change. New settings get a new channel, with a gate of its own, so a Run that
has leased a channel sends all its requests to one proxy. What belongs to an origin and not to the settings,
its login and its record in the ledger, is shared by all the channels to that origin.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup

from wisp.concurrency.tasks import Job, supervise
from wisp.config import Config
from wisp.http.client import Client
from wisp.proxy.attestation.ledger import Ledger
from wisp.proxy.channel import Channel
from wisp.proxy.login import Login
from wisp.proxy.logins import Logins


class Channels:
    """The constructor checks the settings, and sends nothing. It raises ConfigError."""

    def __init__(self, config: Config, client: Client, tasks: TaskGroup) -> None:
        self.client = client
        self.logins = Logins(config, client)
        self.ledger = Ledger(config.wisp_home)
        self._tasks = tasks
        self._scopes: dict[Channel, anyio.CancelScope] = {}  # of each channel's background jobs
        self._running_logins: set[Login] = set()
        self._leases = Counter[Channel]()
        self.current = self.build(config)
        self._first_jobs = _jobs(self.current)

    async def run_login(self, login: Login) -> None:
        """It runs until the Runtime stops, since a refresh must not be cut off with its channel."""
        if login not in self._running_logins:
            self._running_logins.add(login)
            await self._tasks.start(login.run)

    def build(self, config: Config) -> Channel:
        return Channel(config, self.client, self.logins.login_for(config), self.ledger)

    async def start(self) -> None:
        await self.run_login(self.current.login)
        self._open(self.current, self._first_jobs)

    def switch_to(self, channel: Channel) -> None:
        earlier, self.current = self.current, channel
        self._open(channel, _jobs(channel))
        self._close_if_unused(earlier)

    @contextmanager
    def lease(self) -> Iterator[Channel]:
        """The current channel, which works until the block ends even if another takes its place."""
        channel = self.current
        self._leases[channel] += 1
        try:
            yield channel
        finally:
            self._leases[channel] -= 1
            self._close_if_unused(channel)

    def _open(self, channel: Channel, jobs: dict[str, Job]) -> None:
        scope = self._scopes[channel] = anyio.CancelScope()

        async def run() -> None:
            with scope:
                async with anyio.create_task_group() as tasks:
                    for name, job in jobs.items():
                        tasks.start_soon(supervise, name, job)

        self._tasks.start_soon(run)

    def _close_if_unused(self, channel: Channel) -> None:
        if channel is not self.current and not self._leases[channel]:
            del self._leases[channel]
            self._scopes.pop(channel).cancel()


def _jobs(channel: Channel) -> dict[str, Job]:
    jobs: dict[str, Job] = {"monitor": partial(channel.monitor.run, channel.probe)}
    if channel.attestor:
        jobs["attestation"] = channel.attestor.run
    if channel.config.local_model:
        from wisp.proxy.local.model import LocalModel

        jobs["local"] = partial(LocalModel(channel.config).run, channel)
    return jobs
