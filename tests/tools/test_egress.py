"""The shell's proxy, without a sandbox. Every server is the test's own, and no name is really looked up."""

import random
import socket
from contextlib import aclosing, suppress

import anyio
import pytest

from tests.support.workspace import NoTaint
from wisp.http import addresses
from wisp.http.stream import TcpStream
from wisp.records.hosts import Host
from wisp.records.rules import ProjectSettings
from wisp.tools.shell import proxy
from wisp.tools.shell.egress import Egress, Reason

pytestmark = pytest.mark.anyio


def egress_for(hosts=(), packages=(), taint=None):
    hosts, packages = (tuple(map(Host.parse, names)) for names in (hosts, packages))
    return Egress(ProjectSettings(bash_hosts=hosts, bash_package_hosts=packages), taint or NoTaint())


async def ask(egress, text):
    """All that the proxy answers on one connection."""
    ours, theirs = map(TcpStream, socket.socketpair())

    async def serve():
        async with aclosing(theirs):
            await proxy.serve(egress, theirs)

    answer = b""
    async with anyio.create_task_group() as tasks, aclosing(ours):
        tasks.start_soon(serve)
        with suppress(anyio.BrokenResourceError):
            await ours.send(text.encode())
            await ours.send_eof()
        with suppress(anyio.BrokenResourceError):
            async for chunk in ours:
                answer += chunk
    return answer.decode()


def get(host):
    return f"GET http://{host}/ HTTP/1.1\r\nHost: {host}\r\n\r\n"


def tunnel(host):
    return f"CONNECT {host} HTTP/1.1\r\nHost: {host}\r\n\r\nGET / HTTP/1.1\r\nHost: {host}\r\n\r\n"


@pytest.fixture
def resolver(monkeypatch):
    """A name is answered with each of `answers` in turn, and then with the last."""
    real = socket.getaddrinfo

    def look_up(name, port, *options, **more):
        look_up.asked.append(name)
        found = look_up.answers.pop(0) if look_up.answers[1:] else look_up.answers[0]
        return [entry for address in found for entry in real(address, port, *options, **more)]

    look_up.asked, look_up.answers = [], [["127.0.0.2"]]
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return look_up


@pytest.fixture
def one_public_address(monkeypatch):
    monkeypatch.setattr(addresses, "is_public", lambda address: str(address) == "127.0.0.2")


@pytest.mark.parametrize(
    "text, clean",
    [
        ("Example.ORG.", "example.org"),
        ("bücher.example:0443", "xn--bcher-kva.example:443"),
        ("[0::1]:80", "[::1]:80"),
    ],
)
def test_a_host_has_one_spelling(text, clean):
    assert str(Host.parse(text)) == clean


@pytest.mark.parametrize(
    "text", ["", "*", "*.org", "a*.b.org", "http://a.org", "a.org/", "a:0", "a:65536", "-a", "a b", "a;b"]
)
def test_what_is_no_host_is_refused(text):
    with pytest.raises(ValueError):
        Host.parse(text)


def test_any_text_is_refused_or_is_a_host_that_reads_back():
    chance = random.Random(1)
    for _ in range(5000):
        with suppress(ValueError):
            host = Host.parse(
                "".join(chance.choices([*"aB1.:[]*-ß。\n", "*.", "::", "a."], k=chance.randint(1, 7)))
            )
            try:
                assert Host.parse(str(host)) == host
            except ValueError:
                pytest.fail(str(host))


@pytest.mark.parametrize(
    "entry, target, covered",
    [
        *[("a.test", "a.test:443", True), ("a.test", "a.test:22", False), ("a.test:22", "a.test:443", False)],
        *[
            ("a.test", "b.a.test:80", False),
            ("*.a.test", "c.b.a.test:80", True),
            ("*.a.test", "ba.test:80", False),
        ],
    ],
)
def test_what_an_entry_covers(entry, target, covered):
    assert Host.parse(entry).covers(Host.parse(target)) is covered


@pytest.mark.parametrize("how", [get, tunnel])
async def test_a_host_named_in_full_may_be_loopback(site, resolver, how):
    host = f"a.test:{site().server_port}"
    assert (await ask(egress_for([host]), how(host))).endswith("welcome")


@pytest.mark.parametrize("how", [get, tunnel])
async def test_a_host_that_is_not_named_is_not_even_looked_up(site, resolver, how):
    port = site().server_port
    assert (await ask(egress_for([f"a.test:{port}"]), how(f"b.test:{port}"))).startswith("HTTP/1.1 403")
    assert not resolver.asked


@pytest.mark.parametrize("found", [["127.0.0.2"], ["::ffff:127.0.0.2"], []])
async def test_a_wildcard_does_not_lead_to_loopback(site, resolver, found):
    server, resolver.answers = site(), [found]
    egress = egress_for([f"*.a.test:{server.server_port}"])
    await ask(egress, tunnel(f"b.a.test:{server.server_port}"))
    assert [*egress.failures.values()] == [Reason.NOT_PUBLIC]
    assert not server.connections


async def test_the_address_that_was_checked_is_dialled(site, resolver, one_public_address):
    port, resolver.answers = site().server_port, [["127.0.0.2"], ["127.0.0.3"]]
    assert (await ask(egress_for([f"*.a.test:{port}"]), get(f"b.a.test:{port}"))).endswith("welcome")


async def test_a_connection_cannot_be_turned_to_another_host(site):
    named, other = site(), site()
    first = f"POST {named.url}/?q HTTP/1.1\r\nHost: other.test\r\nContent-Length: 2\r\n\r\nhi"
    await ask(egress_for([named.host]), first + get(other.host))
    assert named.requests == [
        f"POST /?q HTTP/1.1\nHost: {named.host}\nContent-Length: 2\nConnection: close\n\nhi"
    ]
    assert not other.connections


@pytest.mark.parametrize(
    "text",
    [
        "\x16\x03hello\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        tunnel("a.test"),
        tunnel("*.a.test:80"),
        "GET /" + "a" * 2**18,
    ],
    ids=range(5),
)
async def test_a_bad_request_is_answered_400(resolver, text):
    assert (await ask(egress_for(["a.test", "*.a.test"]), text)).startswith("HTTP/1.1 400")


@pytest.mark.parametrize("bypassed", [False, True])
async def test_the_runtimes_own_proxy_is_obeyed(site, resolver, monkeypatch, bypassed):
    server, relay = site(), site()
    host = f"a.test:{server.server_port}"
    monkeypatch.setenv("HTTPS_PROXY", relay.url)
    monkeypatch.setenv("NO_PROXY", "a.test" if bypassed else "b.test")
    await ask(egress_for([host]), tunnel(host))
    assert (server.connections, relay.connections) == ((1, 0) if bypassed else (0, 1))


async def test_a_package_host_is_open_until_a_named_host_taints(site):
    registry, named, taint = site(), site(), NoTaint()
    egress = egress_for([named.host], [registry.host], taint)
    await ask(egress, get(registry.host))
    assert not taint.is_set
    await ask(egress, get(named.host))
    await ask(egress, get(registry.host))
    assert [*egress.failures.values()] == [Reason.TAINTED]
    assert registry.connections == 1
