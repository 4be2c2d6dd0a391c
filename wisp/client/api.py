"""`Client`: what a program can do with a Runtime."""

import json
import os
import ssl
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from http.client import HTTPConnection
from typing import Any, BinaryIO
from urllib.parse import quote

from wisp.client.address import Address
from wisp.client.errors import BrokenOff, ClientError, Unreachable
from wisp.client.outcome import Outcome
from wisp.client.tools import Tool
from wisp.client.transport import Transport, is_passing, pauses
from wisp.client.turn import Turn
from wisp.http import sse
from wisp.records.keys import random_key

PATIENCE_SECONDS = 30
MAX_FILE_BYTES = 256 * 2**20
_PIECE_BYTES = 2**18
_FILE_TIMEOUT_SECONDS = 150
_MAX_PAGE_ROWS = 500
FINAL_EVENTS = ("run.completed", "run.failed", "run.cancelled")

Event = tuple[int | None, str, Any]  # its id, name and data


class Client(Transport):
    """Speaks to the Runtime that the arguments, `WISP_URL` and `WISP_TOKEN`, or the home's lock file name.

    `patience` is how many seconds it waits for a Runtime that is away. Threads may share one Client.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        home: str | None = None,
        config: str | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        super().__init__(Address(url, token, home, config), patience)

    def run(
        self,
        message: str | list[dict[str, Any]] | None = None,
        *,
        project: str | os.PathLike[str] = ".",
        session: str | None = None,
        session_id: str | None = None,
        key: str | None = None,
        tools: Sequence[Tool[..., Any]] = (),
        **fields: Any,
    ) -> Outcome:
        """Send a message, run the `tools` that are called, and return once the Run ends or asks a person.

        `session` is your own name for the conversation, and `key` for the message. `fields` are any others
        of the API's request, such as `confirmationMode`. Ctrl-C cancels the Run.
        """
        if session is not None and session_id is not None:
            raise TypeError("give session or session_id, and not both")
        if reserved := fields.keys() & {"input", "idempotencyKey", "wait"}:
            raise TypeError(f"run fills in {min(reserved)} by itself")
        key = random_key() if key is None else key
        body: dict[str, Any] = fields | {"input": message, "idempotencyKey": key}
        if tools:
            body["tools"] = [each.declaration for each in tools]
        if session_id is None:
            body["session"] = {
                "projectRoot": os.path.abspath(project),
                "origin": "cli",
                "externalKey": session,
            }
            turn = Turn(self.for_session(session or key), "/v1/runs", body, tools)
        else:
            turn = Turn(self, f"/v1/sessions/{quote_segment(session_id)}/runs", body, tools)
        try:
            return Outcome(turn.finish(), key)
        except KeyboardInterrupt:
            with suppress(ClientError):
                turn.cancel()
            raise

    def get_all(self, path: str, field: str, limit: int | None = None, **query: Any) -> dict[str, Any]:
        """Follow a list's cursors, and return one page with up to `limit` rows in `field`."""
        rows: list[Any] = []
        cursor = None
        while True:
            page_size = min(limit - len(rows), _MAX_PAGE_ROWS) if limit else _MAX_PAGE_ROWS
            page: dict[str, Any] = self.call("GET", path, limit=page_size, cursor=cursor, **query)
            rows += page[field]
            if not (cursor := page["nextCursor"]) or len(rows) == limit:
                return page | {field: rows}

    def events(self, run_id: str, include: Sequence[str] = ()) -> Iterator[Event]:
        """The id, name and data of each of a Run's events, once, up to the final one.

        `include` may name `content` and `reasoning`. A stream that breaks off is opened again.
        """
        path, last_id = f"/v1/runs/{quote_segment(run_id)}", 0
        has_ended = False
        for pause in pauses():
            try:
                for event_id, name, data in self._stream(f"{path}/events", include):
                    if name in FINAL_EVENTS:
                        yield event_id, name, data
                        return
                    # A new stream starts over. A gap counts if it reaches past what the last one gave.
                    if (reached := event_id or data["nextId"] - 1) > last_id:
                        last_id = reached
                        yield event_id, name, data
            except ClientError as error:
                if not is_passing(error):
                    raise
            try:
                run = self.call_patiently("GET", path)
            except Unreachable as error:
                raise Unreachable(f"{error}; once it is back, see `wisp runs show {run_id}`") from None
            if has_ended:  # so something lets requests through, and no stream
                yield None, f"run.{run['status']}", run
                return
            has_ended = "output" in run
            time.sleep(pause)

    def _stream(self, path: str, include: Sequence[str]) -> Iterator[Event]:
        parser = sse.Parser(limit=sys.maxsize)
        with self.open("GET", path, None, None, {"include": ",".join(include) or None}) as response:
            while chunk := response.read1(2**16):
                for event in parser.feed(chunk):
                    event_id = int(event.id) if event.id and event.name != "gap" else None
                    yield event_id, event.name, json.loads(event.data)

    def download(self, path: str) -> Generator[bytes, None, None]:
        """A file's pieces. If it breaks off, that is an error and no end."""
        with self.open("GET", path, None, _FILE_TIMEOUT_SECONDS, {}) as response:
            while piece := response.read(_PIECE_BYTES):
                yield piece
            if response.length:
                raise BrokenOff("the download broke off: the file has changed, or the Runtime has stopped")

    def upload(self, path: str, file: BinaryIO, if_match: str | None) -> dict[str, Any]:
        """PUT all of a file, and return the response's JSON."""
        size = os.fstat(file.fileno()).st_size
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        if if_match:
            headers["If-Match"] = if_match
        file.seek(0)

        def send(connection: HTTPConnection, target: str, common: dict[str, str]) -> None:
            connection.request("PUT", target, None, headers | common)
            with suppress(ConnectionError, ssl.SSLEOFError):  # a refusal may be there to read all the same
                for start in range(0, size, _PIECE_BYTES):
                    connection.send(_read_exactly(file, min(_PIECE_BYTES, size - start)))

        with self._exchange(path, _FILE_TIMEOUT_SECONDS, send) as response:
            return dict(json.load(response))


def _read_exactly(file: BinaryIO, count: int) -> bytes:
    try:
        piece = file.read(count)
    except OSError as error:  # or it would be taken for the connection's
        raise BrokenOff(f"the file cannot be read: {error.strerror}") from None
    if len(piece) < count:
        raise BrokenOff("the file became shorter while it was being sent")
    return piece


def quote_segment(text: str) -> str:
    """Percent-encode `text` as one segment of a URL's path."""
    return quote(text, safe="", errors="replace")
