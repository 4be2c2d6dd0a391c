"""The real huggingface_hub and llama.cpp, with a miniature model on a hub of our own."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import aclosing, suppress
from importlib.util import find_spec
from pathlib import Path

import anyio
import pytest

from tests.support.counterparts import need
from tests.support.hub import TOOLS_TEMPLATE, Hub, children, miniature
from tests.support.runtime import eventually
from wisp import PACKAGE_DIR, config, home
from wisp.failures import WispError
from wisp.http.client import Client
from wisp.proxy.local import model as local
from wisp.proxy.local.sources import TINY_REPO

pytestmark = pytest.mark.anyio

NAME = "someone/Mini-GGUF:Q8_0"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    need(find_spec("xllamacpp") and sys.platform == "linux", "the extra `local` is not installed")
    from wisp.proxy.local.convert import convert

    folder = tmp_path_factory.mktemp("mini")
    for name, data in miniature(TOOLS_TEMPLATE).items():
        (folder / name).write_bytes(data)
    convert(folder, folder / "Mini.gguf", lambda: None)
    return folder / "Mini.gguf"


@pytest.fixture
def hub(weights, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.repos["someone/Mini-GGUF"] = {"Mini-Q8_0.gguf": weights.read_bytes(), "Mini-Q4_0.gguf": b"<html>"}
        hub.repos[TINY_REPO] = miniature()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield hub


def serve(name, **values):
    values = {"agentToken": "t" * 32, "localModel": str(name), **values}
    return local.LocalModel(config.build(values, home.Location("unused", "unused"))).serve()


async def get(url, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    async with aclosing(Client()) as client, client.request("GET", url, headers) as response:
        return response.status, json.loads(await response.read(2**20))


def cached(tmp_path):
    return sorted(
        file.name for file in (tmp_path / "wisp").rglob("*") if file.is_file() and file.stat().st_size
    )


async def test_a_hub_model_is_downloaded_once_by_two_first_starts_and_then_works_offline(hub, tmp_path):
    async def start():
        async with serve(NAME, contextWindowTokens=1024) as served:
            [entry] = (await get(f"{served.url}/models", served.key))[1]["data"]
            assert (entry["id"], entry["meta"]["n_ctx"]) == ("Mini-GGUF:Q8_0", 1024)
            assert served.supports_tools

    async with anyio.create_task_group() as starts:
        starts.start_soon(start)
        starts.start_soon(start)
    hub.repos.clear()
    await start()
    assert hub.downloads == cached(tmp_path) == ["Mini-Q8_0.gguf"]


async def test_the_server_holds_no_secret_but_its_key_and_shows_that_to_nobody(weights, monkeypatch):
    like_system_variables = ("LANGSMITH_API_KEY", "HOMEBREW_GITHUB_API_TOKEN")
    for name in ("WISP_AGENT_TOKEN", "WISP_API_KEY", "HF_TOKEN", "OPENAI_API_KEY", *like_system_variables):
        monkeypatch.setenv(name, "MARKER")
    async with serve(weights) as served:
        [child] = children(os.getpid(), "local.server")
        visible = (child / "cmdline").read_text() + (child / "environ").read_text()
        assert "MARKER" not in visible and served.key not in visible
        assert os.readlink(child / "fd/1") == os.readlink(child / "fd/2") == os.devnull
        assert served.url.startswith("http://127.0.0.1:")
        assert (await get(f"{served.url}/models"))[0] == 401
        with anyio.move_on_after(0.05) as alive:
            await served.wait()
        assert alive.cancelled_caught
        os.kill(int(child.name), signal.SIGKILL)
        await served.wait()


async def test_a_cancelled_download_ends_its_process_and_harms_no_later_one(hub, tmp_path):
    async def start():
        async with serve("tiny") as served:
            return served.supports_tools

    hub.flowing.clear()
    async with anyio.create_task_group() as first:
        first.start_soon(start)
        await anyio.to_thread.run_sync(hub.halfway.wait, 60)
        assert children(os.getpid(), "local.weights")
        first.cancel_scope.cancel()
    assert not children(os.getpid(), "local.weights")
    hub.flowing.set()
    assert await start() is False
    assert cached(tmp_path) == ["SmolLM2-135M-Instruct-Q8_0.gguf"]


def test_a_stalled_download_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(local, "STALL_SECONDS", 2)
    hub.flowing.clear()
    with pytest.raises(WispError, match="could not be downloaded: nothing arrived for 2 seconds"):
        local.fetch(NAME)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("someone/Typo:Q8_0", "HTTP 404; check the name someone/Typo"),
        ("someone/Mini-GGUF:Q4_0", "not a GGUF file"),
        ("tiny", "its files are damaged"),
    ],
)
def test_a_download_that_fails_says_why_and_caches_nothing(hub, tmp_path, name, cause):
    hub.repos[TINY_REPO]["model.safetensors"] = hub.repos[TINY_REPO]["model.safetensors"][:-100]
    with pytest.raises(WispError, match=cause):
        local.fetch(name)
    assert cached(tmp_path) == []


def test_a_hub_that_is_down_is_named(hub):
    hub.__exit__()
    with pytest.raises(WispError, match="the hub could not be reached"):
        local.fetch(NAME)


def test_a_terminal_sees_the_download_progress(hub):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    script = f"from wisp.proxy.local import model as local; local.fetch({NAME!r})"
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=theirs, cwd=Path(PACKAGE_DIR).parent
    ) as fetch:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert fetch.returncode == 0 and b"Mini-Q8_0.gguf: 100%" in shown


@pytest.mark.parametrize(("keep", "cause"), [(0, "it is not a GGUF file"), (20_000, "it is damaged")])
async def test_a_file_that_cannot_be_loaded_is_named(weights, tmp_path, keep, cause):
    (tmp_path / "cut.gguf").write_bytes(weights.read_bytes()[:keep])
    with pytest.raises(WispError, match=rf"cut\.gguf could not be loaded: {cause}"):
        async with serve(tmp_path / "cut.gguf"):
            pass


def test_a_change_to_a_proxy_unloads_the_embedded_model(start, weights, proxy):
    wisp = start(proxyUrl=None, localModel=str(weights))
    pid = re.search(r"local\.loaded.* pid=(\d+)", wisp.log)[1]
    assert wisp.request("PUT", "/v1/model", {"model": "other"}).status == 400
    assert wisp.request("PUT", "/v1/model", {"proxyUrl": proxy.url}).json["dropped"] == ["localModel"]
    assert wisp.run()["output"]["text"] == "ok"
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
