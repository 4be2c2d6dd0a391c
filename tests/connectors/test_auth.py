import json
import os
import socket
import ssl
from contextlib import aclosing
from urllib.parse import parse_qsl, urljoin, urlsplit

import anyio
import pytest
import trustme

from tests.support.heap import holders, marker, until_gone
from tests.support.mcp import caller, registry, scripted, until
from tests.support.mcp_http import HttpServer
from tests.support.mcp_oauth import McpIssuer, ProtectedServer
from wisp.failures import Refusal, ToolError
from wisp.http.client import Client

pytestmark = pytest.mark.anyio

FIX = "run `wisp connectors login web`"
CLIENT = {"clientId": "wisp", "clientSecret": "s3cret"}


@pytest.fixture
def issuer():
    with McpIssuer() as issuer:
        yield issuer


@pytest.fixture
def web(issuer):
    with ProtectedServer(issuer) as server:
        yield server


@pytest.fixture
async def connectors(tmp_path, web):
    async with registry(tmp_path) as running:
        await running.add({"name": "web", "url": web.url})
        yield running


@pytest.fixture
async def act(connectors, issuer):
    await log_in(connectors, issuer)
    return await tool(connectors)


@pytest.fixture
def stored(tmp_path):
    return (tmp_path / "connectors.json").read_text


async def log_in(connectors, issuer, **options):
    login = connectors.login("web")
    url = (await login.begin({"manual": True, **options}))["url"]
    await login.complete(issuer.approve(url))
    return dict(parse_qsl(urlsplit(url).query))


async def tool(connectors):
    return caller(*await connectors.tools("web"))


def state(connectors):
    return [connectors.view("web")[field] for field in ("status", "loginRequired")]


async def test_a_server_that_answers_401_is_down_until_a_browser_logs_in(connectors, issuer, tmp_path):
    with pytest.raises(Refusal, match=FIX):
        await tool(connectors)
    assert state(connectors) == ["down", True] and not issuer.paths
    redirect = issuer.approve((await connectors.login("web").begin({}))["url"])
    async with aclosing(Client()) as browser, browser.request("GET", redirect) as page:
        assert page.status == 200
    assert await (await tool(connectors))({}) == "acted"
    assert state(connectors) == ["running", False]
    assert (tmp_path / "connectors.json").stat().st_mode & 0o777 == 0o600


async def test_a_login_survives_a_restart_and_other_changes_and_replaces_a_header(connectors, act, tmp_path):
    await connectors.update("web", {"trusted": True, "headers": {"AUTHORIZATION": "Bearer old"}})
    async with registry(tmp_path) as restarted:
        assert await (await tool(restarted))({}) == "acted"


async def test_a_damaged_login_costs_only_its_connector(act, stored, tmp_path):
    (tmp_path / "connectors.json").write_text(stored().replace('"token"', '"t"'))
    async with registry(tmp_path) as restarted:
        with pytest.raises(Refusal, match=FIX):
            await tool(restarted)


@pytest.mark.parametrize("client", [{}, CLIENT], ids=["registered by Wisp", "registered by hand"])
async def test_an_issuer_that_lists_basic_but_reads_only_the_form_serves(connectors, issuer, client):
    issuer.secret = "s3cret"
    issuer.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_basic", "client_secret_post"]
    issuer._client = lambda _, form: (form.get("client_id"), form.get("client_secret"))
    await log_in(connectors, issuer, **client)
    assert await tool(connectors)


# Refreshing.


async def test_calls_that_are_turned_away_share_one_refresh_and_the_next_call_runs(act, issuer, web, stored):
    async def refused():
        with pytest.raises(ToolError, match="has renewed its login"):
            await act({})

    def answer(exchange):
        on_disk.append(issuer.refresh_tokens[1] in stored())
        exchange.as_usual()

    on_disk, web.tool = [], answer
    issuer.valid.clear()
    issuer.gate.clear()
    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(refused)
        await until(lambda: len(web.got("tools/call")) == 4)
        issuer.gate.set()
    assert await act({}) == "acted"
    assert on_disk == [True] and issuer.grants == ["authorization_code", "refresh_token"]


async def test_a_token_that_has_expired_is_refreshed_before_it_is_sent(act, issuer, web, stored, tmp_path):
    document = json.loads(stored())
    document["connectors"][0]["login"]["tokens"] |= {"refreshAt": 1, "expiresAt": 1}
    (tmp_path / "connectors.json").write_text(json.dumps(document))
    web.seen.clear()
    async with registry(tmp_path) as restarted:
        await tool(restarted)
    assert web.tokens_seen == {f"Bearer {issuer.access_tokens[1]}"}


@pytest.mark.parametrize("trouble", ["none", "issuer down", "refresh refused", "token ends meanwhile"])
async def test_a_call_that_acts_and_then_answers_401_is_never_repeated(act, issuer, web, trouble):
    def pass_on_401(exchange):
        if trouble == "token ends meanwhile":
            issuer.valid.clear()
        exchange.answer(401, **{"www-authenticate": 'Bearer error="invalid_token"'})

    web.tool = pass_on_401
    issuer.down = trouble == "issuer down"
    if trouble == "refresh refused":
        issuer.live.clear()
    with pytest.raises(ToolError) as failure:
        await act({})
    assert web.acts == 1 and "may have acted" in str(failure.value)


async def test_a_refused_refresh_erases_the_tokens_and_the_next_login_needs_no_flags(
    connectors, issuer, web, stored
):
    issuer.secret = "s3cret"
    await log_in(connectors, issuer, **CLIENT)
    act = await tool(connectors)
    issuer.valid.clear()
    issuer.live.clear()
    with pytest.raises(ToolError, match=f"has expired.*{FIX}"):
        await act({})
    with pytest.raises(Refusal, match=f"has expired.*{FIX}"):
        await tool(connectors)
    assert state(connectors) == ["down", True] and "refresh-" not in stored()
    await log_in(connectors, issuer)
    assert await act({}) == "acted" and (web.acts, issuer.registered) == (1, [])


async def test_a_login_is_kept_while_its_issuer_is_down(connectors, act, issuer):
    issuer.valid.clear()
    issuer.down = True
    with pytest.raises(ToolError, match="cannot be refreshed"):
        await act({})
    with pytest.raises(Refusal, match="cannot be refreshed"):
        await tool(connectors)
    assert state(connectors) == ["down", False]
    issuer.down = False
    assert await act({}) == "acted"


async def test_a_rotated_token_is_not_used_until_it_is_stored(connectors, act, issuer, web, tmp_path):
    issuer.valid.clear()
    os.mkdir(tmp_path / "connectors.json.new")
    with pytest.raises(ToolError, match="cannot be stored"):
        await act({})
    assert len(web.tokens_seen) == 1
    os.rmdir(tmp_path / "connectors.json.new")
    await tool(connectors)
    assert await act({}) == "acted" and issuer.grants.count("refresh_token") == 1


async def test_a_server_that_refuses_every_token_causes_no_loop(connectors, issuer, web):
    await log_in(connectors, issuer)
    web.document["resource"] = "another"
    with pytest.raises(Refusal, match=FIX):
        await tool(connectors)
    assert issuer.grants.count("refresh_token") == 1


async def test_a_stop_waits_for_a_refresh_only_briefly(act, issuer, tmp_path, monkeypatch):
    monkeypatch.setattr("wisp.connectors.auth.REFRESH_DRAIN_SECONDS", 0.01)
    monkeypatch.setattr("wisp.oauth.fetch.TIMEOUT", None)
    issuer.valid.clear()
    issuer.gate.clear()
    async with registry(tmp_path) as restarted, anyio.create_task_group() as tasks:
        tasks.start_soon(tool, restarted)
        await until(lambda: "refresh_token" in issuer.grants)
        tasks.cancel_scope.cancel()
    assert restarted.login("web").bearer == issuer.access_tokens[0]


async def test_client_credentials_need_nobody_to_renew_them(connectors, issuer):
    issuer.secret = "s3cret"
    login = connectors.login("web")
    with pytest.raises(Refusal, match="invalid_client"):
        await login.begin(CLIENT | {"clientSecret": "wrong", "clientCredentials": True})
    assert (await login.begin(CLIENT | {"clientCredentials": True}))["loggedIn"]
    issuer.valid.clear()
    act = await tool(connectors)
    assert await act({}) == "acted" and issuer.grants == ["client_credentials"] * 2


# Scopes.


async def test_a_refused_scope_fails_that_call_and_the_next_login_adds_it(connectors, act, issuer, web):
    web.needs["tools/call"] = "write"
    with pytest.raises(ToolError, match=f"scope.*{FIX}"):
        await act({})
    await tool(connectors)
    assert state(connectors) == ["running", True] and len(web.got("tools/call")) == 1
    assert (await log_in(connectors, issuer))["scope"] == "read write"
    assert await act({}) == "acted"


async def test_every_refused_scope_is_remembered_through_a_restart_until_the_next_login(
    act, issuer, web, tmp_path
):
    for web.needs["tools/call"] in ("write", "admin"):
        with pytest.raises(ToolError, match="scope"):
            await act({})
    async with registry(tmp_path) as restarted:
        assert (await log_in(restarted, issuer))["scope"] == "read write admin"
        await log_in(restarted, issuer, scopes=["peek"])
        assert (await log_in(restarted, issuer))["scope"] == "peek"


async def test_a_refused_scope_that_cannot_be_stored_is_still_asked_for(
    connectors, act, issuer, web, tmp_path
):
    web.needs["tools/call"] = "write"
    os.mkdir(tmp_path / "connectors.json.new")
    with pytest.raises(ToolError, match=f"scope.*{FIX}"):
        await act({})
    os.rmdir(tmp_path / "connectors.json.new")
    assert (await log_in(connectors, issuer))["scope"] == "read write"


async def test_the_owners_scopes_replace_the_servers_and_outlast_an_expiry(connectors, issuer):
    issuer.metadata["scopes_supported"] = ["offline_access"]
    assert (await log_in(connectors, issuer, scopes=["peek"]))["scope"] == "peek offline_access"
    issuer.valid.clear()
    issuer.live.clear()
    with pytest.raises(Refusal, match=FIX):
        await tool(connectors)
    assert (await log_in(connectors, issuer))["scope"] == "peek offline_access"


# Where tokens go.


@pytest.mark.parametrize("end", ["logout", "remove", "other path", "other origin", "stdio"])
async def test_the_tokens_leave_the_disk_and_go_nowhere_afterwards(
    connectors, act, issuer, web, stored, tmp_path, end
):
    with ProtectedServer(issuer) as other:
        if end == "logout":
            await connectors.login("web").logout()
            assert not issuer.live
        elif end == "remove":
            await connectors.remove("web")
            await connectors.add({"name": "web", "url": web.url})
        elif end == "stdio":
            await connectors.update("web", scripted(tmp_path, name="web"))
            await connectors.update("web", {"url": web.url})
        else:
            await connectors.update("web", {"url": other.url if end == "other origin" else f"{web.url}2"})
        web.seen.clear()
        with pytest.raises(Refusal, match=FIX):
            await tool(connectors)
    assert not web.tokens_seen | other.tokens_seen
    assert "access-" not in stored() and "refresh-" not in stored()


@pytest.mark.parametrize("end", ["logout", "remove"])
async def test_no_token_stays_in_memory(connectors, issuer, end):
    issuer.scripted = [(200, {"access_token": "a", "refresh_token": marker()})]
    await log_in(connectors, issuer)
    login = connectors.login("web")  # as a Run holds it, through a Tool
    assert holders()
    await (login.logout() if end == "logout" else connectors.remove("web"))
    await until_gone()


@pytest.mark.parametrize("grant", ["authorization_code", "client_credentials"])
async def test_a_login_that_ends_after_a_change_of_url_is_not_stored(connectors, issuer, web, stored, grant):
    async def late():
        with pytest.raises(Exception, match=r"No login is waiting|changed or removed"):
            await log_in(connectors, issuer, **CLIENT, clientCredentials=grant == "client_credentials")

    issuer.secret = "s3cret"
    issuer.gate.clear()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(late)
        await until(lambda: issuer.grants)
        await connectors.update("web", {"url": f"{web.url}2"})
        issuer.gate.set()
    assert "access-" not in stored()


async def test_a_server_that_names_another_issuer_gets_no_secret_sent_there(connectors, issuer, web):
    issuer.secret = "s3cret"
    await log_in(connectors, issuer, **CLIENT)
    with McpIssuer() as other:
        web.document["authorization_servers"] = [other.url]
        issuer.metadata["token_endpoint"] = f"{other.url}/token"
        issuer.valid.clear()
        await tool(connectors)
        with pytest.raises(Refusal, match="another issuer"):
            await connectors.login("web").begin({})
    assert "/token" not in other.paths


@pytest.mark.parametrize("bearer_first", [True, False])
async def test_the_bearer_challenge_may_be_one_of_several_lines(connectors, issuer, web, bearer_first):
    lines = [f'Bearer resource_metadata="{urljoin(web.url, "about")}", scope="read"', 'Basic realm="a"']
    first, second = lines if bearer_first else lines[::-1]
    headers = {"www-authenticate": first, "WWW-Authenticate": second}
    posts = web.script.keys() - {"GET"}
    web.script |= dict.fromkeys(posts, lambda exchange: exchange.answer(401, **headers))
    assert (await log_in(connectors, issuer))["scope"] == "read"


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_metadata_may_be_redirected_within_its_origin(connectors, issuer, status):
    issuer.redirects[issuer.metadata_path] = status, "/realms/main/metadata"
    issuer.metadata_path = "/realms/main/metadata"
    await log_in(connectors, issuer)
    assert await (await tool(connectors))({}) == "acted"


async def test_redirects_of_metadata_end_and_those_of_the_token_endpoint_are_not_followed(connectors, issuer):
    issuer.redirects = {issuer.metadata_path: (302, issuer.metadata_path)}
    with pytest.raises(Refusal, match="HTTP 302"):
        await log_in(connectors, issuer)
    issuer.redirects = {"/token": (307, "/moved")}
    with pytest.raises(Refusal):
        await log_in(connectors, issuer)
    assert "/token" in issuer.paths
    assert "/moved" not in issuer.paths


async def test_a_redirect_carries_no_token_or_code_to_another_origin(connectors, act, issuer, web):
    with HttpServer() as stranger:
        web.tool = lambda exchange: exchange.answer(307, location=stranger.url)
        with pytest.raises(ToolError, match="another origin"):
            await act({})
        web.metadata_url = f"{web.url}/moved"
        web.script["GET"] = web.tool
        with pytest.raises(Refusal, match="HTTP 307"):
            await log_in(connectors, issuer)
    assert not stranger.seen


@pytest.mark.parametrize(
    ("document", "metadata", "words"),
    [
        ({"resource": "https://other.invalid/mcp"}, {}, "another resource"),
        ({"resource": "{web}/other"}, {}, "another resource"),
        ({"resource": "{web}/m"}, {}, "another resource"),
        ({"authorization_servers": "text"}, {}, "no issuer"),
        ({"authorization_servers": ["file:///a"]}, {}, "no issuer"),
        ({}, {"issuer": "https://other.invalid"}, "another issuer"),
        ({}, {"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({}, {"authorization_endpoint": "javascript:alert(1)"}, "no authorization_endpoint"),
        ({}, {"registration_endpoint": "{web}/none"}, "--client-id"),
    ],
)
async def test_metadata_that_cannot_be_used_starts_nothing(
    connectors, issuer, web, document, metadata, words
):
    def filled(fields):
        return json.loads(json.dumps(fields).replace("{web}", web.url.removesuffix("/mcp")))

    web.document = filled(document)
    issuer.metadata |= filled(metadata)
    with pytest.raises(Refusal, match=words):
        await connectors.login("web").begin({})
    assert not connectors.login("web").status()["pending"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"clientSecret": "a"}, "needs a clientId"),
        ({"clientId": "a", "clientCredentials": True}, "needs a clientId and a clientSecret"),
        ({"redirectUri": "http://other.invalid/"}, "on loopback"),
    ],
)
async def test_options_that_cannot_work_are_refused_before_any_request(connectors, web, body, words):
    with pytest.raises(Refusal, match=words):
        await connectors.login("web").begin(body)
    assert not web.seen


@pytest.fixture
def remote(issuer, tmp_path, monkeypatch):
    """A server at https://mcp.test. Every name under .test leads to this machine, and no other is known."""

    def look_up(host, port, *_, **__):
        if not (host := host.decode() if isinstance(host, bytes) else host).endswith((".test", "127.0.0.1")):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port or 0))]

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("mcp.test", "sso.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with ProtectedServer(issuer, tls) as server, ProtectedServer(issuer, tls) as server.neighbour:
        server.url = f"https://mcp.test:{server.server_port}/mcp"
        yield server


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("place", ["challenge", "issuer", "registration", "authorization", "token"])
async def test_no_step_of_a_login_leads_from_a_remote_server_to_loopback(
    connectors, remote, issuer, place, by_name
):
    inside = f"https://sso.test:{remote.neighbour.server_port}" if by_name else issuer.url
    own = remote.url.removesuffix("/mcp")
    metadata = {"issuer": own, "code_challenge_methods_supported": ["S256"], "client_id": "wisp"}
    metadata |= {"resource": remote.url, "authorization_servers": [inside if place == "issuer" else own]}
    for name in ("registration", "authorization", "token"):
        metadata[f"{name}_endpoint"] = f"{inside if place == name else own}/{name}"
    remote.metadata_url = inside if place == "challenge" else None
    remote.script |= dict.fromkeys(
        ["GET", "reply", "token"], lambda exchange: exchange.answer(200, json.dumps(metadata))
    )

    await connectors.update("web", {"url": remote.url})
    unattended = CLIENT | {"clientCredentials": True} if place == "token" else {}
    with pytest.raises(Refusal, match="names a loopback"):
        await connectors.login("web").begin({"allowPrivate": True, **unattended})
    assert not issuer.paths and not remote.neighbour.seen

    # With that one address put right, the same login goes through.
    metadata = json.loads(json.dumps(metadata).replace(inside, own)) | {"access_token": "a"}
    remote.metadata_url = None
    status = await connectors.login("web").begin({"manual": True, **unattended})
    assert status["loggedIn" if unattended else "pending"]


async def test_a_remote_server_without_tls_gets_no_login(connectors, remote, web):
    await connectors.update("web", {"url": web.url.replace("127.0.0.1", "mcp.test")})
    with pytest.raises(Refusal, match="needs a url with https"):
        await connectors.login("web").begin({})
