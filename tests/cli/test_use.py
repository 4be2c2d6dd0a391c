"""`wisp use`. Remote addresses only go into configs: no Runtime is started on them."""

import json
from contextlib import closing

import pytest

from tests.support.command import refused
from tests.support.proxy import Proxy
from wisp.system import lock

URL = "https://models.example/v1"
KEPT = {"$schema": "config.schema.json", "port": 0, "logLevel": "debug"}
OLD = {
    "proxyUrl": URL,
    "modelParams": {"reasoning_effort": "high"},
    "contextWindowTokens": 8192,
    "model": "old",
    "proxyApi": "responses",
    "proxyHeaders": {"x-team": "a"},
    "attestationMode": "enforce",
    "attestationMeasurements": [{"mrTd": "0" * 96}],
    "requireLogin": True,
    "loginClientSecret": "the-client-secret",
}


@pytest.fixture
def configured(user):
    user.cli("init")
    user.configure(**KEPT, **OLD)
    return user


@pytest.mark.parametrize(
    ("flags", "written", "stale"),
    [
        (["--model", "old", "--proxy", f"{URL}/"], {}, slice(0)),
        (["--api", "chat"], {"proxyApi": "chat"}, slice(1, 2)),
        (["--model", "new"], {"model": "new"}, slice(2, 3)),
        (
            ["--proxy", "https://Models.example.:443/v2"],
            {"proxyUrl": "https://Models.example.:443/v2"},
            slice(1, 6),
        ),
        (["--proxy", "http://127.0.0.1:1/v1"], {"proxyUrl": "http://127.0.0.1:1/v1"}, slice(1, 10)),
    ],
    ids=["nothing", "api", "model", "address", "server"],
)
def test_what_went_stale_is_dropped_and_named_and_the_rest_is_kept(configured, flags, written, stale):
    before, dropped = configured.config, [*OLD][stale]
    done = configured.cli("use", *flags)
    assert done.returncode == 0 and "the-client-secret" not in done.stderr, done
    assert configured.config == {key: v for key, v in before.items() if key not in dropped} | written
    assert [line.split()[1] for line in done.stderr.splitlines() if "Dropped" in line] == [
        f"{key}," for key in dropped
    ]
    assert not lock.owner(str(configured.home))


@pytest.mark.parametrize("mode", ["enforce", None])
def test_a_providers_default_does_not_end_attestation_for_the_same_proxy(configured, mode):
    configured.configure(proxyUrl="https://openrouter.ai/api/v1", attestationMode=mode)
    assert "stays enforced" in configured.cli("use", "--provider", "openrouter").stderr
    assert configured.config["attestationMode"] == mode and configured.config["attestationMeasurements"]
    configured.cli("use", "--attestation", "off")
    assert configured.config["attestationMode"] == "off"


@pytest.mark.parametrize(
    ("flags", "env", "code", "cause"),
    [
        ([], {}, 2, "say what"),
        (["--proxy", "localhost:1"], {}, 2, "http://"),
        (["--proxy", "https://[/v1"], {}, 2, "usable"),
        (["--proxy", "https://other.example/v1"], {}, 2, "--attestation"),
        (["--proxy", "http://127.0.0.1:1", "--attestation", "enforce"], {}, 78, "https"),
        (["--attestation", "off"], {}, 78, "shown this home a quote"),
        (["--local", "missing.gguf"], {}, 78, "does not exist"),
        (["--model", "new"], {"WISP_CONTEXT_WINDOW_TOKENS": "9"}, 2, "WISP_CONTEXT_WINDOW_TOKENS"),
    ],
)
def test_nothing_is_written_that_cannot_work(configured, flags, env, code, cause):
    ledger = {"format": 1, "origins": {"https://models.example:443": {"quoted": True}}}
    (configured.home / "attestation.json").write_text(json.dumps(ledger))
    before = configured.config
    refused(configured.cli("use", *flags, env=env), code, cause)
    assert configured.config == before


def test_a_running_runtime_gets_the_new_model_and_a_session_keeps_its_history(user, proxy):
    user.cli("up", "--proxy", proxy.url, "--port", "0")
    user.cli("run", "--continue", "the first message")
    first = lock.owner(str(user.home))
    assert json.loads(user.cli("use", "--model", "other", "--json").stdout)["status"] == "ready"
    user.cli("run", "--continue", "the second")
    assert proxy.requests[-1]["model"] == "other" and "the first message" in str(proxy.messages)
    assert lock.owner(str(user.home)) == first
    assert "has changed" not in user.cli("up").stderr

    user.configure(toolCallLimit=7)  # which a change of model does not apply, and must not hide
    user.cli("use", "--model", "third")
    assert "has changed" in user.cli("up").stderr


def test_it_restarts_for_a_runtimes_own_variable_and_to_wait_for_a_login(user, proxy):
    user.cli("up", "--proxy", proxy.url, "--port", "0", env={"WISP_MODEL": "pinned"})
    assert "needs a restart" in user.cli("use", "--model", "other").stderr
    user.cli("run", "hello")
    assert proxy.requests[-1]["model"] == "other"

    with closing(Proxy()) as keyed:
        keyed.key = "sk-key"
        assert user.cli("use", "--proxy", keyed.url).stdout.startswith("login_required")
        assert user.config["proxyUrl"] == keyed.url


def test_with_no_config_it_makes_a_first_start(user, proxy):
    assert user.cli("use", "--proxy", proxy.url, env={"WISP_PORT": "0"}).returncode == 0
    assert user.config["proxyUrl"] == proxy.url and user.cli("run", "hello").stdout == "ok\n"
