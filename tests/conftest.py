import os
import resource
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.collector import Collector  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402
from tests.support.runtime import Runtime, eventually  # noqa: E402
from tests.support.sites import site  # noqa: E402, F401

RLIMIT_LOCKS = 10  # Linux still keeps this limit for each process, but has not enforced it since 2.4


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left():
    """Fails the suite if a process that its tests started is still running at the end, and kills it.

    Each worker marks itself with a random value of an unused resource limit. Every descendant inherits that,
    even one that clears its environment, starts a session of its own or is orphaned.
    """
    if sys.platform != "linux":
        yield
        return
    mark = 2**62 + secrets.randbits(60)
    resource.setrlimit(RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
    yield
    with suppress(AssertionError):  # one that has just been killed needs a moment to go
        eventually(lambda: not marked_processes(mark), 5)
    left = marked_processes(mark)
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, "the tests left processes running:\n" + "\n".join(left.values())


def marked_processes(mark):
    """The command line and folder of each, by pid. A zombie has no folder, and is left out."""
    found = {}
    for pid in {*map(int, filter(str.isdigit, os.listdir("/proc")))} - {os.getpid()}:
        with suppress(OSError):
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
                found[pid] = f"{command}(in {os.readlink(f'/proc/{pid}/cwd')})"
    return found


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def api():
    """The API that the proxy and the Runtime speak. `@on_every_api` runs a test on all three."""
    return "chat"


@pytest.fixture
def proxy(api):
    """The scripted proxy. Any request that a real provider would refuse fails the test."""
    server = Proxy(api=api)
    yield server
    server.close()
    assert not server.refusals


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def prepare(tmp_path, project, proxy):
    """Makes a Runtime with these settings, pointed at `proxy`, without starting it."""
    made = []

    def prepare(**config):
        pointed = {"proxyUrl": proxy.url, "proxyApi": None if proxy.api == "chat" else proxy.api}
        made.append(Runtime(tmp_path / f"runtime{len(made)}", project, **pointed | config))
        return made[-1]

    yield prepare
    for runtime in made:
        runtime.kill()
    for runtime in made:
        assert_no_crash(runtime.log)


@pytest.fixture
def start(prepare):
    """Starts a Runtime with these settings, and waits for `state`."""
    return lambda state="ready", **config: prepare(**config).start(state)


@pytest.fixture
def wisp(start):
    """A Runtime with default settings."""
    return start()


@pytest.fixture(scope="module")
def shared_settings():
    """Override this to give the shared Runtime other settings."""
    return {}


@pytest.fixture(scope="module")
def started_once(tmp_path_factory, shared_settings):
    proxy, folders = Proxy(), (tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("project"))
    wisp = Runtime(*folders, proxyUrl=proxy.url, **shared_settings)
    try:
        yield wisp.start(), proxy
    finally:
        wisp.kill()
        proxy.close()


@pytest.fixture
def shared(started_once):
    """A Runtime and its proxy for a whole file of tests that leave the settings and the Rules alone."""
    wisp, proxy = started_once
    proxy.default, logged = "ok", len(wisp.log)
    for record in proxy.steps, proxy.requests, proxy.bodies, proxy.headers, proxy.refusals:
        record.clear()
    yield started_once
    assert not proxy.refusals
    assert_no_crash(wisp.log[logged:])


@pytest.fixture
def reused(shared):
    """That Runtime alone."""
    return shared[0]


def assert_no_crash(log):
    assert "Traceback" not in log and "exception=" not in log, log
