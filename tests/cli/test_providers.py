"""`--provider`. Every https connection goes into a tunnel that ends at a local server, whatever its host."""

import json
import os
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme

from tests.support.command import launch, refused
from tests.support.proxy import Exchange, Proxy, frames
from tests.support.runtime import CHECKOUT, eventually
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock

KEY = "sk-the-secret-key"
ANTHROPIC = "--provider", "anthropic", "--model", "m", "--port", "0"
WITH_KEY = {"ANTHROPIC_API_KEY": KEY}
MESSAGE = (
    {"type": "message_start", "message": {"model": "m", "usage": {"input_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello."}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
)


class Hosted(Exchange):
    """Plays the tunnel and then the provider, and records each request's address and key."""

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        with self.server.context.wrap_socket(self.connection, server_side=True) as secured:
            self.server.connections.append(secured)
            Hosted(secured, self.client_address, self.server)
        self.close_connection = True

    def authorised(self):
        key = self.headers["x-api-key"] or self.headers.get("authorization", "").removeprefix("Bearer ")
        self.server.seen.append((f"https://{self.headers['host']}{self.path.partition('?')[0]}", key))
        if not key.startswith(KEY):
            self.answer(401, {"error": {"message": "bad key"}})
        return key.startswith(KEY)

    def do_GET(self):
        if self.authorised():
            self.answer(200, {"data": [{"id": "m"}, {"id": "other"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self._begun = False
        if self.authorised():
            self.stream(frames(*MESSAGE))


@pytest.fixture(autouse=True)
def hosted(user):
    server, authority = Proxy(handler=Hosted), trustme.CA()
    server.seen, server.context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    hosts = (urlsplit(provider.url).hostname for provider in PROVIDERS.values())
    authority.issue_cert(*hosts).configure_cert(server.context)
    authority.cert_pem.write_to_path(pem := user.folder / "ca.pem")
    user.env = {name: v for name, v in user.env.items() if not name.upper().endswith(("_PROXY", "_API_KEY"))}
    user.env |= {"HTTPS_PROXY": server.url.removesuffix("/v1"), "SSL_CERT_FILE": str(pem)}
    yield server
    server.close()


def pid(user):
    return lock.owner(str(user.home))["pid"]


def test_a_key_in_its_usual_variable_is_the_whole_setup(user, hosted):
    done = user.cli("up", *ANTHROPIC, env=WITH_KEY)
    assert done.returncode == 0 and "Stored the key in ANTHROPIC_API_KEY" in done.stderr
    assert user.cli("run", "hello").stdout == "Hello.\n"
    assert {*hosted.seen} == {(f"https://api.anthropic.com/v1/{p}", KEY) for p in ("models", "messages")}
    files = [user.home / "runtime.json", user.home / "wisp.log", Path(f"/proc/{pid(user)}/environ")]
    assert KEY not in done.stdout + done.stderr + "".join(file.read_text() for file in files)

    first = pid(user)
    assert "already" in user.cli("up", *ANTHROPIC, env=WITH_KEY).stderr and pid(user) == first
    assert user.cli("restart").returncode == 0


@pytest.mark.parametrize("name", [name for name, provider in PROVIDERS.items() if provider.key_variable])
def test_each_provider_gets_its_own_key_and_without_a_model_lists_its_catalog(user, hosted, name):
    keys = {each.key_variable: f"{KEY}-{n}" for n, each in PROVIDERS.items() if each.key_variable}
    done = user.cli("up", "--provider", name, "--port", "0", "--json", env=keys)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "ready")
    assert "\nother " in done.stderr and "wisp use --model" in done.stderr
    assert {*hosted.seen} == {(f"{PROVIDERS[name].url}/models", f"{KEY}-{name}")}
    assert user.config["proxyApi"] == PROVIDERS[name].api


def test_without_the_key_up_names_its_variable_and_that_advice_works(user):
    done = user.cli("up", *ANTHROPIC)
    assert (done.returncode, done.stdout.split()[0]) == (1, "login_required")
    assert "set ANTHROPIC_API_KEY and run `wisp up`, or run `wisp login`" in done.stderr
    assert user.cli("up", env=WITH_KEY).returncode == 0


def test_a_key_that_is_malformed_or_refused_fails_and_is_not_printed(user):
    for key, words in ((f"Bearer {KEY}", "was not stored"), ("sk-wrong", "refuses this key")):
        done = user.cli("up", *ANTHROPIC, env={"ANTHROPIC_API_KEY": key})
        assert done.returncode == 1 and words in done.stderr and key not in done.stderr
    assert user.cli("up", *ANTHROPIC, env=WITH_KEY).returncode == 0


def test_a_login_is_replaced_only_when_the_provider_is_named(user, hosted):
    user.cli("up", *ANTHROPIC, env=WITH_KEY)
    user.cli("stop")
    newer = {"ANTHROPIC_API_KEY": f"{KEY}-2"}
    assert user.cli("up", env=newer).returncode == 0 and hosted.seen[-1][1] == KEY
    first = pid(user)
    assert user.cli("up", *ANTHROPIC, env=newer).returncode == 0 and hosted.seen[-1][1] == f"{KEY}-2"
    assert pid(user) == first
    assert user.cli("restart").returncode == 0 and hosted.seen[-1][1] == f"{KEY}-2"


@pytest.mark.parametrize("other", [["--proxy", "http://127.0.0.1:1/v1"], ["--local", "tiny"]])
def test_a_provider_takes_no_second_address(user, other):
    refused(user.cli("up", *ANTHROPIC, *other, env=WITH_KEY), 2, "only one")
    assert not user.home.exists()


def test_the_key_goes_to_no_other_proxy(user, proxy):
    env = WITH_KEY | {"WISP_PROXY_URL": proxy.url, "WISP_PROXY_API": "chat"}
    user.cli("init", *ANTHROPIC)
    # The Runtime that is running has another proxy than the config's.
    assert user.cli("up", env=env).returncode == 0 and not (user.home / "login.json").exists()
    refused(user.cli("up", *ANTHROPIC, env=WITH_KEY), 1, "a flag or a variable")
    assert user.cli("run", "hello").stdout == "ok\n"
    # The next one starts with the key on disk.
    user.cli("stop")
    assert "Stored" in user.cli("up", env=WITH_KEY).stderr
    user.cli("restart", env=env)
    assert user.cli("run", "hello").stdout == "ok\n"
    assert len(proxy.headers) == 2 and not any(KEY in str(headers) for headers in proxy.headers)

    refused(user.cli("use", "--provider", "anthropic", env=env), 2, "WISP_PROXY_URL")
    user.cli("stop")
    assert user.cli("up", *ANTHROPIC, env=env).returncode == 0  # a flag beats a variable
    assert user.cli("run", "hello").stdout == "Hello.\n"


def test_up_gives_a_sidecar_its_key(user):
    user.cli("init", *ANTHROPIC)
    reader, writer = os.pipe()
    with launch(user, "serve", "--sidecar", stdin=reader) as sidecar, open(reader), open(writer, "w"):
        eventually(lambda: lock.address(str(user.home)))
        assert user.cli("up", env=WITH_KEY).returncode == 0 and pid(user) == sidecar.pid


def test_use_moves_a_running_runtime_to_a_provider(user, proxy):
    user.cli("up", "--proxy", proxy.url, "--port", "0")
    first = pid(user)
    refused(user.cli("use", "--provider", "anthropic", env={"ANTHROPIC_API_KEY": "sk-wrong"}), 1, "refuses")
    done = user.cli("use", "--provider", "anthropic", env=WITH_KEY)
    assert done.returncode == 0 and "\nother " in done.stderr and KEY not in done.stderr
    assert user.cli("use", "--model", "m").returncode == 0
    assert pid(user) == first
    assert user.cli("run", "hello").stdout == "Hello.\n"


def test_init_writes_what_the_flags_stand_for(user):
    assert "wisp use --model" in user.cli("init", "--provider", "openai", "--api", "chat").stderr
    assert [*user.config.values()][1:] == [
        "https://api.openai.com/v1",
        "chat",
        "off",
        ["policy", "interactive"],
    ]
    refused(user.cli("init", "--provider", "opnai"), 2, "openai")


def test_the_manual_has_the_table():
    page = (CHECKOUT / "docs/providers.md").read_text().replace("`", "")
    for name, each in PROVIDERS.items():
        assert f"| {name} | {each.url} | {each.api} | {each.key_variable or 'none'} |" in page
