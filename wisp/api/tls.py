"""The server's side of TLS, with a certificate that can be renewed while it serves."""

import base64
import os
import ssl
import time
from datetime import UTC, datetime
from typing import NoReturn

import anyio
from anyio.abc import ByteReceiveStream, ByteStream
from anyio.streams.stapled import StapledByteStream
from anyio.streams.tls import TLSStream

from wisp import log
from wisp.failures import ConfigError, Refusal
from wisp.http import der
from wisp.system import disk

RETRY_SECONDS = 60  # a refused renewal can become good with no change to its files, as when its period begins
_MAX_FILE_BYTES = 2**20
_CERTIFICATE = "-----BEGIN CERTIFICATE-----"
_PRIVATE_KEY = "PRIVATE KEY-----"


class _PacedReads(ByteReceiveStream):
    """Streams that share a lock get one read in each iteration of the event loop.

    A handshake computes for milliseconds, so thousands in one iteration would stall the loop.
    """

    def __init__(self, stream: ByteStream, first_bytes: bytes, lock: anyio.Lock) -> None:
        self.lock: anyio.Lock | None = lock
        self._stream = stream
        self._first_bytes = first_bytes

    async def receive(self, max_bytes: int = 2**16) -> bytes:
        data = self._first_bytes or await self._stream.receive(max_bytes)
        self._first_bytes = b""
        if self.lock:
            async with self.lock:
                pass
        return data

    async def aclose(self) -> None:
        await self._stream.aclose()


class Certificate:
    """A certificate chain and its key, in PEM files. Raises ConfigError if they cannot be served."""

    def __init__(self, chain_file: str, key_file: str) -> None:
        self._files = chain_file, key_file
        self._versions = self._stat()  # before the load, so that a change during it is seen next time
        self._context = _load(*self._files)
        self._retry_at = float("inf")
        self._read_lock = anyio.Lock()

    async def handshake(self, stream: ByteStream) -> ByteStream:
        first_bytes = await stream.receive()  # a silent connection is spared the memory that TLS takes
        await self._reload_if_changed()
        reads = _PacedReads(stream, first_bytes, self._read_lock)
        try:
            # HTTP frames its own messages, so a missing TLS close_notify is no error.
            return await TLSStream.wrap(
                StapledByteStream(stream, reads),
                server_side=True,
                ssl_context=self._context,
                standard_compatible=False,
            )
        except ssl.SSLError as error:
            log.debug("tls.handshake_failed", reason=error.reason)
            if error.reason == "HTTP_REQUEST":
                raise Refusal(400, "bad_http", "This port speaks TLS: use https://.") from None
            raise
        finally:
            reads.lock = None

    async def _reload_if_changed(self) -> None:
        versions = self._stat()
        if versions == self._versions and time.monotonic() < self._retry_at:
            return
        self._versions, self._retry_at = versions, float("inf")
        try:
            with anyio.CancelScope(shield=True):  # no other connection will look at this change
                self._context = await anyio.to_thread.run_sync(_load, *self._files)
            log.info("tls.reloaded")
        except ConfigError as error:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            log.warning("tls.reload_failed", cause=str(error))

    def _stat(self) -> list[tuple[int, ...]]:
        try:
            return [disk.stamp(os.stat(file)) for file in self._files]
        except OSError:
            return []


def _load(chain_file: str, key_file: str) -> ssl.SSLContext:
    """OpenSSL reports most faults as "PEM lib", so the files are looked at first."""
    chain_name, key_name = f"remoteTlsCert ({chain_file})", f"remoteTlsKey ({key_file})"
    chain, key = _read(chain_file, chain_name), _read(key_file, key_name)
    if _CERTIFICATE not in chain and _PRIVATE_KEY in chain and _CERTIFICATE in key:
        raise ConfigError("remoteTlsCert and remoteTlsKey are swapped")
    if _CERTIFICATE not in chain:
        raise ConfigError(f"{chain_name} holds no certificate in PEM form")
    if _PRIVATE_KEY not in key:
        raise ConfigError(f"{key_name} holds no private key in PEM form")
    _check_period(chain, chain_name)

    def ask_for_passphrase() -> NoReturn:  # without this, OpenSSL would wait for one at the terminal
        raise ConfigError(f"{key_name} is encrypted: save it without a passphrase, with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later
    try:
        context.load_cert_chain(chain_file, key_file, ask_for_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"{key_name} is not the key of the first certificate in {chain_name}") from None
        cause = (reason or "one of them is damaged").lower().replace("_", " ")
        raise ConfigError(f"{chain_name} and {key_name} cannot be used: {cause}") from None
    return context


def _read(file: str, name: str) -> str:
    try:
        with open(file, encoding="latin-1") as text:
            return text.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from None


def _check_period(chain: str, name: str) -> None:
    """OpenSSL would serve a certificate outside its period, and every client would then refuse it."""
    first = chain.partition(_CERTIFICATE)[2].partition("-----")[0]
    try:
        start, end = der.certificate_period(base64.b64decode(first))
    except ValueError:
        raise ConfigError(f"{name} holds a damaged certificate") from None
    if datetime.now(UTC) > end:
        raise ConfigError(f"{name} expired on {end:%Y-%m-%d %H:%M} UTC")
    if datetime.now(UTC) < start:
        raise ConfigError(f"{name} is not valid until {start:%Y-%m-%d %H:%M} UTC")
