"""The client, against servers and a CONNECT relay on loopback."""

import base64
import http.client
import os
import select
import socket
import ssl
import sys
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import anyio
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from wisp.http import client as client_module
from wisp.http import dial
from wisp.http.client import Client
from wisp.http.connection import Origin, TooLarge, TransportError

pytestmark = pytest.mark.anyio
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
FRAMING = ("content-length", "transfer-encoding")
LARGE = b"x" * 24 * 2**20


class Visit(StreamRequestHandler):
    """One connection, which the test's `behave` function drives."""

    timeout = 30

    def setup(self):
        self.server.visits.append(self)
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def handle(self):
        with self.request:
            self.server.behave(self)

    def read_head(self):
        self.line = self.rfile.readline().decode()
        self.headers = http.client.parse_headers(self.rfile)
        return self.line

    def read_request(self):
        if self.read_head():
            self.framing = [field for field in self.headers.items() if field[0].lower() in FRAMING]
            self.server.bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
        return self.line

    def wait_for_hangup(self):
        with suppress(ConnectionError):
            while self.rfile.read1():
                pass
        self.server.hung_up.set()


class Peer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, behave, tls, address):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), Visit)
        self.behave, self.tls, self.visits, self.bodies = behave, tls, [], []
        self.hung_up = threading.Event()
        self.url = f"{'https' if tls else 'http'}://localhost:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass


def polite(visit):
    while visit.read_request():
        visit.wfile.write(OK)
    visit.server.hung_up.set()


def once(data):
    return lambda visit: visit.read_request() and visit.wfile.write(data)


def tunnel(visit):
    port = int(visit.read_head().split()[1].rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as far:
        visit.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        other = {far: visit.request, visit.request: far}
        while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
            other[source].sendall(data)


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(autouse=True)
def environment(monkeypatch, authority):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        yield


@pytest.fixture
def serve(authority):
    peers = []

    def serve(behave=polite, tls=False, name="localhost", issuer=authority, address="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if tls else None
        if context:
            issuer.issue_cert(name).configure_cert(context)
        peers.append(Peer(behave, context, address))
        return peers[-1]

    yield serve
    for peer in peers:
        peer.shutdown()
        peer.server_close()


@pytest.fixture
async def client():
    yield (client := Client())
    await client.aclose()


async def fetch(client, url, body=b"", **options):
    with anyio.fail_after(10):
        async with client.request("POST", url, body=body, **options) as response:
            return response.status, await response.read(100)


async def failure(*request, **options):
    with pytest.raises(TransportError) as caught:
        await fetch(*request, **options)
    return str(caught.value), caught.value.sent


async def happens(event):
    assert await anyio.to_thread.run_sync(event.wait, 10)


both = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])


@both
async def test_requests_small_and_large_share_one_connection(client, serve, tls):
    peer = serve(tls=tls)
    for body in (b"a", LARGE, b""):
        assert await fetch(client, f"{peer.url}/v1/x?y=1", body) == (200, b"ok")
    assert len(peer.visits) == 1 and peer.bodies == [b"a", LARGE, b""]


async def test_the_request_names_its_host_and_target(client, serve):
    peer = serve(once(OK))
    await fetch(client, f"{peer.url}/v1/x?y=1#z", headers={"X-A": "b"})
    (visit,) = peer.visits
    assert visit.line == "POST /v1/x?y=1 HTTP/1.1\r\n"
    assert (visit.headers["host"], visit.headers["x-a"]) == (peer.url.removeprefix("http://"), "b")


@both
@pytest.mark.parametrize("farewell", [b"", b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n\r\n"])
async def test_a_connection_that_was_closed_while_idle_costs_nothing(client, serve, tls, farewell):
    idle = threading.Event()

    def impatient(visit):
        once(OK)(visit)
        idle.wait(10)
        visit.wfile.write(farewell)
        visit.request.shutdown(socket.SHUT_RDWR)
        visit.server.hung_up.set()

    peer = serve(impatient, tls)
    await fetch(client, peer.url, b"first")
    idle.set()
    await happens(peer.hung_up)
    peer.behave = polite
    assert await fetch(client, peer.url, b"second") == (200, b"ok")
    assert peer.bodies == [b"first", b"second"]


async def test_a_connection_that_has_been_idle_for_long_is_closed_and_not_used(client, serve, monkeypatch):
    peer = serve()
    await fetch(client, peer.url)
    monkeypatch.setattr(client_module, "IDLE_SECONDS", 0)
    await fetch(client, peer.url)
    await happens(peer.hung_up)
    assert len(peer.visits) == 2


async def test_at_most_once_is_never_sent_again(client, serve):
    peer = serve(lambda visit: visit.read_request() and visit.server.bodies[-1] == b"a" and once_more(visit))

    def once_more(visit):
        visit.wfile.write(OK)
        visit.read_request()

    await fetch(client, peer.url, b"a")
    assert await failure(client, peer.url, b"b", at_most_once=True) == ("the connection closed early", True)
    assert peer.bodies == [b"a", b"b"]


@both
@pytest.mark.parametrize("then", ["closes", "stops reading"])
async def test_an_early_refusal_of_a_large_body_is_the_answer(client, serve, tls, then):
    done = threading.Event()

    def refuse(visit):
        visit.read_head()
        visit.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        visit.wfile.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
        done.wait(0 if then == "closes" else 30)

    peer = serve(refuse, tls)
    assert await fetch(client, peer.url, LARGE) == (413, b"no")
    peer.behave = polite
    assert await fetch(client, peer.url) == (200, b"ok")
    done.set()


@both
async def test_an_answer_that_begins_before_the_body_is_read_does_not_stop_the_body(client, serve, tls):
    def eager(visit):
        visit.read_head()
        visit.wfile.write(OK[:-2])
        visit.wfile.write(b"ok" if visit.rfile.read(len(LARGE)) == LARGE else b"no")

    assert await fetch(client, serve(eager, tls).url, LARGE) == (200, b"ok")


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nSet-Cookie: " + b"x" * 90_000 + b"\r\n\r\nok",
    ],
    ids=["interim", "until-close", "chunked", "long-head"],
)
async def test_every_framing_of_an_answer_is_read(client, serve, data):
    assert await fetch(client, serve(once(data)).url) == (200, b"ok")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the connection closed early"),
        (OK[:-1], "the connection closed early"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n", "the connection closed early"),
        (b"SSH-2.0 zanzibar\r\n\r\n", "the answer is not HTTP"),
    ],
)
async def test_a_broken_answer_is_an_error_that_quotes_nothing(client, serve, data, cause):
    assert await failure(client, serve(once(data)).url) == (cause, True)


async def test_a_body_over_the_callers_limit_is_refused(client, serve):
    with pytest.raises(TooLarge):
        await fetch(client, serve(once(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 101)).url)


async def test_a_redirect_is_handed_back(client, serve):
    elsewhere = serve()
    moved = f"HTTP/1.1 307 Moved\r\nLocation: {elsewhere.url}\r\n\r\n".encode()
    assert await fetch(client, serve(once(moved)).url) == (307, b"")
    assert not elsewhere.visits


async def test_a_port_that_nothing_listens_on_got_no_request(client):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        assert await failure(client, url) == ("no connection could be made", False)


@pytest.mark.parametrize(
    ("path", "headers"),
    [("/a b", {}), ("/", {"a": "b\r\nc: d"}), ("/", {"a: b\r\nc": "d"}), ("/", {"a": "\u20ac"})],
)
async def test_a_url_or_header_cannot_break_out_of_its_place(client, serve, path, headers):
    peer = serve()
    result = await failure(client, peer.url + path, headers=headers)
    assert result == ("the URL or a header is malformed", False) and not peer.visits


@pytest.mark.parametrize("certificate", [{"name": "other.test"}, {"issuer": trustme.CA()}])
async def test_a_certificate_for_another_name_or_from_a_stranger_is_refused(client, serve, certificate):
    peer = serve(tls=True, **certificate)
    cause, sent = await failure(client, peer.url)
    assert cause.startswith("its certificate is refused") and not sent and not peer.bodies


def informal_root(ca):
    """An authority, and a certificate for it with one extension, which is not marked critical."""
    model = trustme.CA()
    old = x509.load_pem_x509_certificate(model.cert_pem.bytes())
    key = serialization.load_pem_private_key(model.private_key_pem.bytes(), None)
    dates = old.not_valid_before_utc, old.not_valid_after_utc
    root = (
        x509.CertificateBuilder(old.issuer, old.subject, key.public_key(), old.serial_number, *dates)
        .add_extension(x509.BasicConstraints(ca, None), critical=False)
        .sign(key, hashes.SHA256())
    )
    return model, trustme.Blob(root.public_bytes(serialization.Encoding.PEM))


@pytest.mark.parametrize("ca", [True, False])
async def test_a_private_root_needs_no_critical_flag_but_must_be_a_ca(client, serve, monkeypatch, ca):
    def as_on_python_3_13(create=ssl.create_default_context):
        context = create()
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", as_on_python_3_13)
    issuer, root = informal_root(ca)
    peer = serve(tls=True, issuer=issuer)
    with root.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        if ca:
            assert await fetch(client, peer.url) == (200, b"ok")
        else:
            assert "invalid CA certificate" in (await failure(client, peer.url))[0]


async def test_the_peer_is_checked_before_every_request_on_a_kept_connection_too(client, serve):
    peer, seen = serve(tls=True), []

    def check(certificate):
        seen.append(certificate)
        if len(seen) > 1:
            raise PermissionError

    await fetch(client, peer.url, b"first", check_peer=check)
    with pytest.raises(PermissionError):
        await fetch(client, peer.url, b"second", check_peer=check)
    await happens(peer.hung_up)
    assert seen[0] == seen[1] and b"localhost" in seen[0] and peer.bodies == [b"first"]


async def test_a_callers_headers_cannot_change_where_its_body_ends(client, serve):
    peer = serve()
    for body in (b"short", b"a longer one"):
        await fetch(client, peer.url, body, headers={"Content-Length": "1", "Transfer-Encoding": "chunked"})
    (visit,) = peer.visits
    assert peer.bodies == [b"short", b"a longer one"] and visit.framing == [("content-length", "12")]


@pytest.mark.parametrize("form", ["http://{}", "{}", "https://{}"])
async def test_https_goes_through_https_proxy_in_one_tunnel(client, serve, monkeypatch, form):
    peer, relay = serve(tls=True), serve(tunnel, tls=form.startswith("https"))
    monkeypatch.setenv("HTTPS_PROXY", form.format(f"ann:p%40ss@localhost:{relay.server_address[1]}"))
    for _ in range(2):
        assert await fetch(client, peer.url) == (200, b"ok")
    (visit,) = relay.visits
    assert visit.line.split()[:2] == ["CONNECT", peer.url.removeprefix("https://")]
    assert visit.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"


@pytest.mark.parametrize(("tls", "exempt"), [(True, "a.test, localhost"), (True, "*"), (False, "")])
async def test_no_proxy_and_plain_http_go_direct(client, serve, monkeypatch, tls, exempt):
    relay = serve(tunnel)
    monkeypatch.setenv("HTTPS_PROXY", relay.url)
    monkeypatch.setenv("NO_PROXY", exempt)
    assert await fetch(client, serve(tls=tls).url) == (200, b"ok")
    assert not relay.visits


@pytest.mark.parametrize(
    ("host", "exempt", "direct"),
    [
        ("127.0.0.1", "127.0.0.0/8", True),
        ("127.0.0.1", "a.test,,10.0.0.0/99, ::1/128 , 127.0.0.9/24 ", True),
        ("127.0.0.1", "127.0.0.2/31,::/0,127.0.0.0/99", False),
        ("::1", "127.0.0.0/8,::/120", True),
        ("::1", "0:0:0:0:0:0:0:1", True),
        ("::1", "fd00::/8,0.0.0.0/0", False),
        ("localhost", "127.0.0.0/8", False),
    ],
)
async def test_a_range_in_no_proxy_exempts_the_addresses_in_it(
    client, serve, monkeypatch, host, exempt, direct
):
    try:
        peer = serve(tls=True, name=host, address="::1" if host == "::1" else "127.0.0.1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    monkeypatch.setenv("HTTPS_PROXY", serve(once(b"HTTP/1.1 403 No\r\n\r\n")).url)
    monkeypatch.setenv("NO_PROXY", exempt)
    url = str(Origin("https", host, peer.server_address[1]))
    if direct:
        assert await fetch(client, url) == (200, b"ok")
    else:
        assert await failure(client, url) == ("HTTPS_PROXY refused the tunnel with HTTP 403", False)


async def test_a_relay_that_fails_is_named_and_never_gone_around(client, serve, monkeypatch):
    peer = serve(tls=True)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        deaf = f"127.0.0.1:{held.getsockname()[1]}"
        for url, cause in {
            serve(once(b"HTTP/1.1 407 No\r\n\r\n")).url: "HTTPS_PROXY refused the tunnel with HTTP 407",
            serve(once(b"")).url: "HTTPS_PROXY did not answer",
            deaf: "HTTPS_PROXY did not answer",
            f"socks5://{deaf}": "HTTPS_PROXY must be an http or https URL",
        }.items():
            monkeypatch.setenv("HTTPS_PROXY", url)
            assert await failure(client, peer.url) == (cause, False)
    assert not peer.visits


async def test_a_handshake_that_never_ends_times_out(client, serve, monkeypatch):
    monkeypatch.setattr(dial, "CONNECT_TIMEOUT", 0.2)
    url = serve(Visit.wait_for_hangup).url.replace("http", "https")
    assert await failure(client, url) == ("connecting timed out", False)


@pytest.mark.parametrize("phase", ["tunnel", "handshake", "sending", "waiting", "reading"])
async def test_a_cancel_in_any_phase_closes_the_connection(client, serve, monkeypatch, phase):
    reached, cancelled = threading.Event(), threading.Event()

    def stall(visit):
        visit.rfile.read1(1) if phase in ("handshake", "sending") else visit.read_request()
        visit.wfile.write(OK[:-1] if phase == "reading" else b"")
        reached.set()
        cancelled.wait(10)
        visit.wait_for_hangup()

    peer = serve(stall)
    if phase == "tunnel":
        monkeypatch.setenv("HTTPS_PROXY", peer.url)
    url = peer.url.replace("http", "https") if phase in ("tunnel", "handshake") else peer.url
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(fetch, client, url, LARGE if phase == "sending" else b"")
        await happens(reached)
        tasks.cancel_scope.cancel()
    cancelled.set()
    await happens(peer.hung_up)
    peer.behave = polite
    assert await fetch(client, peer.url) == (200, b"ok")


def test_an_origin_is_the_same_however_its_url_is_written():
    assert Origin.of("https://A.test/v1") == Origin.of("HTTPS://user@a.test:443?x")
    assert str(Origin.of("http://[::1]/")) == "http://[::1]:80"
    assert Origin.of("https://b\u00fccher.test").host == "xn--bcher-kva.test"
