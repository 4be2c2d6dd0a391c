import anyio
import pytest

from tests.support.proxy import Proxy, reset
from tests.support.runtime import eventually
from wisp import __version__
from wisp.api import updates as update
from wisp.http.client import Client


def offer(body, status=200, **headers):
    return lambda exchange: exchange.answer(status, body, headers)


@pytest.fixture
def site():
    server = Proxy()
    yield server
    server.close()


def test_a_newer_version_shows_in_health_and_status(start, site):
    site.catalog_step = offer({"version": "99.0.0"})
    wisp = start(updateUrl=site.url)
    assert eventually(lambda: wisp.get("/v1/health").get("update")) == {"version": "99.0.0"}
    done = wisp.cli("status")
    assert (done.returncode, done.stdout) == (0, f"ready (wisp {__version__}, serve)\n")
    assert "99.0.0 is available" in done.stderr


async def after(site, monkeypatch, *answers):
    """The newer version, if any, after the site has given these answers to successive checks."""
    monkeypatch.setattr(update, "_DAY", 0)
    monkeypatch.setattr(update, "__version__", "1.9.0")
    left, asked_again = list(answers), []

    def step(exchange):
        assert "authorization" not in exchange.headers
        exchange._begun = False
        left.pop(0)(exchange) if left else asked_again.append(exchange)

    site.catalog_step = step
    updates = update.Updates(site.url, client := Client())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(updates.run)
        await anyio.to_thread.run_sync(eventually, lambda: asked_again)
        tasks.cancel_scope.cancel()
    await client.aclose()
    return updates.newer


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("version", "newer"),
    [("1.10.0", True), ("v2", True), ("1.9.0.1", True), ("1.9", False), ("1.8.99", False), ("2.0rc1", False)],
)
async def test_versions_are_compared_as_numbers(site, monkeypatch, version, newer):
    assert await after(site, monkeypatch, offer({"version": version})) == (version if newer else None)


@pytest.mark.anyio
async def test_a_redirect_is_followed_and_a_withdrawn_release_is_forgotten(site, monkeypatch):
    moved, release = offer({}, 302, location="/latest"), offer(b'\xef\xbb\xbf{"version": "2.0.0"}\r\n')
    assert await after(site, monkeypatch, moved, release) == "2.0.0"
    assert await after(site, monkeypatch, release, offer({"version": "1.9.0"})) is None


@pytest.mark.anyio
async def test_a_failed_check_changes_nothing(site, monkeypatch):
    failures = [
        offer({"version": "9.0.0"}, 500),
        *map(offer, (b"<html>", b"null", [], {}, {"version": 3}, {"version": "\x1b[2J9"}, b" " * 2**21)),
        *(offer({}, 302, location=place) for place in ("mailto:x", "http://[", "/a b", "/\xe9")),
        *[offer({}, 302, location="/loop")] * 6,
        reset,
    ]
    assert await after(site, monkeypatch, offer({"version": "2.0.0"}), *failures) == "2.0.0"
