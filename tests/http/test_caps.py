"""Connections that have shown no token cannot crowd out those that have."""

import os
import resource
import select
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import anyio
import pytest

from tests.support.counterparts import need
from tests.support.network import REMOTE, dial, through, write_pair
from tests.support.proxy import Hold
from tests.support.runtime import eventually, in_background
from tests.support.wire import Wire, head, post
from wisp.http import acceptor, server, tcp
from wisp.system import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STRANGERS = {
    "idle": b"",
    "slow": b"GET /v1/sessions HTTP/1.1\r\nHo",
    "health": head("GET", "/v1/health"),
    "wrong token": head("GET", "/v1/sessions", token="wrong"),
    "unsent body": head("POST", "/v1/sessions", "Content-Length: 9", token=None),
}


def limited(descriptors):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))}


def descriptors(wisp):
    return len(os.listdir(f"/proc/{wisp.process.pid}/fd"))


def accepted(wisp, url):
    """How many connections the Runtime holds on that listener. One in the backlog has no inode yet."""
    with open(f"/proc/{wisp.process.pid}/net/tcp") as table:
        rows = {(row[1], row[2], row[3], row[9]) for row in map(str.split, table)}
    port, listening = f":{urlsplit(url).port:04X}", "0A"
    return sum(
        local.endswith(port) and state != listening and inode != "0" for local, _, state, inode in rows
    )


def has_ended(connection):
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


def test_with_5000_idle_connections_a_callers_run_completes(start, proxy, tmp_path):
    limits.raise_descriptor_limit()
    need(limits.descriptor_limit() > 5500, "this test needs 5,500 descriptors")
    far = through(wisp := start(**REMOTE, **write_pair(tmp_path)))
    proxy.script(hold := Hold())
    held = in_background(far.run)
    hold.wait()
    with ExitStack() as stack:
        crowd = [stack.enter_context(dial(far.url, handshake=False)) for _ in range(5000)]
        assert far.run()["status"] == wisp.run()["status"] == "completed"
        hold.release()
        assert held.result()["output"]["text"] == "held"
        assert has_ended(crowd[0]) and not has_ended(crowd[-1])
        assert descriptors(wisp) < acceptor.MAX_STRANGERS + 50


def test_no_kind_of_stranger_uses_up_the_descriptors_or_displaces_a_caller(prepare):
    wisp = prepare(**REMOTE).start(**limited(128))
    for near in (wisp, through(wisp)):
        with Wire(near.url) as caller, ExitStack() as stack:
            assert caller.send(head("GET", "/v1/sessions")).answer().status == 200
            for kind, sent in STRANGERS.items():
                for _ in range(130):
                    stack.enter_context(dial(near.url)).sendall(sent)
                assert near.run()["status"] == "completed", kind
            assert caller.send(head("GET", "/v1/sessions")).answer().status == 200
    assert "http.accept_failed" not in wisp.log


def test_callers_past_the_cap_wait_and_are_served_and_the_other_listener_stays_free(prepare, proxy):
    far = through(wisp := prepare(**REMOTE).start(**limited(128)))
    proxy.script(hold := Hold())
    request = post(f"/v1/sessions/{wisp.session()}/runs", {"input": "hi", "idempotencyKey": "k"})
    with ExitStack() as stack:
        callers = []
        for _ in range(150):
            callers.append(stack.enter_context(Wire(far.url)).send(request))
            if len(callers) <= 32:
                wisp.get("/v1/health")  # so that none is still a stranger when the next comes
        hold.wait()
        assert eventually(lambda: accepted(wisp, far.url) >= 32) and wisp.run()["status"] == "completed"
        assert accepted(wisp, far.url) < 50
        hold.release()
        # None of them closes its connection, so the later ones are served only if the Runtime does.
        assert {caller.answer().json["output"]["text"] for caller in callers} == {"held"}
    assert "http.accept_failed" not in wisp.log


@pytest.mark.anyio
async def test_a_request_that_arrives_as_its_connection_is_closed_is_not_begun():
    begun, listener = [], tcp.listen("127.0.0.1", 0)

    async def handler(request):
        begun.append(request)

    with listener, dial(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
        connection = server.ServerConnection(accepted := await tcp.accept(listener), handler, None, id)
        client.sendall(head("DELETE", "/"))
        await anyio.wait_readable(accepted)
        connection.abort()
        await connection.serve()
    assert not begun
