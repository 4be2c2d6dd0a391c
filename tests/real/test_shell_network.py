"""The network of the real sandbox, with real programs. Every server is the test's own."""

import os
import shutil
import socket
import ssl

import pytest

from tests.support.counterparts import need
from tests.support.network import AUTHORITY
from tests.support.shell import Bench
from wisp.records.hosts import Host
from wisp.system import process
from wisp.tools.shell import network

pytestmark = pytest.mark.anyio
need(shutil.which("curl") and shutil.which("npm"), "curl or npm is not installed")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def allow(bench, *hosts):
    bench.own["bash_hosts"] = tuple(map(Host.parse, hosts))


async def test_tls_passes_through_unopened(bench, site):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.2").configure_cert(tls)
    AUTHORITY.cert_pem.write_to_path(bench.root / "authority.crt")
    server = site(tls=tls)
    server.pages["/large"] = b"x" * 20_000_000
    allow(bench, server.host)
    assert await bench.run(f"curl -sS --cacert authority.crt {server.url}/large | wc -c") == "20000000\n"


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
@pytest.mark.parametrize("options", ["", "--noproxy '*'", "--noproxy ''", "--noproxy '' --proxytunnel"])
async def test_a_server_that_is_not_named_is_not_reached_and_the_result_says_how(
    bench, site, address, options
):
    named, other = site(address), site(address)
    allow(bench, named.host)
    said = await bench.refusal(f"curl -fsS {options} {other.url}")
    assert f"`wisp projects set {bench.root} --allow-host {other.host} --home {bench.home}`" in said
    assert not other.connections


@pytest.mark.parametrize("hosts", [(), ("other.test",)])
async def test_npm_gives_up_soon_and_the_result_names_its_registry(bench, hosts):
    allow(bench, *hosts)
    said = await bench.refusal("npm install --registry https://registry.test left", timeoutMs=30_000)
    assert "--package-host registry.test " in said
    assert "timed out" not in said


async def test_pip_does_not_name_its_index_so_the_result_names_the_preset(bench):
    need(os.path.exists("/usr/bin/pip"), "the system has no pip")
    said = await bench.refusal("pip download --index-url https://index.test left")
    assert f"`wisp permissions preset coding --project {bench.root} " in said


async def test_a_named_host_that_is_down_is_told_apart(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.2", 0))
        allow(bench, host := f"127.0.0.2:{unheard.getsockname()[1]}")
        assert f"{host} is allowed, but" in await bench.refusal(f"curl -fsS {host}")


async def test_connections_past_the_limit_wait_their_turn(bench, site, monkeypatch):
    monkeypatch.setattr(network, "MAX_CONNECTIONS", 1)
    server = site()
    allow(bench, server.host)
    hold, fetch = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}", f"curl -s {server.url}"
    assert await bench.run(f"{hold}; {fetch} -m 0.3; echo $?; exec 3>&-; {fetch}") == "28\nwelcome"


async def test_nothing_of_the_proxy_outlives_its_command(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        allow(bench, f"127.0.0.1:{port}")
        await bench.run("true")
        before = len(os.listdir("/proc/self/fd"))
        await bench.refusal(f"exec 3<>/dev/tcp/localhost/{port}; echo hi >&3; sleep 60", timeoutMs=1500)
        assert len(os.listdir("/proc/self/fd")) <= before
        with listener.accept()[0] as caller, caller.makefile() as heard:
            assert heard.read() == "hi\n"


async def test_a_command_gets_no_descriptor_of_the_proxy(bench):
    allow(bench, "a.test")
    assert await bench.run("ls /proc/$$/fd; true") == "0\n1\n2\n"


async def test_a_project_without_hosts_starts_no_proxy(bench, monkeypatch):
    monkeypatch.delattr(process, "listen_inside")
    assert await bench.run("echo ${http_proxy-none}") == "none\n"


async def test_no_listener_is_made_on_the_machines_own_network():
    with pytest.raises(OSError):
        await process.listen_inside(os.getpid(), [0])
