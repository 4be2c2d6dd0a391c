import json
import logging
import os
import secrets
import socket
import threading
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import anyio
import pytest

from tests.support.heap import holders, marker, until_gone
from tests.support.issuer import Issuer, free_redirect_uri
from wisp import config, home
from wisp.failures import ConfigError, Reason, Refusal, RunFailure, StorageError
from wisp.http import tcp
from wisp.http.client import Client
from wisp.http.connection import Origin, TransportError
from wisp.oauth import client as oauth
from wisp.proxy.logins import Logins

pytestmark = pytest.mark.anyio

PROXY = "https://proxy.invalid/v1"  # only ever compared, never contacted


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def start(tmp_path, issuer, monkeypatch):
    """Each `start()` is one life of a Runtime on the same home."""
    monkeypatch.delenv("WISP_API_KEY", raising=False)
    redirect = free_redirect_uri()

    @asynccontextmanager
    async def start(**values):
        base = {"proxyUrl": PROXY, "loginIssuer": issuer.url, "loginRedirectUri": redirect}
        values = {key: value for key, value in (base | values).items() if value is not None}
        settings = config.build({"agentToken": "t" * 32, **values}, home.Location(str(tmp_path), "unused"))
        async with aclosing(Client()) as client:
            login = Logins(settings, client).login_for(settings)
            login.changes = []
            login.login_changed = lambda: login.changes.append(login.missing)
            login.watchers.add(login)
            async with anyio.create_task_group() as tasks:
                await tasks.start(login.run)
                yield login
                tasks.cancel_scope.cancel()

    return start


@pytest.fixture
def age(tmp_path):
    def age(*times):
        """Put these times of the stored login in the past."""
        amend(tmp_path, dict.fromkeys(times, 1))

    return age


@pytest.fixture
async def expired(start, issuer, age):
    async with start() as login:
        await log_in(login, issuer)
    age("refreshAt", "expiresAt")
    issuer.asked.clear()


async def never_refused(_key):
    return False


def stored(home_dir):
    return json.loads((home_dir / "login.json").read_text())["origins"][str(Origin.of(PROXY))]


def amend(home_dir, fields):
    origins = {str(Origin.of(PROXY)): stored(home_dir) | fields}
    (home_dir / "login.json").write_text(json.dumps({"format": 1, "origins": origins}))


async def log_in(login, issuer):
    await login.complete(issuer.approve(await login.begin(manual=True)))


async def browse(url):
    async with aclosing(Client()) as client, client.request("GET", url) as response:
        return response.status, (await response.read(10_000)).decode()


async def test_a_key_takes_effect_at_once_and_survives_a_restart(start, tmp_path):
    async with start() as login:
        assert login.missing and await login.token() is None
        await login.use_key("\ufeff sk-one\r\n", never_refused)
        assert login.changes == [False]
    assert (tmp_path / "login.json").stat().st_mode & 0o777 == 0o600
    async with start(loginIssuer=None) as login:
        assert await login.token() == "sk-one"
        assert login.status() == {"loggedIn": True, "method": "api_key", "issuer": None, "pending": False}


@pytest.mark.parametrize(
    "other", ["https://other.invalid/v1", "https://proxy.invalid:8443/v1", "http://proxy.invalid/v1"]
)
async def test_a_login_goes_only_to_the_origin_it_was_made_for(start, other):
    async with start() as login:
        await login.use_key("sk-one", never_refused)
    async with start(proxyUrl=other) as login:
        assert login.missing and await login.token() is None
    async with start(proxyUrl="https://PROXY.invalid:443/api") as login:
        assert await login.token() == "sk-one"


@pytest.mark.parametrize("key", ["", " ", "Bearer sk-MARK", "sk-MARK\nx: y", "sk-MARK…", "MARK" * 5000])
async def test_a_key_that_cannot_be_sent_is_refused_unquoted_and_the_old_one_stays(start, key):
    async with start() as login:
        await login.use_key("sk-one", never_refused)
        with pytest.raises(Refusal, match="apiKey") as refusal:
            await login.use_key(key, never_refused)
        assert "MARK" not in str(refusal.value)
        assert await login.token() == "sk-one"


async def test_the_environments_key_serves_unless_a_login_is_stored(start, monkeypatch, tmp_path):
    monkeypatch.setenv("WISP_API_KEY", "sk-env\n")
    async with start() as login:
        assert not login.missing and await login.token() == "sk-env"
        await login.use_key("sk-stored", never_refused)
        assert await login.token() == "sk-stored"
        await login.logout()
        assert await login.token() == "sk-env"
    assert "sk-" not in (tmp_path / "login.json").read_text()


async def test_the_embedded_model_gets_no_key_and_needs_no_login(start, monkeypatch):
    monkeypatch.setenv("WISP_API_KEY", "sk-env")
    async with start(proxyUrl=None, localModel="tiny", requireLogin=True) as login:
        assert not login.missing and await login.token() is None
        with pytest.raises(Refusal, match="needs no login"):
            await login.use_key("sk-one", never_refused)
    async with start(proxyUrl=None) as login:
        assert login.missing
        with pytest.raises(Refusal, match="proxyUrl"):
            await login.begin(manual=True)


async def test_a_401_marks_the_key_without_erasing_it_and_an_acceptance_heals_it(start):
    async with start(requireLogin=False) as login:
        assert not login.missing
        assert not await login.refused(None)
        await login.use_key("sk-one", never_refused)
        assert not await login.refused("sk-one")
        assert not login.status()["loggedIn"] and await login.token() == "sk-one"
        login.accepted()
        login.accepted()
        assert login.changes == [True, False, True, False]


async def test_a_late_401_for_an_old_key_does_not_touch_the_new_one(start):
    async with start() as login:
        await login.use_key("sk-new", never_refused)
        assert await login.refused("sk-old")
        login.lost("sk-old")
        assert not login.missing


async def test_a_pasted_redirect_logs_in_with_pkce_however_it_was_wrapped(start, issuer):
    async with start() as login:
        url = await login.begin(manual=True)
        assert dict(parse_qsl(urlsplit(url).query))["scope"] == "openid offline_access"
        assert login.status()["pending"]
        redirect = issuer.approve(url)
        await login.complete(f' "{redirect[:60]}\r\n  {redirect[60:]}#_" ')
        assert login.status() == {"loggedIn": True, "method": "oauth", "issuer": issuer.url, "pending": False}
        with pytest.raises(Refusal, match="No login is waiting"):
            await login.complete(redirect)
    async with start() as login:
        assert await login.token() == issuer.access_tokens[0]
    assert issuer.grants == ["authorization_code"]


async def test_a_code_from_another_attempt_fails_the_issuers_pkce_check(start, issuer):
    async with start() as login:
        foreign = issuer.approve(await login.begin(manual=True))
        own = issuer.approve(await login.begin(manual=True))
        with pytest.raises(Refusal, match="invalid_grant"):
            await login.complete(foreign.partition("&")[0] + "&" + own.partition("&")[2])
        assert login.missing


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("state=", "state=é"),
        lambda url: url.replace("state=", "other="),
        lambda url: url.replace("code=", "other="),
        lambda url: url.replace("iss=", "iss=x"),
        lambda url: "http://[",
        lambda url: "",
    ],
)
async def test_a_wrong_redirect_reaches_no_issuer_and_leaves_the_login_pending(start, issuer, spoil):
    async with start() as login:
        redirect = issuer.approve(await login.begin(manual=True))
        with pytest.raises(Refusal, match="redirectUrl"):
            await login.complete(spoil(redirect))
        assert issuer.grants == []
        await login.complete(redirect)
        assert not login.missing


async def test_an_issuer_that_promises_iss_is_believed_only_with_it(start, issuer):
    issuer.metadata = {"authorization_response_iss_parameter_supported": True}
    async with start() as login:
        url = await login.begin(manual=False)
        for redirect in (issuer.approve(url), issuer.deny(url)):
            for instead in ("", "&iss="):
                status, page = await browse(redirect.partition("&iss=")[0] + instead)
                assert status == 400 and "has no iss" in page
        assert issuer.grants == [] and login.status()["pending"]
        assert (await browse(issuer.approve(url)))[0] == 200


@pytest.mark.parametrize("metadata", [{}, {"authorization_response_iss_parameter_supported": False}])
async def test_an_issuer_that_promises_no_iss_needs_none(start, issuer, metadata):
    issuer.metadata = metadata
    async with start() as login:
        await login.complete(issuer.approve(await login.begin(manual=True)).partition("&iss=")[0])
        assert not login.missing


async def test_the_listener_takes_one_redirect_and_closes(start, issuer):
    async with start() as login:
        stale = issuer.approve(await login.begin(manual=False))
        redirect = issuer.approve(await login.begin(manual=False))
        assert (await browse(stale))[0] == 400
        assert (await browse(redirect.replace("/callback", "/favicon.ico")))[0] == 404
        assert await browse(redirect) == (200, "Wisp is logged in. You can close this page.\n")
        assert await login.token() == issuer.access_tokens[0]
        with pytest.raises(TransportError):
            await browse(redirect)


async def test_a_denial_ends_the_login_and_is_named(start, issuer):
    async with start() as login:
        status, page = await browse(issuer.deny(await login.begin(manual=False)))
        assert status == 400 and "access_denied" in page and "access_denied" in login.status()["lastError"]
        assert login.missing and not login.status()["pending"]


async def test_a_login_that_nobody_finishes_expires(start, issuer, monkeypatch):
    monkeypatch.setattr("wisp.oauth.sign_in.PENDING_SECONDS", 0)
    async with start() as login:
        redirect = issuer.approve(await login.begin(manual=True))
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(Refusal, match="No login is waiting"):
            await login.complete(redirect)


async def test_a_redirect_port_in_use_points_to_the_manual_login(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with start(loginRedirectUri=f"http://localhost:{taken.getsockname()[1]}/") as login:
            with pytest.raises(Refusal, match="--manual"):
                await login.begin(manual=False)
            assert not login.status()["pending"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
async def test_port_0_gives_each_login_a_free_port(start, issuer, host):
    if host == "[::1]":
        try:
            tcp.listen("::1", 0).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    uri = f"http://{host}:0/back:0"
    async with start(loginRedirectUri=uri) as one, start(loginRedirectUri=uri) as other:
        redirects = [issuer.approve(await login.begin(manual=False)) for login in (one, other)]
        for redirect in redirects:
            port = urlsplit(redirect).port
            assert port and redirect.startswith(f"http://{host}:{port}/back:0?")
            assert (await browse(redirect))[0] == 200  # the issuer compares the exchange's redirect_uri
        assert not one.missing and not other.missing


async def test_port_0_in_a_manual_login_names_a_real_port_and_listens_nowhere(start, issuer, monkeypatch):
    monkeypatch.delattr(tcp, "listen")
    async with start(loginRedirectUri="http://127.0.0.1:0/callback") as login:
        redirect = issuer.approve(await login.begin(manual=True))
        assert urlsplit(redirect).port >= 49152
        await login.complete(redirect)
        assert not login.missing


async def test_an_issuer_that_is_down_is_a_502_and_the_redirect_can_be_given_again(start, issuer):
    async with start() as login:
        redirect = issuer.approve(await login.begin(manual=True))
        issuer.down = True
        for step in (login.begin(manual=True), login.complete(redirect)):
            with pytest.raises(Refusal) as refusal:
                await step
            assert refusal.value.status == 502
        issuer.down = False
        await login.complete(redirect)
        assert not login.missing


@pytest.mark.parametrize(
    "metadata",
    [
        {"issuer": "https://other.invalid"},
        {"issuer": None},
        {"authorization_endpoint": "http://other.invalid/authorize"},
        {"authorization_endpoint": "file:///etc/passwd"},
        {"authorization_endpoint": "https://other.invalid/\x1b[2J"},
        {"authorization_endpoint": ["https://other.invalid"]},
    ],
)
@pytest.mark.parametrize("name", ["openid-configuration", "oauth-authorization-server"])
async def test_a_discovery_document_that_cannot_be_trusted_starts_nothing(start, issuer, metadata, name):
    issuer.metadata, issuer.metadata_path = metadata, f"/.well-known/{name}"
    async with start() as login:
        with pytest.raises(Refusal, match="metadata"):
            await login.begin(manual=True)


@pytest.mark.parametrize("not_found", [(404, {}), (200, b"<html>Welcome</html>")])
@pytest.mark.parametrize(
    ("path", "metadata_path"),
    [
        ("", "/.well-known/oauth-authorization-server"),
        ("/", "/.well-known/oauth-authorization-server"),
        ("/realms/a/", "/.well-known/oauth-authorization-server/realms/a"),
        ("/realms/a", "/.well-known/openid-configuration/realms/a"),
        ("/realms/a", "/realms/a/.well-known/openid-configuration"),
    ],
)
async def test_metadata_at_any_standard_place_serves_a_login_to_its_end(
    start, issuer, path, metadata_path, not_found
):
    issuer.metadata = {"issuer": issuer.url + path}
    issuer.metadata_path, issuer.not_found = metadata_path, not_found
    async with start(loginIssuer=issuer.url + path) as login:
        await log_in(login, issuer)
        assert await login.refused(await login.token())
        await login.logout()
    assert issuer.grants == ["authorization_code", "refresh_token"] and not issuer.live


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
async def test_a_client_secret_is_sent_the_way_the_issuer_asks(start, issuer, method):
    issuer.secret = "a:b c+é"
    issuer.metadata = {"token_endpoint_auth_methods_supported": [method]}
    async with start(loginClientSecret=issuer.secret) as login:
        await log_in(login, issuer)
        assert await login.refused(await login.token())


async def test_concurrent_runs_share_one_refresh_that_is_stored_before_use(start, issuer, expired, tmp_path):
    seen = []

    async def run():
        seen.append((await login.token(), stored(tmp_path)["refreshToken"]))

    async with start() as login, anyio.create_task_group() as runs:
        for _ in range(20):
            runs.start_soon(run)
    assert seen == [(issuer.access_tokens[1], issuer.refresh_tokens[1])] * 20
    assert issuer.grants.count("refresh_token") == 1 and login.changes == []


@pytest.mark.parametrize("rotates", [True, False])
async def test_each_401_costs_one_refresh_however_many_runs_met_it(start, issuer, rotates):
    issuer.rotates = rotates
    answers = []

    async def run(token):
        answers.append(await login.refused(token))

    async with start() as login:
        await log_in(login, issuer)
        for _ in range(3):
            token = await login.token()
            async with anyio.create_task_group() as runs:
                for _ in range(5):
                    runs.start_soon(run, token)
            await run(token)
        assert answers == [True] * 18 and issuer.grants.count("refresh_token") == 3
        login.lost(await login.token())
        assert not await login.refused(await login.token())
        assert login.missing and issuer.grants.count("refresh_token") == 3


async def test_a_rotated_token_outlives_a_cancelled_run_and_a_stopping_runtime(start, issuer, expired):
    issuer.gate.clear()
    async with anyio.create_task_group() as later, start() as login:
        async with anyio.create_task_group() as run:
            run.start_soon(login.token)
            await anyio.to_thread.run_sync(issuer.asked.wait)
            run.cancel_scope.cancel()
        later.start_soon(anyio.to_thread.run_sync, issuer.gate.set)
    async with start() as login:
        assert await login.token() == issuer.access_tokens[1]
        assert await login.refused(issuer.access_tokens[1])


async def test_a_silent_issuer_holds_up_neither_a_usable_token_nor_the_stop(start, issuer, age, monkeypatch):
    monkeypatch.setattr("wisp.oauth.refresh.EARLY_REFRESH_TIMEOUT", 0.05)
    monkeypatch.setattr("wisp.proxy.login.REFRESH_DRAIN_SECONDS", 0.05)
    async with start() as login:
        await log_in(login, issuer)
    age("refreshAt")
    issuer.gate.clear()
    async with start() as login:
        assert await login.token() == issuer.access_tokens[0]


async def test_a_logout_during_a_refresh_is_not_undone_by_it(start, issuer, expired, tmp_path):
    issuer.gate.clear()
    async with start() as login, anyio.create_task_group() as run:
        run.start_soon(login.token)
        await anyio.to_thread.run_sync(issuer.asked.wait)
        await login.logout()
        issuer.gate.set()
    assert login.missing and "refresh-" not in (tmp_path / "login.json").read_text()


async def test_a_new_login_does_not_share_the_fate_of_the_old_ones_refresh(start, issuer, expired):
    issuer.scripted = [(400, {"error": "invalid_grant"})]
    gate, holding, released = issuer.gate, threading.Event(), threading.Event()

    def hold_this_request_alone():
        issuer.gate = gate
        holding.set()
        released.wait()

    issuer.gate = SimpleNamespace(wait=hold_this_request_alone, set=released.set)
    async with start() as login, anyio.create_task_group() as run:
        run.start_soon(login.token)
        await anyio.to_thread.run_sync(holding.wait)
        await log_in(login, issuer)
        run.start_soon(anyio.to_thread.run_sync, released.set)
        assert await login.refused(issuer.access_tokens[1])
        assert await login.token() == issuer.access_tokens[2]


async def test_a_logout_revokes_the_refresh_token(start, issuer):
    async with start() as login:
        await log_in(login, issuer)
        await login.logout()
        assert login.changes == [False, True] and not issuer.live


async def test_a_refused_refresh_needs_a_new_login_and_leaks_no_token(start, issuer, expired, caplog):
    caplog.set_level(logging.DEBUG, "wisp")
    issuer.live.clear()
    async with start(requireLogin=False) as login:
        with pytest.raises(RunFailure, match="invalid_grant") as failure:
            await login.token()
        assert failure.value.reason is Reason.NOT_ENTITLED
        assert await login.token() is None and login.changes == [True]
        await log_in(login, issuer)
        assert not login.missing
    said = str(failure.value) + str([record.fields for record in caplog.records if record.name == "wisp"])
    assert "login.lost" in caplog.messages and "refresh-" not in said


@pytest.mark.parametrize(
    "answer",
    [
        (503, {"error": "invalid_grant"}),
        (429, {"error": "slow_down"}),
        (400, {"error": "temporarily_unavailable"}),
        (403, b"<html>Blocked</html>"),
        (403, {"error": "Forbidden"}),
        (401, {"error": "unauthorized"}),
        (400, {"error": {"code": "invalid_grant"}}),
        (200, {"error": True}),
        (200, b"[]"),
        (200, {"access_token": "two\nlines"}),
        (200, {"access_token": "bound", "token_type": "DPoP"}),
    ],
)
async def test_an_issuer_in_trouble_does_not_cost_the_login(start, issuer, expired, answer):
    issuer.scripted = [answer]
    async with start() as login:
        with pytest.raises(RunFailure) as failure:
            await login.token()
        assert failure.value.reason is Reason.NETWORK and not login.missing
        assert await login.token() == issuer.access_tokens[1]


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "invalid_request"),
        (401, "invalid_client"),
        (403, "invalid_grant"),
        (200, "invalid_grant"),
        (400, "unauthorized_client"),
        (400, "unsupported_grant_type"),
        (400, "invalid_scope"),
    ],
)
async def test_each_standard_token_error_erases_the_login(start, issuer, expired, tmp_path, status, code):
    issuer.scripted = [(status, {"error": code})]
    async with start() as login:
        with pytest.raises(RunFailure, match=f"refused: {code}"):
            await login.token()
    assert login.missing and "refresh-" not in (tmp_path / "login.json").read_text()


async def test_another_error_is_named_only_if_it_is_a_code(start, issuer, expired):
    issuer.scripted = [(400, {"error": "interaction_required"}), (403, {"error": f"No {issuer.live}"})]
    async with start() as login:
        for cause in (r"\(HTTP 400, interaction_required\)", r"\(HTTP 403\)"):
            with pytest.raises(RunFailure, match=cause):
                await login.token()


async def test_a_sign_in_outlasts_a_gateways_error_and_ends_on_the_issuers_own(start, issuer):
    issuer.scripted = [(403, {"error": code}) for code in ("Forbidden", "server_error", "access_denied")]
    async with start() as login:
        redirect = issuer.approve(await login.begin(manual=False))
        assert [(await browse(redirect))[0] for _ in range(3)] == [502, 502, 400]
        assert "access_denied" in login.status()["lastError"]


async def test_a_token_near_its_end_is_used_while_the_issuer_is_down(start, issuer, age):
    async with start() as login:
        await log_in(login, issuer)
    age("refreshAt")
    issuer.down = True
    async with start() as login:
        assert await login.token() == issuer.access_tokens[0]
        with pytest.raises(RunFailure, match="issuer cannot be reached"):
            await login.refused(issuer.access_tokens[0])
        assert not login.missing
        issuer.down = False
        assert await login.token() == issuer.access_tokens[1]


async def test_a_rotated_token_waits_in_memory_while_the_home_cannot_be_written(
    start, issuer, expired, tmp_path
):
    os.mkdir(tmp_path / "login.json.new")
    async with start() as login:
        with pytest.raises(RunFailure, match="cannot be stored"):
            await login.token()
        with pytest.raises(StorageError):
            await login.use_key("sk-one", never_refused)
        os.rmdir(tmp_path / "login.json.new")
        assert await login.token() == issuer.access_tokens[1]
    assert issuer.grants.count("refresh_token") == 1


async def test_a_logout_revokes_a_rotated_token_that_was_never_stored(start, issuer, expired, tmp_path):
    os.mkdir(tmp_path / "login.json.new")
    async with start() as login:
        with pytest.raises(RunFailure, match="cannot be stored"):
            await login.token()
        os.rmdir(tmp_path / "login.json.new")
        assert issuer.live
        await login.logout()
    assert not issuer.live


async def test_a_refresh_token_goes_to_no_other_issuer(start, expired):
    with Issuer() as other:
        async with start(loginIssuer=other.url) as login:
            assert login.missing and await login.token() is None
        assert other.grants == []


async def test_a_token_with_no_stated_lifetime_is_never_due(start, issuer):
    issuer.lifetime = None
    async with start() as login:
        await log_in(login, issuer)
    async with start() as login:
        assert await login.token() == issuer.access_tokens[0]
    assert issuer.grants == ["authorization_code"]


@pytest.mark.parametrize(
    "values", [{"loginIssuer": "http://issuer.invalid"}, {"loginRedirectUri": "http://issuer.invalid/back"}]
)
async def test_a_setting_that_would_expose_a_login_stops_the_start(start, values):
    with pytest.raises(ConfigError, match=next(iter(values))):
        async with start(**values):
            pass


@pytest.mark.parametrize(
    "damage",
    [{"token": 7}, {"issuer": None}, {"expiresAt": "soon"}, {"refreshAt": None}, {"expiresAt": 10**400}],
)
async def test_a_damaged_login_stops_the_start_and_is_named(start, expired, tmp_path, damage):
    amend(tmp_path, damage)
    with pytest.raises(ConfigError, match=r"login\.json is damaged"):
        async with start():
            pass


# Faults in the background.


async def crash(*_):
    raise RuntimeError


async def test_a_refresh_that_crashes_fails_its_runs_and_the_next_one_works(
    start, issuer, expired, monkeypatch, caplog
):
    async with start() as login:
        with monkeypatch.context() as patch:
            patch.setattr(oauth.Issuer, "refresh", crash)
            with pytest.raises(RunFailure) as failure:
                await login.token()
        assert failure.value.reason is Reason.INTERNAL and "task.crashed" in caplog.messages
        assert await login.token() == issuer.access_tokens[1]


async def test_a_listener_that_crashes_fails_its_login_and_frees_the_port(start, issuer, monkeypatch, caplog):
    async with start() as login:
        with monkeypatch.context() as patch:
            patch.setattr(tcp, "accept", crash)
            await login.begin(manual=False)
            await anyio.wait_all_tasks_blocked()
        assert not login.status()["pending"] and "log has the diagnostics" in login.status()["lastError"]
        assert "task.crashed" in caplog.messages
        assert (await browse(issuer.approve(await login.begin(manual=False))))[0] == 200


# Secrets in memory.


def marked_tokens():
    return 200, {"access_token": f"access-{marker()}", "refresh_token": f"refresh-{marker()}"}


async def test_a_logout_leaves_no_key_in_memory(start):
    async with start() as login:
        await login.use_key(marker(), never_refused)
        assert holders()
        await login.logout()
        await until_gone()


@pytest.mark.parametrize("finished", [True, False])
async def test_a_logout_leaves_no_pkce_verifier_in_memory(start, issuer, monkeypatch, finished):
    monkeypatch.setattr(secrets, "token_urlsafe", lambda size=32: "x" * size + marker() * (size == 48))
    async with start() as login:
        redirect = issuer.approve(await login.begin(manual=False))
        assert holders()
        if finished:
            assert (await browse(redirect))[0] == 200
        await login.logout()
        await until_gone()


async def test_a_logout_leaves_no_unsaved_token_in_memory(start, issuer, expired, tmp_path):
    issuer.scripted = [marked_tokens()]
    os.mkdir(tmp_path / "login.json.new")
    async with start() as login:
        with pytest.raises(RunFailure, match="cannot be stored"):
            await login.token()
        os.rmdir(tmp_path / "login.json.new")
        assert holders()
        await login.logout()
        await until_gone()


async def test_a_logout_leaves_no_token_in_a_refresh_that_hangs(start, issuer, age):
    issuer.scripted = [marked_tokens()]
    async with start() as login:
        await log_in(login, issuer)
    age("refreshAt")
    issuer.scripted = [(503, {})]
    issuer.asked.clear()
    issuer.gate.clear()
    async with start() as login, anyio.create_task_group() as run:
        run.start_soon(login.token)
        await anyio.to_thread.run_sync(issuer.asked.wait)
        assert holders()
        await login.logout()
        await until_gone()
