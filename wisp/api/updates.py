"""Learns from `updateUrl` whether a newer release exists. It installs nothing."""

import re
from urllib.parse import urljoin

import anyio

from wisp import __version__, log
from wisp.http.client import Client
from wisp.http.connection import TransportError
from wisp.text import jsontext

_DAY = 86400
_MAX_REDIRECTS = 5
_RELEASE = re.compile(r"v?([0-9]{1,9}(?:\.[0-9]{1,9}){0,3})")


class Updates:
    def __init__(self, url: str | None, client: Client) -> None:
        self.newer: str | None = None
        self._url = url
        self._client = client

    async def run(self) -> None:
        while self._url:
            try:
                with anyio.fail_after(30):
                    latest = jsontext.loads(await self._fetch(self._url))["version"]
                self.newer = latest if _parse_version(latest) > _parse_version(__version__) else None
            except (TransportError, TimeoutError, ValueError, TypeError, LookupError) as error:
                log.warning("update.check_failed", cause=type(error).__name__)
            await anyio.sleep(_DAY)

    async def _fetch(self, url: str) -> bytes:
        for _ in range(_MAX_REDIRECTS):
            async with self._client.request("GET", url) as response:
                if response.status == 200:
                    return await response.read(2**20)
                url = urljoin(url, response.headers["location"])
        raise ValueError("too many redirects")


def _parse_version(version: str) -> list[int]:
    if not (release := _RELEASE.fullmatch(version)):
        raise ValueError("not a final release's number")
    return [*map(int, release[1].split(".")), 0, 0, 0][:4]
