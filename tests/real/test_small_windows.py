"""A real llama.cpp and a real Ollama, given more than their windows hold, never answer from a part of it."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.request import urlopen

import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.counterparts import need
from tests.support.runtime import CHECKOUT, TOKEN, eventually
from tests.support.tiny import fetch_weights
from wisp import config, home
from wisp.proxy.local import model as local

pytestmark = pytest.mark.timeout(300)

WINDOW = 1024
PROSE = "The ferry leaves the north pier at dawn and comes back before the evening tide. "
DIGITS = "1234567890"  # a token each, which is three times Wisp's estimate
# This model takes a token for about two bytes of it.
FINNISH = "Lautta lähtee pohjoislaiturilta aamunkoitteessa ja palaa ennen iltavuorovettä. "


@pytest.fixture(scope="module")
def weights():
    return fetch_weights()


@pytest.fixture(scope="module")
def llama_cpp(weights):
    values = {"agentToken": TOKEN, "localModel": "tiny", "contextWindowTokens": WINDOW}
    small = local.LocalModel(config.build(values, home.Location("unused", "unused")))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(small.serve()) as served:
        yield {"proxyUrl": served.url, "env": {"WISP_API_KEY": served.key}}


@pytest.fixture(scope="module")
def ollama(weights, tmp_path_factory):
    program = shutil.which("ollama", path=CHECKOUT / ".counterparts/ollama/bin") or shutil.which("ollama")
    need(program, "ollama is not installed: run .ci/ollama")
    folder = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        host = f"127.0.0.1:{spare.getsockname()[1]}"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def is_up():
        with suppress(OSError), urlopen(f"http://{host}/api/version") as answer:
            return json.load(answer)

    with subprocess.Popen([program, "serve"], env=env | {"OLLAMA_CONTEXT_LENGTH": str(WINDOW)}) as server:
        try:
            eventually(is_up)
            (folder / "Modelfile").write_text(f"FROM {weights}\nPARAMETER num_thread 1\n")
            subprocess.run([program, "create", "tiny"], env=env, cwd=folder, check=True)
            yield {"proxyUrl": f"http://{host}/v1"}
        finally:
            server.terminate()


@pytest.fixture(params=["llama_cpp", "ollama"])
def server(request):
    """The settings that lead to it. None states its window."""
    return request.getfixturevalue(request.param) | {"modelParams": {"max_tokens": 12, "temperature": 0}}


def test_the_window_is_learnt_and_a_message_that_passes_it_is_an_overflow(start, server):
    wisp = start(**server)
    wisp.rule("*", "deny")
    assert "Paris" in wisp.run("What is the capital of France?")["output"]["text"]
    (model,) = wisp.get("/v1/models")["models"]
    assert (model["contextWindowTokens"], model["contextWindowGuessed"]) == (WINDOW, False)
    for text in PROSE * 200, DIGITS * 120:
        assert wisp.run(text)["failure"]["reason"] == "context_overflow"


def test_a_history_that_passes_the_window_is_compacted_and_not_cut(wisp, proxy, server):
    """By Wisp's estimate it fits, so only the server's answer can show that it does not."""
    wisp.rule("*", "deny")
    session, proxy.default = wisp.session(), FINNISH * 6
    for day in range(4):
        wisp.run(f"Day {day}?", session)
    wisp.env |= server.pop("env", {})
    outcome = wisp.restart(**server).run("What is the capital of France?", session)
    assert outcome["status"] == "completed"
    assert "run.compacted" in wisp.log
