import json
import os
import pty
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support.issuer import Issuer, free_redirect_uri
from tests.support.proxy import error
from tests.support.runtime import WISP, eventually, in_background


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def wisp(start, issuer):
    settings = {"requireLogin": True, "loginIssuer": issuer.url, "loginRedirectUri": free_redirect_uri()}
    return start("login_required", env={"BROWSER": ""}, **settings)


@contextmanager
def logging_in(wisp, *flags, stdin=subprocess.PIPE):
    """A running `wisp login`, and the link that it printed."""
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*WISP, "login", *flags], env=wisp.env, text=True, **pipes) as command:
        try:
            yield command, next(line for line in command.stderr if line.startswith("http")).strip()
        finally:
            command.kill()


def browse(url):
    with closing(HTTPConnection(urlsplit(url).netloc)) as browser:
        browser.request("GET", urlsplit(url)._replace(scheme="", netloc="").geturl())
        return browser.getresponse().status


@pytest.mark.parametrize("flag", ["--api-key-stdin", "--manual"])
def test_with_no_issuer_a_key_ends_login_required_until_the_logout(start, proxy, flag):
    proxy.key = "sk-SECRET"
    wisp = start("login_required")
    assert wisp.run()["failure"]["reason"] == "not_entitled"
    done = wisp.cli("login", flag, input="\ufeffsk-SECRET\r\n")
    assert (done.returncode, done.stdout, wisp.state) == (0, "logged in\n", "ready")
    assert wisp.restart().run()["status"] == "completed"
    assert json.loads(wisp.cli("logout", "--json").stdout)["loggedIn"] is False
    assert wisp.run()["failure"]["reason"] == "not_entitled" and wisp.state == "login_required"
    assert "SECRET" not in wisp.log + done.stderr + (wisp.home / "login.json").read_text()


def test_a_key_that_is_wrong_malformed_or_absent_says_so(start, proxy):
    proxy.key = "sk-right"
    wisp = start("login_required")
    for key, code, cause in [("sk-wrong", 1, "HTTP 401"), ("my key", 1, "no space"), ("", 2, "no API key")]:
        done = wisp.cli("login", "--api-key-stdin", input=key)
        assert (done.returncode, done.stdout) == (code, "") and cause in done.stderr


def test_a_key_typed_at_a_terminal_is_not_shown(start, proxy):
    proxy.key = "sk-SECRET"
    wisp = start("login_required")
    ours, theirs = pty.openpty()
    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*WISP, "login"], env=wisp.env, start_new_session=True, **ends) as command:
        shown = os.read(ours, 1000)
        os.write(ours, b"sk-SECRET\n")
        while b"logged in" not in shown:
            shown += os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert command.returncode == 0 and b"API key" in shown and b"SECRET" not in shown


def test_the_environments_key_is_a_login_that_logout_points_out(start, proxy):
    proxy.key = "sk-env"
    wisp = start(requireLogin=True, env={"WISP_API_KEY": "sk-env"})
    assert "WISP_API_KEY" in wisp.cli("logout").stderr
    assert wisp.run()["status"] == "completed"


def test_a_401_that_the_catalog_gave_too_heals_without_a_person(start, proxy):
    proxy.key = "sk-env"
    wisp = start(env={"WISP_API_KEY": "sk-env"})
    refusals = []
    proxy.key = "sk-other"
    proxy.catalog_step = lambda exchange: refusals.append(exchange.authorised())
    assert wisp.run()["failure"]["reason"] == "not_entitled" and wisp.state == "login_required"
    eventually(lambda: refusals)
    proxy.key, proxy.catalog_step = "sk-env", None
    wisp.wait_for("ready")


@pytest.mark.parametrize("remedy", ["login", "restart"])
def test_a_public_catalog_does_not_end_a_401_from_a_chat_request(start, proxy, remedy):
    probes = []
    proxy.catalog_step = lambda exchange: probes.append(exchange.answer(200, {"data": proxy.models}))
    wisp = start(env={"WISP_API_KEY": "sk-env"})
    proxy.script(error(401))
    assert wisp.run()["failure"]["reason"] == "not_entitled"
    probes.clear()
    eventually(lambda: len(probes) >= 2)
    assert (wisp.state, wisp.run()["failure"]["reason"]) == ("login_required", "not_entitled")
    assert len(proxy.requests) == 1
    if remedy == "login":
        wisp.cli("login", input="sk-env")
    else:
        wisp.restart()
    assert wisp.run()["status"] == "completed"


def test_a_browser_logs_in_and_a_later_denial_is_not_taken_for_success(wisp, issuer, proxy):
    with logging_in(wisp) as (command, url):
        assert browse(issuer.approve(url)) == 200
        assert (command.communicate()[0], command.returncode) == ("logged in\n", 0)
    with logging_in(wisp) as (command, url):
        browse(issuer.deny(url))
        assert "access_denied" in command.communicate()[1] and command.returncode == 1
    assert wisp.run()["status"] == "completed"
    assert proxy.headers[-1]["authorization"] == f"Bearer {issuer.access_tokens[0]}"


def test_a_wrong_paste_at_a_terminal_can_be_followed_by_the_right_one(wisp, issuer):
    ours, theirs = pty.openpty()
    with logging_in(wisp, "--manual", "--json", stdin=theirs) as (command, url):
        os.write(ours, f"{url}\n{issuer.approve(url)}\n".encode())
        assert command.wait() == 0 and "whole address" in command.stderr.read()
        assert json.load(command.stdout)["method"] == "oauth"
    os.close(ours)
    os.close(theirs)


def test_runs_share_a_refresh_and_only_a_refused_one_needs_a_person(wisp, issuer, proxy):
    with logging_in(wisp, "--manual") as (command, url):
        command.communicate(issuer.approve(url))

    def expire(token):
        def step(exchange):
            exchange.play(error(401) if exchange.headers["authorization"] == f"Bearer {token}" else "ok")

        proxy.default = step

    expire(issuer.access_tokens[0])
    runs = [in_background(wisp.run) for _ in range(8)]
    assert {run.result()["status"] for run in runs} == {"completed"}
    assert issuer.grants == ["authorization_code", "refresh_token"]

    expire(issuer.access_tokens[1])
    issuer.down = True
    assert wisp.restart().run()["failure"]["reason"] == "network" and wisp.state != "login_required"
    issuer.down = False
    assert wisp.run()["status"] == "completed"

    expire(issuer.access_tokens[2])
    issuer.live.clear()
    assert wisp.run()["failure"]["reason"] == "not_entitled" and wisp.state == "login_required"
    assert not [token for token in issuer.access_tokens + issuer.refresh_tokens if token in wisp.log]
