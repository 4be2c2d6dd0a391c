"""No kind of connection can crowd out the callers of a listener."""

import os
import resource
import select
import sys
from contextlib import ExitStack

import anyio
import pytest

from tests.support.counterparts import need
from tests.support.network import REMOTE, dial, through, write_pair
from tests.support.proxy import Hold
from tests.support.runtime import in_background
from tests.support.wire import Wire, head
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


def test_a_full_listener_refuses_at_once_and_still_answers_what_is_urgent(prepare, proxy):
    far = through(wisp := prepare(**REMOTE).start(**limited(128)))
    wisp.holder("bot", "run")
    proxy.script(hold := Hold())
    run = wisp.run(wait=False)["runId"]
    hold.wait()
    with ExitStack() as stack:
        watchers = []
        for _ in range(32):
            watchers.append(stack.enter_context(Wire(far.url)).send(head("GET", f"/v1/runs/{run}/events")))
            assert watchers[-1].answer(with_body=False).status == 200
        refused = far.request("GET", "/v1/sessions")
        assert (refused.status, refused.json["code"]) == (429, "too_many_connections")
        assert wisp.run()["status"] == "completed"  # on the other listener
        assert far.state == "ready"
        assert far.request("DELETE", "/v1/tokens/bot").status == 204
        assert far.request("POST", f"/v1/runs/{run}/cancel").status == 202
    assert "http.accept_failed" not in wisp.log


def test_idle_connections_give_way_and_a_token_leaves_half_of_a_small_listener(prepare, proxy):
    wisp = prepare().start(**limited(128))
    token = wisp.holder("bot", "run")
    proxy.script(Hold())
    watch = head("GET", f"/v1/runs/{token.run(wait=False)['runId']}/events", token=token.token)
    with ExitStack() as stack:
        idle = []
        for _ in range(70):
            idle.append(stack.enter_context(Wire(wisp.url)).send(head("GET", "/v1/sessions")))
            assert idle[-1].answer().status == 200
        assert idle[0].is_closed()
        statuses = [
            stack.enter_context(Wire(wisp.url)).send(watch).answer(with_body=False).status for _ in range(40)
        ]
        assert statuses == [200] * 32 + [429] * 8
        assert wisp.get("/v1/sessions")["sessions"]


@pytest.mark.anyio
async def test_a_request_without_a_place_is_never_displaced_while_it_is_acted_on(monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_STRANGERS", 1)
    begun, go_on, listener = anyio.Event(), anyio.Event(), tcp.listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def handler(request):
        await request.body()
        if request.path == "/first":
            begun.set()
            await go_on.wait()
        go_on.set()
        return server.Response(204)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(acceptor.Acceptor(handler).serve, listener)
        with Wire(url).send(head("POST", "/first")) as first:
            await begun.wait()
            with Wire(url).send(head("POST", "/second")):
                assert (await anyio.to_thread.run_sync(first.answer)).status == 204
        tasks.cancel_scope.cancel()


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
