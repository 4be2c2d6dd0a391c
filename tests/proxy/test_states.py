"""The Runtime's state as its proxy comes and goes."""

import threading
from contextlib import closing

import pytest

from tests.support.proxy import PATIENCE, Proxy, error
from tests.support.runtime import eventually


def readiness(wisp):
    answer = wisp.request("GET", "/v1/ready")
    return answer.status, {flag for flag, value in answer.json.items() if value}


def test_a_run_waits_through_booting(start, proxy):
    released = threading.Event()

    def slow_catalog(exchange):
        released.wait(PATIENCE)
        exchange.answer(200, {"data": proxy.models})

    proxy.catalog_step = slow_catalog
    wisp = start("booting")
    run_id = wisp.run(wait=False)["runId"]
    eventually(lambda: wisp.get(f"/v1/runs/{run_id}")["status"] == "running")
    assert (wisp.state, readiness(wisp), proxy.requests) == ("booting", (503, set()), [])
    released.set()
    assert wisp.outcome(run_id)["status"] == "completed"
    assert readiness(wisp) == (200, {"ready", "proxyResolved"})


def test_with_no_proxy_a_login_is_required_and_runs_say_what_to_set(start):
    wisp = start("login_required", proxyUrl=None)
    failure = wisp.run()["failure"]
    assert failure["reason"] == "not_entitled" and "proxyUrl" in failure["message"]
    assert readiness(wisp) == (503, set())


def test_the_state_follows_a_proxy_that_comes_late_goes_and_comes_back(start):
    (gone := Proxy()).close()
    wisp = start("proxy_failed", proxyUrl=gone.url)
    assert readiness(wisp) == (503, {"proxyFailed"})
    assert wisp.run()["failure"]["reason"] == "network"
    for _ in range(2):
        with closing(Proxy(gone.server_port)):
            wisp.wait_for("ready")
            assert wisp.run()["status"] == "completed"
        assert wisp.run()["failure"]["reason"] == "network"
        wisp.wait_for("proxy_failed")
        assert readiness(wisp) == (503, {"proxyFailed", "proxyResolved"})


def test_a_failed_tls_handshake_is_a_network_failure(start, proxy):
    def no_tls(request, _):
        request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        request.recv(2**16)

    proxy.finish_request = no_tls
    wisp = start("proxy_failed", proxyUrl=proxy.url.replace("http:", "https:"), model="scripted")
    failure = wisp.run()["failure"]
    assert failure["reason"] == "network" and "TLS" in failure["message"]


def test_a_run_is_tried_while_the_catalog_fails(start, proxy):
    proxy.catalog_step = error(503)
    wisp = start("proxy_failed", model="scripted")
    assert wisp.run()["status"] == "completed"
    proxy.catalog_step = None
    wisp.wait_for("ready")


@pytest.mark.parametrize("catalog", [error(404), lambda exchange: exchange.answer(200, b"<html>")])
def test_a_url_with_no_catalog_behind_it_is_named_as_the_cause(start, proxy, catalog):
    proxy.catalog_step = catalog
    failure = start("proxy_failed").run()["failure"]
    assert failure["reason"] == "server_error" and "proxyUrl" in failure["message"]


def test_a_server_error_sends_a_probe_and_the_probe_decides(wisp, proxy):
    probed = threading.Event()

    def catalog(exchange):
        exchange.answer(200, {"data": proxy.models})
        probed.set()

    proxy.default, proxy.catalog_step = error(500), catalog
    assert wisp.run()["failure"]["reason"] == "server_error"
    assert probed.wait(PATIENCE)
    assert wisp.state == "ready"

    proxy.catalog_step = error(500)
    eventually(lambda: wisp.run() and wisp.state == "proxy_failed")


def test_a_401_fails_the_run_and_asks_for_a_login(wisp, proxy):
    proxy.key = "newly required"
    assert wisp.run()["failure"]["reason"] == "not_entitled"
    assert wisp.state == "login_required"
    assert wisp.run()["failure"]["reason"] == "not_entitled"
