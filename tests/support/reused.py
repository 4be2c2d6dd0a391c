"""One Runtime for a whole test file, for tests that leave its settings and its Rules alone."""

import pytest

from tests.support.proxy import Proxy
from tests.support.runtime import Runtime


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    proxy = Proxy()
    wisp = Runtime(tmp_path_factory.mktemp("runtime"), tmp_path_factory.mktemp("project"), proxyUrl=proxy.url)
    try:
        yield wisp.start(), proxy
    finally:
        wisp.kill()
        proxy.close()


@pytest.fixture
def pair(running):
    """The Runtime and its proxy."""
    wisp, proxy = running
    for record in proxy.steps, proxy.requests, proxy.refusals:
        record.clear()
    logged = len(wisp.log)
    yield running
    assert not proxy.refusals
    assert "Traceback" not in wisp.log[logged:] and "exception=" not in wisp.log[logged:], wisp.log[logged:]


@pytest.fixture
def reused(pair):
    return pair[0]
