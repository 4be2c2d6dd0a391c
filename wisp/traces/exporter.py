"""Sends spans to a collector over OTLP/HTTP. No Run waits for it, and what it cannot take is dropped."""

import os
from collections import deque
from urllib.parse import unquote

import anyio

from wisp import log
from wisp.http.client import Client
from wisp.http.connection import TransportError
from wisp.traces import otlp, spans

MAX_WAITING = 4096  # spans; past this, the oldest go
_BATCH = 512
_GATHER_SECONDS = 1
_TIMEOUT_SECONDS = 10
_LAST_TRY_SECONDS = 1
_MAX_ANSWER_BYTES = 2**16


class Exporter:
    def __init__(self, client: Client, endpoint: str) -> None:
        self._client = client
        self._url = f"{endpoint.rstrip('/')}/v1/traces"
        self._headers = _headers_for(endpoint) | {"content-type": "application/x-protobuf"}
        self._service = os.environ.get("OTEL_SERVICE_NAME") or "wisp"
        self._waiting: deque[spans.Span] = deque(maxlen=MAX_WAITING)
        self._any_waiting = anyio.Event()
        self._is_failing = False
        spans.export = self._add

    def _add(self, span: spans.Span) -> None:
        self._waiting.append(span)
        self._any_waiting.set()

    async def run(self) -> None:
        try:
            while True:
                await self._any_waiting.wait()
                await anyio.sleep(_GATHER_SECONDS)
                self._any_waiting = anyio.Event()
                await self._send_all()
        finally:
            with anyio.move_on_after(_LAST_TRY_SECONDS, shield=True):
                await self._send_all()

    async def _send_all(self) -> None:
        while batch := [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]:
            fault = await self._post(otlp.encode(self._service, batch))
            if fault and not self._is_failing:
                log.warning("traces.dropped", cause=fault)
            self._is_failing = bool(fault)

    async def _post(self, body: bytes) -> str | None:
        """What went wrong, if anything did."""
        try:
            with anyio.move_on_after(_TIMEOUT_SECONDS):
                async with self._client.request("POST", self._url, self._headers, body) as response:
                    await response.read(_MAX_ANSWER_BYTES)
                    return None if response.status < 300 else f"the collector answered HTTP {response.status}"
        except TransportError as error:
            return str(error)
        return f"no answer came within {_TIMEOUT_SECONDS} s"


def _headers_for(endpoint: str) -> dict[str, str]:
    """They are secrets, so those that were set for another collector are not sent."""
    if (os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or endpoint).rstrip("/") != endpoint.rstrip("/"):
        return {}
    pairs = (pair.partition("=") for pair in os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "").split(","))
    return {name.strip(): unquote(value) for name, _, value in pairs if name.strip()}
