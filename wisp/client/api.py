"""Requests to the Runtime's API."""

import json
import os
import ssl
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode, urlsplit

from wisp.client.errors import ApiError, BrokenOff, ClientError, OverGatewayLimit, Unreachable, Unsendable
from wisp.http import sse
from wisp.http.roots import tls_context
from wisp.system import shutdown

MAX_BODY_BYTES = 32 * 2**20
MAX_FILE_BYTES = 256 * 2**20
_PIECE_BYTES = 2**18
_FILE_TIMEOUT_SECONDS = 150
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_PAGE_ROWS = 500
_FINAL_EVENTS = ("run.completed", "run.failed", "run.cancelled")
_GATEWAY_FAULTS = {  # what a reverse proxy means by a status of its own
    413: "the request is over its limit, which in nginx is client_max_body_size",
    502: "it cannot reach the Runtime",
    503: "it cannot reach the Runtime",
    504: "it stopped waiting, as nginx does after proxy_read_timeout; a Run that has begun goes on",
}
_UNKNOWN_ISSUERS = (2, 18, 19, 20, 21)  # OpenSSL's codes for a chain that leads to no trusted root


class Client:
    def __init__(self, url: str, token: str) -> None:
        if not (token.isascii() and token.isprintable()):
            raise Unsendable("the token must be printable ASCII")
        self.url = url
        self.token = token

    def locate(self) -> None:
        """Called before each request. A subclass may bring `url` and `token` up to date."""

    def call(
        self, method: str, path: str, body: object = None, *, timeout: float | None = 150, **query: object
    ) -> Any:
        """The response's JSON, or None if it has no body. Query values that are None are left out."""
        with self.open(method, path, body, timeout, query) as response:
            data = response.read()
            return json.loads(data) if data else None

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

    def events(self, run_id: str, include: Sequence[str] = ()) -> Iterator[tuple[int | None, str, Any]]:
        """The id, name and data of each of a Run's events, up to the final one.

        `include` may name `content` and `reasoning`.
        """
        parser = sse.Parser(limit=sys.maxsize)
        path = f"/v1/runs/{quote_segment(run_id)}/events"
        query: dict[str, object] = {"include": ",".join(include) or None}
        with self.open("GET", path, None, None, query) as response, suppress(OSError, HTTPException):
            while chunk := response.read1(2**16):
                for event in parser.feed(chunk):
                    event_id = int(event.id) if event.id and event.name != "gap" else None
                    yield event_id, event.name, json.loads(event.data)
                    if event.name in _FINAL_EVENTS:
                        return
        raise Unreachable(f"the Runtime went away; once it is back, see `wisp runs show {run_id}`")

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

        def send(connection: HTTPConnection, target: str, authorization: dict[str, str]) -> None:
            connection.request("PUT", target, None, headers | authorization)
            with suppress(ConnectionError, ssl.SSLEOFError):  # a refusal may be there to read all the same
                for start in range(0, size, _PIECE_BYTES):
                    connection.send(_read_exactly(file, min(_PIECE_BYTES, size - start)))

        with self._exchange(path, _FILE_TIMEOUT_SECONDS, send) as response:
            return dict(json.load(response))

    def open(
        self, method: str, path: str, body: object, timeout: float | None, query: dict[str, object]
    ) -> AbstractContextManager[HTTPResponse]:
        if given := {name: value for name, value in query.items() if value is not None}:
            path += "?" + urlencode(given, errors="replace")
        data = None if body is None else json.dumps(body).encode()
        if data and len(data) > MAX_BODY_BYTES:  # the Runtime would hang up before it had all been sent
            raise Unsendable(f"the request is over {MAX_BODY_BYTES // 2**20} MiB")

        def send(connection: HTTPConnection, target: str, authorization: dict[str, str]) -> None:
            connection.request(method, target, data, {"Content-Type": "application/json"} | authorization)

        return self._exchange(path, timeout, send)

    @contextmanager
    def _exchange(
        self, path: str, timeout: float | None, send: Callable[[HTTPConnection, str, dict[str, str]], None]
    ) -> Iterator[HTTPResponse]:
        self.locate()
        try:
            connection, prefix = self._connection()
            with closing(connection):
                connection.connect()
                connection.sock = shutdown.interruptible(connection.sock)
                connection.sock.settimeout(timeout)
                send(connection, prefix + path, {"Authorization": f"Bearer {self.token}"})
                response = connection.getresponse()
                # "Not ready" is that route's answer, and no error.
                if response.status >= 300 and (response.status, path) != (503, "/v1/ready"):
                    raise self._error(response)
                yield response
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"the certificate of {self.url} is refused: {_why_refused(error)}") from None
        except (OSError, HTTPException) as error:
            raise Unreachable(f"no Runtime answered at {self.url}: {_describe(error)}") from None
        except (ValueError, LookupError, TypeError):
            raise Unreachable(f"what answered at {self.url} is not a Wisp Runtime") from None

    def _connection(self) -> tuple[HTTPConnection, str]:
        """A connection that is yet to be opened, and the prefix of every path."""
        with suppress(ValueError, HTTPException):
            url, timeout = urlsplit(self.url), _CONNECT_TIMEOUT_SECONDS
            prefix = quote(url.path, safe="/%:@!$&'()*+,;=")
            if url.hostname and prefix != "/v1":  # each path has its own /v1
                if url.scheme == "http":
                    return HTTPConnection(url.hostname, url.port or 80, timeout), prefix
                if url.scheme == "https":
                    port = url.port or 443
                    return HTTPSConnection(url.hostname, port, timeout=timeout, context=_tls()), prefix
        forms = "http://127.0.0.1:3008 or https://example.com/wisp"
        raise Unsendable(f"the Runtime's URL must look like {forms}, without /v1")

    def _error(self, response: HTTPResponse) -> ClientError:
        with suppress(ValueError, LookupError, TypeError):
            return ApiError(response.status, json.load(response))
        if fault := _GATEWAY_FAULTS.get(response.status):
            kind = OverGatewayLimit if response.status == 413 else Unreachable
            return kind(f"the reverse proxy at {self.url} answered HTTP {response.status}: {fault}")
        return Unreachable(f"what answered at {self.url} is not a Wisp Runtime (HTTP {response.status})")


_tls = cache(tls_context)


def _read_exactly(file: BinaryIO, count: int) -> bytes:
    try:
        piece = file.read(count)
    except OSError as error:  # or it would be taken for the connection's
        raise BrokenOff(f"the file cannot be read: {error.strerror}") from None
    if len(piece) < count:
        raise BrokenOff("the file became shorter while it was being sent")
    return piece


def _why_refused(error: ssl.SSLCertVerificationError) -> str:
    advice = "; to trust its issuer, name that certificate's file in SSL_CERT_FILE"
    return error.verify_message.rstrip(".") + (advice if error.verify_code in _UNKNOWN_ISSUERS else "")


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ssl.SSLError):
        plain = error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
        return "it does not speak TLS" if plain else "the TLS connection failed"
    return (isinstance(error, OSError) and error.strerror) or "the connection ended without an answer"


def quote_segment(text: str) -> str:
    """Percent-encode `text` as one segment of a URL's path."""
    return quote(text, safe="", errors="replace")
