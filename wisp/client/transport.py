"""Requests to the Runtime: sending one, naming what went wrong, and repeating one that is safe to repeat."""

import copy
import json
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from string import punctuation
from typing import Any, Self
from urllib.parse import quote, urlencode, urlsplit

from wisp.client.address import Address
from wisp.client.errors import ApiError, ClientError, OverGatewayLimit, Unreachable, Unsendable
from wisp.http.roots import tls_context
from wisp.system import shutdown

MAX_BODY_BYTES = 32 * 2**20
_CONNECT_TIMEOUT_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_BUSY = ("queue_full", "too_many_runs", "too_many_connections", "too_many_bytes")
_GATEWAY_FAULTS = {  # what a reverse proxy means by a status of its own
    413: "the request is over its limit, which in nginx is client_max_body_size",
    502: "it cannot reach the Runtime",
    503: "it cannot reach the Runtime",
    504: "it stopped waiting, as nginx does after proxy_read_timeout; a Run that has begun goes on",
    524: "it stopped waiting; a Run that has begun goes on",
}
_UNKNOWN_ISSUERS = (2, 18, 19, 20, 21)  # OpenSSL's codes for a chain that leads to no trusted root


class Transport:
    def __init__(self, address: Address, patience: float) -> None:
        self.address = address
        self.patience = patience
        self._session_key: str | None = None
        self._stopped_waiting = threading.Event()

    @property
    def url(self) -> str:
        return self.address.url

    @property
    def token(self) -> str:
        return self.address.token

    def for_session(self, key: str) -> Self:
        """A copy whose requests carry a Session's key, by which a gateway chooses among several Runtimes."""
        routed = copy.copy(self)
        routed._session_key = key
        return routed

    def stop_waiting(self) -> None:
        """From now on, wait for no Runtime that is away. Any thread may call this."""
        self._stopped_waiting.set()

    def call(
        self, method: str, path: str, body: object = None, *, timeout: float | None = 150, **query: object
    ) -> Any:
        """The response's JSON, or None if it has no body. Query values that are None are left out."""
        with self.open(method, path, body, timeout, query) as response:
            data = response.read()
            return json.loads(data) if data else None

    def call_patiently(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """`call`, again and again while the Runtime is away or busy, for up to `patience` seconds.

        The request may arrive more than once, so it must be one that is safe to repeat.
        """
        deadline, pause = None, pauses()
        while True:
            try:
                return self.call(method, path, body, **query)
            except ClientError as error:
                deadline = deadline or time.monotonic() + self.patience
                if not is_passing(error) or time.monotonic() >= deadline:
                    raise
                if self._stopped_waiting.wait(next(pause)):
                    raise

    def open(
        self, method: str, path: str, body: object, timeout: float | None, query: dict[str, object]
    ) -> AbstractContextManager[HTTPResponse]:
        if given := {name: value for name, value in query.items() if value is not None}:
            path += "?" + urlencode(given, errors="replace")
        data = None if body is None else json.dumps(body).encode()
        if data and len(data) > MAX_BODY_BYTES:  # the Runtime would hang up before it had all been sent
            raise Unsendable(f"the request is over {MAX_BODY_BYTES // 2**20} MiB")

        def send(connection: HTTPConnection, target: str, headers: dict[str, str]) -> None:
            connection.request(method, target, data, {"Content-Type": "application/json"} | headers)

        return self._exchange(path, timeout, send)

    @contextmanager
    def _exchange(
        self, path: str, timeout: float | None, send: Callable[[HTTPConnection, str, dict[str, str]], None]
    ) -> Iterator[HTTPResponse]:
        self.address.refresh()
        headers = {"Authorization": f"Bearer {self.token}"}
        if self._session_key:
            # A header holds printable ASCII alone. Any other key is spelt so, and always alike.
            headers["X-Session-Key"] = quote(self._session_key, safe=f"{punctuation} ", errors="replace")
        try:
            connection, prefix = self._connection()
            with closing(connection):
                connection.connect()
                connection.sock = shutdown.interruptible(connection.sock)
                connection.sock.settimeout(timeout)
                send(connection, prefix + path, headers)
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


def is_passing(error: ClientError) -> bool:
    """Whether the same request may succeed after a pause."""
    if isinstance(error, ApiError):
        return error.status == 503 or error.code in _BUSY
    return isinstance(error, Unreachable)


def pauses() -> Iterator[float]:
    """How long to wait between one try and the next."""
    seconds = _FIRST_PAUSE_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _LONGEST_PAUSE_SECONDS)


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
