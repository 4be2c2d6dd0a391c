"""`PUT /v1/model`, between proxies on loopback."""

import json
import os
import subprocess
from contextlib import closing

import pytest

from tests.support.command import finish, launch
from tests.support.enclave import MODEL
from tests.support.issuer import Issuer, free_redirect_uri
from tests.support.proxy import Hold, Proxy, call, error
from tests.support.runtime import TOKEN, eventually, in_background
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock
from wisp.system.lock import locked

pytest_plugins = ["tests.support.enclave"]


@pytest.fixture
def other():
    with closing(Proxy()) as server:
        server.key, server.default = "sk-other", "from the other"
        yield server


def put(wisp, **body):
    return wisp.request("PUT", "/v1/model", body)


def refusal(wisp, **body):
    answer = put(wisp, **body)
    return answer.status, answer.json.get("code")


def saved(wisp):
    return json.loads((wisp.home / "runtime.json").read_text())


def logins(wisp):
    file = wisp.home / "login.json"
    return sorted(each["token"] for each in json.loads(file.read_text())["origins"].values())


def says(wisp):
    return wisp.run()["output"]["text"]


def watch_catalog(server):
    """The bearer of each request for its catalog from now on."""
    bearers = []

    def step(exchange):
        bearers.append(exchange.headers["authorization"])
        if exchange.authorised():
            exchange.answer(200, exchange.dialect.catalog(server.models))

    server.catalog_step = step
    return bearers


def test_an_apps_first_start_has_no_config_and_no_provider(prepare, other):
    wisp = prepare(env={"WISP_AGENT_TOKEN": TOKEN})
    (wisp.home / "runtime.json").unlink()
    wisp.process = launch(wisp, "serve", "--sidecar", stdin=subprocess.PIPE)
    wisp.url = json.loads(wisp.process.stdout.readline())["url"]
    assert wisp.get("/v1/model")["status"] == "login_required"
    assert [each["name"] for each in wisp.get("/v1/providers")["providers"]] == sorted(PROVIDERS)
    assert refusal(wisp, model="m") == (400, "invalid_request")

    assert put(wisp, proxyUrl=other.url, apiKey="sk-other").json["status"] == "ready"
    assert says(wisp) == "from the other"
    assert saved(wisp) == {"proxyUrl": other.url}
    assert lock.address(str(wisp.home))["modelSettings"]["proxyUrl"] == other.url
    assert wisp.cli("use", "--model", "m").returncode == 0
    assert wisp.get("/v1/model")["model"] == "m"
    assert "sk-other" not in finish(wisp.process).stderr


def test_each_origin_keeps_its_own_login_and_the_owners_settings_stay(prepare, proxy, other):
    wisp = prepare(proxyHeaders={"x-team": "a"}, modelParams={"seed": 1}, toolCallLimit=9)
    proxy.key = "sk-first"
    as_released = {"format": 1, "origin": proxy.url.removesuffix("/v1"), "token": "sk-first"}
    (wisp.home / "login.json").write_text(json.dumps(as_released))
    wisp.start()
    bearers = watch_catalog(other)
    assert refusal(wisp, proxyUrl=other.url) == (400, "login_required")
    assert bearers == [None]

    assert put(wisp, proxyUrl=other.url, apiKey="sk-other").json["dropped"] == ["proxyHeaders", "modelParams"]
    assert says(wisp) == "from the other"
    assert "seed" not in other.requests[-1]
    assert not any("x-team" in headers for headers in other.headers)
    assert saved(wisp)["toolCallLimit"] == 9

    wisp.kill()
    assert says(wisp.start()) == "from the other"
    assert put(wisp, proxyUrl=proxy.url).status == 200
    assert says(wisp) == "ok"
    wisp.post("/v1/auth/logout")
    assert logins(wisp) == ["sk-other"]
    assert "sk-" not in wisp.log


def test_what_fails_changes_nothing(wisp, proxy, other):
    proxy.key = "sk-first"
    wisp.post("/v1/auth/login", {"apiKey": "sk-first"})
    before, good = saved(wisp), {"proxyUrl": other.url, "apiKey": "sk-other"}
    for body in (
        {},
        {"provider": "nobody"},
        {"provider": "nobody", "proxyUrl": other.url},
        {"proxyUrl": "localhost:1"},
        {"proxyUrl": "http://[/v1"},
        {"model": " m"},
        good | {"apiKey": "Bearer sk-other"},
        good | {"attestation": "enforce"},
    ):
        assert refusal(wisp, **body) == (400, "invalid_request"), body
    assert refusal(wisp.holder("app", "run", "monitor"), **good) == (403, "forbidden")
    assert refusal(wisp, apiKey="sk-wrong") == (400, "login_refused")
    other.script(error(404, "no such model", "model_not_found"))
    assert refusal(wisp, **good, model="missing") == (502, "trial_failed")
    proxy.script(error(401))  # in a trial, that does not count against the login of Runs
    assert refusal(wisp, model="m") == (400, "login_required")
    assert wisp.state == "ready"

    os.mkdir(wisp.home / "runtime.json.new")  # so the config cannot be written
    assert refusal(wisp, **good) == (507, "storage_failed")
    assert saved(wisp) == before
    assert logins(wisp) == ["sk-first"]
    assert says(wisp) == "ok"

    wisp.configure(proxyUrl=other.url)
    assert refusal(wisp, apiKey="sk-first") == (409, "config_conflict")
    (wisp.home / "runtime.json").write_text("{ half an edit")
    assert refusal(wisp, **good) == (409, "config_conflict")


def test_a_working_run_keeps_its_proxy_and_a_queued_or_parked_one_gets_the_new(start, proxy, other):
    wisp = start(confirmationModes=["policy", "interactive"])
    proxy.script(call("fs_write", path="a", content="a"))
    parked = wisp.run(confirmationMode="interactive")
    proxy.script(hold := Hold(call("fs_list")), "from the first")
    session = wisp.session()
    working = in_background(wisp.run, "first", session)
    hold.wait()
    queued = wisp.run("second", session, wait=False)

    assert put(wisp, proxyUrl=other.url, apiKey="sk-other").status == 200
    assert says(wisp) == "from the other"
    hold.release()
    assert working.result()["output"]["text"] == "from the first"
    assert wisp.outcome(queued["runId"])["output"]["text"] == "from the other"
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    assert wisp.post(path, {"decision": "approve"})["output"]["text"] == "from the other"
    assert not any("authorization" in headers for headers in proxy.headers)


def test_changes_take_turns_and_keep_what_is_saved_meanwhile(wisp, proxy, other):
    other.script(hold := Hold())
    first = in_background(put, wisp, proxyUrl=other.url, apiKey="sk-other")
    hold.wait()
    second = in_background(put, wisp, model="second")
    wisp.cli("config", "set", "toolCallLimit", "9")
    hold.release()
    assert (first.result().status, second.result().status) == (200, 200)
    assert saved(wisp) == wisp.config | {"proxyUrl": other.url, "model": "second", "toolCallLimit": 9}
    assert not proxy.requests

    other.script(hold := Hold())
    third = in_background(refusal, wisp, model="third")
    hold.wait()
    wisp.cli("config", "set", "proxyApi", "responses")
    hold.release()
    assert third.result() == (409, "config_conflict")
    assert saved(wisp)["model"] == "second"


def test_a_kill_between_the_two_writes_leaves_the_old_settings(wisp, proxy, other):
    with locked(str(wisp.home)):
        in_background(put, wisp, proxyUrl=other.url, apiKey="sk-other")
        eventually((wisp.home / "login.json").exists)
        wisp.kill()
    assert says(wisp.start()) == "ok"
    assert "authorization" not in proxy.headers[-1]
    assert put(wisp, proxyUrl=other.url).status == 200


def test_what_the_environment_would_undo_is_refused(start, proxy, other):
    wisp = start(env={"WISP_API_KEY": "sk-env"})
    bearers = watch_catalog(other)
    assert refusal(wisp, proxyUrl=other.url) == (409, "config_conflict")
    assert put(wisp, model="m").status == 200
    assert proxy.headers[-1]["authorization"] == "Bearer sk-env"
    assert put(wisp, proxyUrl=other.url, apiKey="sk-other").status == 200
    wisp.post("/v1/auth/logout")
    assert wisp.run()["status"] == "failed"
    assert "Bearer sk-env" not in bearers + [headers["authorization"] for headers in other.headers]

    wisp.stop()
    wisp.process = launch(wisp, "serve", "--sidecar", "--model", "pinned", stdin=subprocess.PIPE)
    wisp.url = json.loads(wisp.process.stdout.readline())["url"]
    assert refusal(wisp, model="m") == (409, "config_conflict")
    finish(wisp.process)


def test_an_issuers_login_is_refreshed_after_a_change_of_model_and_stays_at_its_origin(start, proxy, other):
    with Issuer() as issuer:
        wisp = start(loginIssuer=issuer.url, loginRedirectUri=free_redirect_uri())
        link = wisp.post("/v1/auth/login", {"manual": True})["url"]
        wisp.post("/v1/auth/login/complete", {"redirectUrl": issuer.approve(link)})
        assert put(wisp, model="m").status == 200
        proxy.script(error(401))
        assert says(wisp) == "ok"
        assert issuer.grants == ["authorization_code", "refresh_token"]

        bearers = watch_catalog(other)
        assert refusal(wisp, proxyUrl=other.url) == (400, "login_required")
        assert bearers == [None]


def forge(enclave):
    enclave.report = lambda nonce, key: enclave.honest_report(nonce, key, debug=True)


def test_a_verdict_holds_for_every_channel_to_its_origin_and_outlasts_a_switch(start, enclave, proxy):
    wisp = start(env=enclave.environment, **enclave.config)
    assert put(wisp, model=MODEL).json["attestation"] == "enforce"
    assert says(wisp) == "Sealed."
    assert refusal(wisp, attestation="off") == (400, "invalid_request")

    forge(enclave)
    sent = len(enclave.chats)
    assert refusal(wisp, model=MODEL) == (502, "attestation_failed")
    assert wisp.run()["failure"]["reason"] == "attestation_blocked"
    assert put(wisp, proxyUrl=proxy.url).json["status"] == "ready"
    assert refusal(wisp, proxyUrl=enclave.url, attestation="off") == (400, "invalid_request")
    assert len(enclave.chats) == sent


def test_a_working_run_keeps_its_gate(start, enclave, proxy):
    wisp = start(env=enclave.environment, **enclave.config)

    def switch_and_swap_the_key():
        assert put(wisp, proxyUrl=proxy.url).status == 200
        enclave.swap_key(attested=False)
        enclave.keep_alive = False
        return "fs_list", {}

    enclave.replies.append(switch_and_swap_the_key)
    assert wisp.run()["failure"]["reason"] == "attestation_blocked"
    assert len(enclave.chats) == 1
    assert says(wisp) == "ok"


def test_a_failed_trial_of_attestation_does_not_stop_the_next_start(start, enclave):
    wisp = start(env=enclave.environment, **enclave.config | {"attestationMode": "off"})
    forge(enclave)
    assert refusal(wisp, attestation="enforce") == (502, "attestation_failed")
    assert says(wisp.restart()) == "Sealed."
