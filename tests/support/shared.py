"""One Runtime for all the cases of a module. Name this file in `pytest_plugins`, and ask for `shared`."""

import pytest

from tests.support.proxy import Proxy
from tests.support.runtime import Runtime


@pytest.fixture(scope="module")
def started_once(tmp_path_factory):
    proxy = Proxy()
    wisp = Runtime(tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("project"), proxyUrl=proxy.url)
    try:
        yield wisp.start(), proxy
    finally:
        wisp.kill()
        proxy.close()


@pytest.fixture
def shared(started_once):
    """The Runtime, and its proxy with nothing scripted and nothing remembered."""
    wisp, proxy = started_once
    proxy.default = "ok"
    for record in proxy.steps, proxy.requests, proxy.headers, proxy.refusals:
        record.clear()
    yield started_once
    assert not proxy.refusals
    assert "Traceback" not in wisp.log and "exception=" not in wisp.log, wisp.log
