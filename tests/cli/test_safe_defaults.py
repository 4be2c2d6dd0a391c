"""A missing, stale or refused credential never turns into more power, or into another destination."""

import json
from argparse import Namespace

import pytest

from tests.support.command import refused
from tests.support.proxy import call
from wisp.cli.commands.connectors.programs import absolute_if_path
from wisp.cli.connection import connect


@pytest.mark.parametrize("variable", ["WISP_TOKEN", "WISP_HOME", "WISP_URL"])
def test_an_empty_variable_is_a_bad_command_line(reused, variable):
    refused(reused.cli("sessions", "list", env={variable: ""}), 2, variable)


@pytest.mark.parametrize("option", ["--token", "--home", "--url", "--config"])
def test_a_blank_option_is_a_bad_command_line(reused, option):
    refused(reused.cli("sessions", "list", option, " "), 2, option)


def test_the_locks_token_has_the_owners_keys_and_dies_with_its_process(wisp):
    token = json.loads((wisp.home / "runtime.lock").read_text())["token"]
    outcome = wisp.run(session=(session := wisp.session()), idempotencyKey="k")
    assert wisp.seen_with(token).run(session=session, idempotencyKey="k") == outcome
    assert wisp.restart().seen_with(token).request("GET", "/v1/sessions").status == 401


def test_a_command_that_outlasts_a_restart_reads_the_new_token(wisp):
    client = connect(Namespace(home=str(wisp.home), config=None, url=None, token=None))
    wisp.restart()
    assert client.call("GET", "/v1/sessions")["sessions"] == []


def test_standalone_uses_a_running_runtime_only_on_the_settings_that_it_was_given(shared):
    wisp, proxy = shared
    for variable, value, key in (("WISP_MODEL", "other", "model"), ("WISP_PROXY_URL", wisp.url, "proxyUrl")):
        refused(wisp.cli("run", "--standalone", "hi", env={variable: value}), 2, key)
    assert not proxy.requests
    assert wisp.cli("run", "--standalone", "hi", env={"WISP_PROXY_URL": proxy.url + "/"}).returncode == 0


def test_a_refused_key_leaves_the_old_login(wisp, proxy):
    proxy.key = "right"
    wisp.post("/v1/auth/login", {"apiKey": "right"})
    done = wisp.cli("login", "--api-key-stdin", input="wrong")
    assert (done.returncode, "unchanged" in done.stderr) == (1, True)
    assert wisp.run()["status"] == "completed"
    assert "wrong" not in (wisp.home / "login.json").read_text()


def test_a_proxy_that_is_down_refuses_no_key(wisp, proxy):
    proxy.close()
    assert wisp.post("/v1/auth/login", {"apiKey": "untried"})["loggedIn"]


def test_a_restored_token_waits_to_be_enabled_or_rotated(wisp, prepare, tmp_path):
    kept, leaked = (wisp.holder(name, "run").token for name in ("kept", "leaked"))
    wisp.cli("backup", tmp_path / "backup")
    (other := prepare()).cli("restore", tmp_path / "backup")
    other.start()
    refused(other.seen_with(kept).cli("sessions", "list"), 5, "wisp tokens enable kept")
    other.cli("tokens", "enable", "kept")
    rotated = other.post("/v1/tokens/leaked/rotate", {"graceMs": 600_000})["token"]
    other.restart()
    answers = [other.seen_with(each).request("GET", "/v1/sessions") for each in (kept, rotated, leaked)]
    assert [answer.status for answer in answers] == [200, 200, 401]


def test_after_the_loss_of_the_database_nothing_is_allowed(wisp, proxy):
    wisp.stop()
    (wisp.home / "wisp.db").unlink()
    assert wisp.cli("serve", "--accept-loss", "--check").returncode == 0
    assert wisp.start().get("/v1/permissions")["rules"] == []
    proxy.script(call("fs_list"))
    assert [each["ok"] for each in wisp.run()["toolCalls"]] == [False]


def test_a_connectors_argument_stays_text_beside_a_folder_of_its_name(tmp_path):
    (tmp_path / "example.com").mkdir()
    (tmp_path / "server.py").touch()
    words = [
        absolute_if_path(word, str(tmp_path)) for word in ("example.com", "./example.com", "server.py", ".")
    ]
    assert words == ["example.com", str(tmp_path / "example.com"), str(tmp_path / "server.py"), str(tmp_path)]
