"""Builds and connects every part of the Runtime, serves, and drains."""

import json
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from wisp import __version__, log
from wisp.api.access import Access
from wisp.api.app import App
from wisp.api.handler import Parts
from wisp.api.updates import Updates
from wisp.api.upgrade import report_narrowed_rules
from wisp.concurrency import workers
from wisp.concurrency.tasks import Job, supervise
from wisp.config import Config
from wisp.connectors.registry import Connectors
from wisp.failures import ConfigError, StorageError
from wisp.http import tcp
from wisp.http.acceptor import Acceptor
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.project.projects import Projects
from wisp.proxy.channels import Channels
from wisp.proxy.switch import Switcher
from wisp.runs.executor import Executor
from wisp.runs.recovery import recover
from wisp.runs.retention import sweep
from wisp.runs.sessions import Sessions
from wisp.runs.start import Starter
from wisp.runs.stop import Stopper
from wisp.runs.turn import Agent
from wisp.runs.waits import Waits
from wisp.store import health
from wisp.store.store import Store
from wisp.system import limits, lock, shutdown
from wisp.text import schema
from wisp.text.jsontext import Json
from wisp.tools.registry import ToolRegistry
from wisp.webhooks.sender import send_all

if TYPE_CHECKING:
    from wisp.api.remote import RemoteListener

CLOSE_GRACE_SECONDS = 2  # for the last outcomes to reach their callers


async def serve(config: Config, flags: Json, kind: str, accept_loss: bool, check_only: bool) -> None:
    """Serve until told to stop, or until the database proves to be damaged. The caller holds the home."""
    limits.raise_descriptor_limit()
    remote = _listen_remotely(config)  # first, so that a bad setting starts nothing
    client, store = Client(), Store(config.wisp_home, accept_loss)
    with closing(store.db), shutdown.stop_signals() as signals:
        async with aclosing(client), anyio.create_task_group() as tasks:
            await health.check_at_start(store.db)
            wisp = _build(config, flags, kind, client, store, tasks)
            jobs = _background_jobs(wisp, client)
            await recover(store, accept_loss)
            await wisp.projects.settle_trust()
            listener = _listen(config)
            if check_only:
                listener.close()
                return
            await wisp.channels.start()
            await tasks.start(wisp.connectors.run)
            for name, job in jobs.items():
                tasks.start_soon(supervise, name, job)

            stop, grace = anyio.Event(), anyio.CancelScope()
            tasks.start_soon(_watch_signals, signals, stop, grace)
            tasks.start_soon(_stop_after, store.db.damaged.wait, stop)
            if kind != "serve":
                tasks.start_soon(_stop_after, shutdown.stdin_closed, stop)
            await _answer_until(stop, grace, wisp, listener, remote)
            tasks.cancel_scope.cancel()
        with suppress(StorageError):
            await store.db.write()
    log.info("runtime.stopped")
    if store.db.damaged.is_set():
        raise health.damaged(config.wisp_home)


def _build(config: Config, flags: Json, kind: str, client: Client, store: Store, tasks: TaskGroup) -> Parts:
    channels, connectors = Channels(config, client, tasks), Connectors(config, client)
    projects = Projects(config, store, connectors.program_paths)
    tools = ToolRegistry(config, store, connectors, projects)
    agent = Agent(config, store, channels, projects, tools)
    sessions, executor = Sessions(store), Executor(agent, tasks)
    waits = Waits(store, executor, sessions, tools)
    return Parts(
        config=config,
        kind=kind,
        document=schema.load("openapi.json"),
        store=store,
        sessions=sessions,
        starter=Starter(agent, sessions, executor),
        executor=executor,
        waits=waits,
        stopper=Stopper(store, sessions, executor, waits, projects.records),
        channels=channels,
        switcher=Switcher(channels, flags),
        connectors=connectors,
        projects=projects,
        tools=tools,
        updates=Updates(config.update_url, client),
        access=Access(store),
        tasks=tasks,
    )


def _background_jobs(wisp: Parts, client: Client) -> dict[str, Job]:
    config = wisp.config
    jobs: dict[str, Job] = {
        "sandbox": wisp.tools.probe_sandbox,  # now, or its trial would hold up the first Run
        "workers": workers.end_idle,
        "updates": wisp.updates.run,
        "records": wisp.projects.settle_records,
        "retention": partial(sweep, config, wisp.store, wisp.executor, wisp.projects.records),
        "integrity": partial(health.keep_checking, wisp.store.db),
        "webhooks": partial(send_all, wisp.store, config.webhook_retry_base_ms),
        "confirmations": partial(wisp.waits.expire, config.confirm_timeout_ms),
    }
    if wisp.store.rules.are_upgraded:
        jobs["upgrade"] = partial(report_narrowed_rules, wisp)
    endpoint = config.otlp_endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if endpoint and os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true":
        from wisp.traces.exporter import Exporter

        jobs["traces"] = Exporter(client, endpoint).run
    return jobs


async def _answer_until(
    stop: anyio.Event,
    grace: anyio.CancelScope,
    wisp: Parts,
    listener: socket.socket,
    remote: "RemoteListener | None",
) -> None:
    """Answer requests, and after `stop` drain. Live Runs may go on until `grace` is cancelled."""
    # A crash leaves runtime.lock behind, and its readers then send the token to whoever has taken the port.
    lock_token = secrets.token_hex(32)
    app, executor = App(wisp, lock_token), wisp.executor
    servers = {listener: Acceptor(app, listeners=2 if remote else 1)}
    if remote:
        servers[remote.socket] = Acceptor(partial(app, remote=True), remote.handshake, listeners=2)
    async with anyio.create_task_group() as connections:
        for bound, server in servers.items():
            connections.start_soon(server.serve, bound)
        _announce(wisp, listener, remote.url if remote else None, lock_token)
        await stop.wait()
        log.info("runtime.draining", running=executor.running, queued=executor.queued)
        for server in servers.values():
            server.close()
        grace.deadline = anyio.current_time() + wisp.config.shutdown_drain_timeout_ms / 1000
        await executor.drain(grace)
        connections.cancel_scope.deadline = anyio.current_time() + CLOSE_GRACE_SECONDS


def _listen(config: Config) -> socket.socket:
    try:
        return tcp.listen(config.host, config.port)
    except OSError as error:
        cause = tcp.why_not_listening(error)
        raise ConfigError(
            f"cannot listen on {config.host} port {config.port}: {cause}; set another `port`"
        ) from None


def _listen_remotely(config: Config) -> "RemoteListener | None":
    if not config.remote_listen:
        return None
    from wisp.api import remote

    return remote.listen(config)


def _announce(wisp: Parts, listener: socket.socket, remote_url: str | None, token: str) -> None:
    host, port = listener.getsockname()[:2]
    url = str(Origin("http", host, port))
    address = {"url": url, "pid": os.getpid(), "version": __version__}
    if remote_url:
        address["remoteUrl"] = remote_url
    write_lock = partial(_write_lock, wisp, address | {"token": token, "kind": wisp.kind})
    write_lock()
    wisp.switcher.on_switch = write_lock
    log.info("runtime.listening", url=url, remoteUrl=remote_url, version=__version__, kind=wisp.kind)
    if wisp.kind == "desktop":
        with suppress(OSError):  # the app has closed the pipe
            os.write(1, json.dumps(address).encode() + b"\n")


def _write_lock(wisp: Parts, address: Json) -> None:
    settings: Json = {"config": wisp.config.file, "modelSettings": wisp.channel.config.model_settings}
    if wisp.switcher.restart_needed:
        settings["restartNeeded"] = True
    try:
        lock.announce(wisp.config.wisp_home, address | settings)
    except OSError as error:
        raise StorageError(f"the home cannot be written: {error.strerror}") from None


async def _watch_signals(signals: AsyncIterator[object], stop: anyio.Event, grace: anyio.CancelScope) -> None:
    await anext(signals)
    stop.set()
    await anext(signals)
    grace.cancel()


async def _stop_after(wait: Job, stop: anyio.Event) -> None:
    await wait()
    stop.set()
