"""The remote listener: whom it lets in, its TLS, and the commands that reach it."""

import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta

import anyio
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.support.command import refused
from tests.support.counterparts import need
from tests.support.network import AUTHORITY, REMOTE, TRUSTING, dial, through, write_pair
from tests.support.proxy import Hold, Proxy
from tests.support.runtime import TOKEN, Runtime, eventually, in_background
from tests.support.wire import Wire, head, post, watch
from wisp import config, home
from wisp.api import remote, tls
from wisp.failures import ConfigError
from wisp.http import acceptor, server, tcp

NOW, DAY = datetime.now(UTC), timedelta(days=1)
CLIENT_HELLO_BEGUN = b"\x16\x03\x01\x02\x00\x01"


@pytest.fixture(scope="module")
def started_once(tmp_path_factory):
    folder, proxy = tmp_path_factory.mktemp("remote"), Proxy()
    settings = REMOTE | write_pair(folder) | {"remoteHosts": ["Wisp.example.com", "fd00::1"]}
    wisp = Runtime(folder, tmp_path_factory.mktemp("project"), proxyUrl=proxy.url, **settings)
    wisp.authority = str(folder / "ca.pem")
    try:
        yield wisp.start(), proxy
    finally:
        wisp.kill()
        proxy.close()


def settings(**values):
    return config.build(
        {"agentToken": TOKEN, "remoteListen": "127.0.0.1:0"} | values, home.Location("/", "/c")
    )


def served_certificate(url):
    with dial(url) as connection:
        return connection.getpeercert(binary_form=True)


def on_disk(folder):
    return ssl.PEM_cert_to_DER_cert((folder / "cert.pem").read_text())


# Who is let in.


def test_the_owners_token_is_refused_there_until_the_config_allows_it(start, proxy):
    far = through(wisp := start(remoteListen="127.0.0.1:0"))
    answer = far.request("POST", "/v1/sessions", {"projectRoot": str(wisp.project)})
    assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert "remoteOwnerToken" in answer.json["error"] and "Service Token" in answer.json["error"]
    assert far.state == "ready" and wisp.get("/v1/sessions")["sessions"] == []

    done = wisp.cli("status", "--url", far.url.replace("http", "https"), "--token", TOKEN)
    refused(done, 4, "does not speak TLS")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (host, 200)
            for host in ("wisp.example.com", "WISP.example.com.:443", "[fd00::1]:1", "localhost:1")
        ),
        *(
            (host, 403)
            for host in ("example.com", "a.wisp.example.com", "wisp.example.com:a", "10.0.0.1", "")
        ),
    ],
)
def test_it_takes_the_listed_hosts_and_loopback_and_for_health_any(reused, host, status):
    answer = through(reused).request("GET", "/v1/sessions", headers={"Host": host})
    assert answer.status == status and (status == 200 or "remoteHosts" in answer.json["error"])
    assert through(reused).request("GET", "/v1/health", headers={"Host": host}).status == 200


def test_the_loopback_listener_takes_no_remote_host(reused):
    for path in ("/v1/health", "/v1/sessions"):
        assert reused.request("GET", path, headers={"Host": "wisp.example.com"}).status == 403


def test_a_runtime_without_it_loads_none_of_its_code_and_announces_none(start):
    wisp = start(env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "wisp.http.server" in wisp.log
    assert "wisp.api.remote" not in wisp.log and "wisp.api.tls" not in wisp.log
    assert "remoteUrl" not in (wisp.home / "runtime.lock").read_text()


# TLS.


def test_curl_runs_a_message_over_tls(reused):
    need(shutil.which("curl"), "curl is not installed")
    url, body = f"{through(reused).url}/v1/sessions/{reused.session()}/runs", {"input": "x" * 50_000}
    options = ["-fsS", "--noproxy", "*", "--cacert", reused.authority, "-H", f"Authorization: Bearer {TOKEN}"]
    outcome = json.loads(subprocess.check_output(["curl", *options, "-d", json.dumps(body), url]))
    assert url.startswith("https://127.0.0.1:") and outcome["output"]["text"] == "ok"


def test_events_arrive_over_tls_while_the_run_is_live(shared):
    far, proxy = through(shared[0]), shared[1]
    proxy.script(hold := Hold("there", first="hello "))
    with watch(far, far.run(wait=False)["runId"]) as events:
        assert next(event for event in events if event.name == "text.delta").data["text"] == "hello "
        hold.release()
        assert list(events)[-1].name == "run.completed"


def test_stalled_and_broken_handshakes_hold_up_nobody(reused):
    far = through(reused)
    with dial(far.url, False), dial(far.url, False) as stalled, dial(far.url, False) as broken:
        stalled.sendall(CLIENT_HELLO_BEGUN)
        broken.sendall(b"\x16\x03\x01\x00\x04junk")
        assert broken.recv(1) == b"" and far.run()["status"] == "completed"


def test_plain_http_to_the_tls_port_is_told_so(reused):
    with Wire(through(reused).url) as wire:
        answer = wire.send(head("GET", "/v1/sessions")).answer()
    assert answer.status == 400 and "use https://" in answer.json["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("says_goodbye", [False, True])
def test_callers_that_hang_up_over_tls_are_freed_while_their_run_goes_on(shared, says_goodbye):
    def sockets():
        with suppress(FileNotFoundError):
            links = [os.readlink(entry) for entry in os.scandir(f"/proc/{wisp.process.pid}/fd")]
            return {link for link in links if link.startswith("socket:")}

    (wisp, proxy), body = shared, {"input": "hi", "idempotencyKey": f"hang up {says_goodbye}"}
    proxy.script(hold := Hold())
    run = wisp.post(f"/v1/sessions/{(session := wisp.session())}/runs", body | {"wait": False})
    hold.wait()
    before = eventually(sockets)
    callers = [dial(through(wisp).url) for _ in range(10)]
    for caller in callers[:5]:
        caller.sendall(post(f"/v1/sessions/{session}/runs", body))
    for caller in callers[5:]:
        caller.sendall(head("GET", f"/v1/runs/{run['runId']}/events"))
        assert caller.recv(2**16).startswith(b"HTTP/1.1 200")
    assert len(eventually(sockets) - before) == 10
    for caller in callers:
        caller.setblocking(False)
        with caller, suppress(ssl.SSLError):
            while not says_goodbye:  # with nothing unread, closing sends no reset
                caller.recv(2**16)
            caller.unwrap()
    eventually(lambda: (now := sockets()) and now <= before, 5)  # sooner than the stream's next keep-alive
    hold.release()
    assert wisp.outcome(run["runId"])["output"]["text"] == "held"


def test_a_renewal_is_served_at_once_a_bad_one_never_and_a_drain_answers(start, proxy, tmp_path):
    far = through(wisp := start(**REMOTE, **write_pair(tmp_path)))
    proxy.script(hold := Hold())
    held = in_background(far.run)
    hold.wait()

    old = served_certificate(far.url)
    write_pair(tmp_path)
    assert served_certificate(far.url) == (renewed := on_disk(tmp_path)) != old

    write_pair(tmp_path, not_after=NOW - DAY)
    assert served_certificate(far.url) == served_certificate(far.url) == renewed
    (tmp_path / "key.pem").unlink()
    assert served_certificate(far.url) == renewed
    eventually(lambda: "cannot be read" in wisp.log)
    assert wisp.log.count("tls.reload_failed") == 2 and "expired on" in wisp.log
    refused(wisp.cli("restart"), 78, "remoteTlsKey", "cannot be read")
    assert "remoteTlsKey" in wisp.cli("doctor").stdout

    write_pair(tmp_path)
    assert served_certificate(far.url) == on_disk(tmp_path)

    with dial(far.url, False) as stalled:
        stalled.sendall(CLIENT_HELLO_BEGUN)
        assert far.state == "ready"
        wisp.process.terminate()
        assert stalled.recv(1) == b""
    hold.release()
    assert held.result()["output"]["text"] == "held" and wisp.process.wait() == 0


@pytest.mark.anyio
async def test_a_handshake_has_a_time_limit_and_a_refused_renewal_is_tried_again(tmp_path, monkeypatch):
    certificate, listener = tls.Certificate(*write_pair(tmp_path).values()), tcp.listen("127.0.0.1", 0)
    url, old = f"https://127.0.0.1:{listener.getsockname()[1]}", on_disk(tmp_path)
    monkeypatch.setattr(tls, "RETRY_SECONDS", 0)
    write_pair(tmp_path)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(acceptor.Acceptor(None, certificate.handshake).serve, listener)
        with monkeypatch.context() as slow_clock:
            slow_clock.setattr(tls.der, "certificate_period", lambda _: (NOW + DAY, NOW + 2 * DAY))
            assert await anyio.to_thread.run_sync(served_certificate, url) == old
        assert await anyio.to_thread.run_sync(served_certificate, url) == on_disk(tmp_path)

        monkeypatch.setattr(server, "PROGRESS_SECONDS", 0.05)
        with dial(url, False) as silent:
            assert await anyio.to_thread.run_sync(silent.recv, 1) == b""
        tasks.cancel_scope.cancel()


@pytest.mark.anyio
async def test_handshakes_that_come_together_take_turns_with_other_work(tmp_path):
    certificate, listener = tls.Certificate(*write_pair(tmp_path).values()), tcp.listen("127.0.0.1", 0)
    with suppress(ssl.SSLWantReadError):
        TRUSTING.wrap_bio(ssl.MemoryBIO(), sent := ssl.MemoryBIO(), server_hostname="a").do_handshake()
    hello, url = sent.read(), f"http://127.0.0.1:{listener.getsockname()[1]}"
    with ExitStack() as stack, anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(acceptor.Acceptor(None, certificate.handshake).serve, listener)
            crowd = [stack.enter_context(dial(url)) for _ in range(20)]
            for piece in (hello[:1], hello[1:]):
                for _ in range(200):  # enough for the server to take in all that has come
                    await anyio.lowlevel.checkpoint()
                for connection in crowd:
                    connection.sendall(piece)
            answered = set()  # how many had been answered, each time that this task got to run
            while len(crowd) not in answered:
                answered.add(len(select.select(crowd, [], [], 0)[0]))
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
    assert len(answered) > len(crowd) / 2


# Bad settings.


def encrypted(key, form):
    loaded, secret = (
        serialization.load_pem_private_key(key, None),
        serialization.BestAvailableEncryption(b"p"),
    )
    return loaded.private_bytes(serialization.Encoding.PEM, form, secret)


def other_key(kind):
    return AUTHORITY.issue_cert("other", key_type=kind).private_key_pem.bytes()


def without_a_line(pem):
    lines = pem.splitlines(keepends=True)
    return b"".join(lines[:1] + lines[2:])


FAULTS = {  # each makes the files' contents from a good certificate and its key
    "are swapped": lambda cert, key: (key, cert),
    r"remoteTlsCert \(.*cert.pem\) cannot be read: No such file": lambda cert, key: (None, key),
    r"remoteTlsKey \(.*key.pem\) cannot be read: No such file": lambda cert, key: (cert, None),
    "holds no certificate": lambda cert, key: (b"", key),
    "no certificate in PEM form": lambda cert, key: (ssl.PEM_cert_to_DER_cert(cert.decode()), key),
    "holds no private key": lambda cert, key: (cert, cert),
    "damaged certificate": lambda cert, key: (without_a_line(cert), key),
    "a damaged certificate": lambda cert, key: (cert[:200], key),
    "is damaged": lambda cert, key: (cert, without_a_line(key)),
    "them is damaged": lambda cert, key: (cert + without_a_line(cert), key),
    "is encrypted": lambda cert, key: (cert, encrypted(key, serialization.PrivateFormat.PKCS8)),
    "encrypted": lambda cert, key: (cert, encrypted(key, serialization.PrivateFormat.TraditionalOpenSSL)),
    "is not the key": lambda cert, key: (cert, other_key(trustme.KeyType.ECDSA)),
    "not the key": lambda cert, key: (cert, other_key(trustme.KeyType.RSA)),
    "key of the first certificate": lambda cert, key: (AUTHORITY.cert_pem.bytes() + cert, key),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_certificate_or_key_is_named(tmp_path, cause):
    pair, files = write_pair(tmp_path), (tmp_path / "cert.pem", tmp_path / "key.pem")
    for file, data in zip(files, FAULTS[cause](*(file.read_bytes() for file in files)), strict=True):
        file.unlink() if data is None else file.write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        remote.listen(settings(**pair))


def test_a_certificate_outside_its_period_is_named_with_the_date(tmp_path):
    past, future = datetime(2020, 2, 3, 4, 5, tzinfo=UTC), datetime(2999, 6, 7, 8, 9, tzinfo=UTC)
    with pytest.raises(ConfigError, match="expired on 2020-02-03 04:05 UTC"):
        remote.listen(settings(**write_pair(tmp_path, not_after=past)))
    with pytest.raises(ConfigError, match="not valid until 2999-06-07 08:09 UTC"):
        remote.listen(settings(**write_pair(tmp_path, not_before=future)))


def test_a_pair_is_taken_as_people_save_it(tmp_path):
    pair, both = write_pair(tmp_path), tmp_path / "both.pem"
    cert, key = (tmp_path / "cert.pem").read_text(), (tmp_path / "key.pem").read_text()
    for text in (
        key + cert,
        "\ufeff" + (cert + key).replace("\n", "\r\n"),
        f"subject=é\n{cert}\n\n{key}".strip(),
    ):
        both.write_bytes(text.encode())
        assert remote.check(settings(**dict.fromkeys(pair, str(both))))[0].scheme == "https"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(({"remoteListen": text}, "HOST:PORT") for text in ("3010", ":3010", "a", "::1:3010", "http://a:1")),
        ({"remoteListen": "127.0.0.1:65536"}, "at most 65535"),
        *(({"remoteHosts": [text]}, "no scheme, port") for text in ("a:443", "https://a", "*.a", "", ".")),
        ({"remoteTlsCert": "/cert.pem"}, "remoteTlsKey is not set"),
        ({"remoteTlsKey": "/key.pem"}, "remoteTlsCert is not set"),
        ({"remoteTlsKey": "-----BEGIN PRIVATE KEY-----\nSECRET"}, "path of a file, and not its text$"),
        *(({"remoteListen": text}, "remotePlainHttp") for text in ("0.0.0.0:0", "[::]:0", "example.com:0")),
    ],
)
def test_a_bad_setting_is_named(values, cause):
    with pytest.raises(ConfigError, match=cause):
        remote.check(settings(**values))


def test_an_address_off_loopback_needs_only_tls_or_leave_to_go_without(tmp_path):
    assert str(remote.check(settings(remoteListen="[::]:1", remotePlainHttp=True))[0]) == "http://[::]:1"
    assert (
        str(remote.check(settings(remoteListen="0.0.0.0:1", **write_pair(tmp_path)))[0])
        == "https://0.0.0.0:1"
    )


def test_a_taken_port_or_a_bad_pair_is_exit_78_and_starts_nothing(prepare, proxy, tmp_path):
    with closing(socket.create_server(("127.0.0.1", 0))) as taken:
        wisp = prepare(remoteListen=f"127.0.0.1:{taken.getsockname()[1]}")
        refused(wisp.cli("serve"), 78, "already in use", "remoteListen")
    wisp.configure(remoteTlsCert="cert.pem", remoteTlsKey="key.pem")
    refused(wisp.cli("serve"), 78, str(wisp.home / "cert.pem"))
    assert sorted(file.name for file in wisp.home.iterdir()) == ["owner.lock", "runtime.json"]


# The command line.


def test_commands_work_over_https_and_say_why_a_certificate_is_refused(reused):
    env = {"WISP_URL": (url := through(reused).url), "WISP_TOKEN": TOKEN}
    refused(reused.cli("status", env=env), 4, f"certificate of {url} is refused", "SSL_CERT_FILE")
    env["SSL_CERT_FILE"] = reused.authority
    assert reused.cli("run", "hello", env=env).stdout == "ok\n"
    done = reused.cli("status", "--url", url.replace("127.0.0.1", "localhost"), env=env)
    refused(done, 4, "not valid for 'localhost'")
    refused(reused.cli("status", "--url", f"{url}/v1/", env=env), 2, "without /v1")
