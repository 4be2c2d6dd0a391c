"""A sandbox's way to its named hosts: listeners inside its network, which the Runtime serves from outside.

Most hosts are reached through the proxy. Programs are told to bypass that for loopback, so that a server in
the sandbox answers. A named port of the owner's loopback therefore gets a listener of its own.
"""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from itertools import count

import anyio
from anyio.abc import ByteStream, TaskGroup

from wisp.http import tcp
from wisp.http.stream import TcpStream
from wisp.records.hosts import Host
from wisp.records.rules import ProjectSettings
from wisp.system import process
from wisp.tools.shell import proxy
from wisp.tools.shell.egress import Egress

MAX_CONNECTIONS = 128  # of one command. Further ones wait their turn.
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_START_SECONDS = 10
_FIRST_PROXY_PORT = 808  # a command cannot listen below 1024, so this is in no server's way
# Left alone, npm takes over a minute to give up on a host that it cannot reach.
_IMPATIENCE = {
    "npm_config_fetch_retry_mintimeout": "100",
    "npm_config_fetch_retry_maxtimeout": "1000",
    "PIP_RETRIES": "2",
    "CARGO_NET_RETRY": "1",
}

_Handler = Callable[[ByteStream], Awaitable[None]]


def has_proxy(settings: ProjectSettings) -> bool:
    return bool(settings.bash_hosts or settings.bash_package_hosts) and not settings.bash_network


def forwarded(settings: ProjectSettings) -> dict[int, Host]:
    """The named servers on the owner's loopback, by port."""
    named = (*settings.bash_package_hosts, *settings.bash_hosts)
    return {port: Host(host.name, port) for host in named if host.name in LOOPBACK for port in host.ports}


def proxy_port(settings: ProjectSettings) -> int:
    taken = forwarded(settings)
    return next(port for port in count(_FIRST_PROXY_PORT) if port not in taken)


def environment(settings: ProjectSettings) -> dict[str, str]:
    env = dict(settings.bash_registry_env) | ({} if settings.bash_network else _IMPATIENCE)
    if not has_proxy(settings):
        return env
    port = proxy_port(settings)
    # curl reads only the lower-case `http_proxy`, and Yarn 2 and later only their own.
    for name in (
        "http_proxy",
        "https_proxy",
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "YARN_HTTP_PROXY",
        "YARN_HTTPS_PROXY",
    ):
        env[name] = f"http://127.0.0.1:{port}"
    env["no_proxy"] = env["NO_PROXY"] = ",".join((*LOOPBACK, "0.0.0.0", socket.gethostname()))
    env["NODE_USE_ENV_PROXY"] = "1"
    java = " ".join(f"-D{kind}.proxyHost=127.0.0.1 -D{kind}.proxyPort={port}" for kind in ("http", "https"))
    return env | {
        "GRADLE_OPTS": java,
        "MAVEN_OPTS": f"{java} -Daether.connector.http.useSystemProperties=true",
    }


@asynccontextmanager
async def serve(pid: int | None, egress: Egress, problems: list[str]) -> AsyncIterator[None]:
    """Serve the network of the sandbox that `pid` is in, if it has started, until the block ends."""
    settings = egress.settings
    if not (pid and has_proxy(settings)):
        yield
        return
    handlers: dict[int, _Handler] = {proxy_port(settings): partial(proxy.serve, egress)}
    handlers |= {port: partial(proxy.forward, egress, host) for port, host in forwarded(settings).items()}
    async with AsyncExitStack() as stack:
        listeners = []
        try:  # meanwhile the shell waits to be sent its command
            with anyio.fail_after(_START_SECONDS):
                listeners = await process.listen_inside(pid, [*handlers])
        except OSError as error:  # if the sandbox itself has failed, its output says why
            problems.append(f"no host could be reached, since the proxy did not start ({error})")
        for listener in listeners:
            stack.enter_context(listener)
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        slots = anyio.Semaphore(MAX_CONNECTIONS)
        for listener, handler in zip(listeners, handlers.values(), strict=False):
            tasks.start_soon(_accept, listener, handler, slots, tasks)
        yield


async def _accept(
    listener: socket.socket, handler: _Handler, slots: anyio.Semaphore, tasks: TaskGroup
) -> None:
    while True:
        await anyio.wait_readable(listener)  # or an idle listener would hold a slot
        await slots.acquire()
        tasks.start_soon(_handle, await tcp.accept(listener), handler, slots)


async def _handle(connection: socket.socket, handler: _Handler, slots: anyio.Semaphore) -> None:
    try:
        async with aclosing(TcpStream(connection)) as client:
            with suppress(*proxy.ERRORS):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await handler(client)
    finally:
        slots.release()
