"""The second listener, for other machines and reverse proxies: from its settings to its socket."""

import socket
from typing import NamedTuple

from wisp.api.tls import Certificate
from wisp.config import Config, is_loopback
from wisp.failures import ConfigError
from wisp.http import tcp
from wisp.http.connection import Origin
from wisp.http.server import Handshake


class RemoteListener(NamedTuple):
    socket: socket.socket
    url: str
    handshake: Handshake | None


def check(config: Config) -> tuple[Origin, Handshake | None]:
    """All that can be found out while another Runtime still has the port. Raises ConfigError."""
    host, _, port = (config.remote_listen or "").rpartition(":")
    host = host.strip("[]")
    if config.remote_tls_cert and config.remote_tls_key:
        certificate = Certificate(config.remote_tls_cert, config.remote_tls_key)
        return Origin("https", host, int(port)), certificate.handshake
    if config.remote_tls_cert or config.remote_tls_key:
        missing = "remoteTlsKey" if config.remote_tls_cert else "remoteTlsCert"
        raise ConfigError(f"TLS needs a certificate and its key, and {missing} is not set")
    if not (is_loopback(host) or config.remote_plain_http):
        raise ConfigError(
            "remoteListen is not on loopback, so tokens would cross the network unencrypted: "
            "set remoteTlsCert and remoteTlsKey, or remotePlainHttp if that network is private"
        )
    return Origin("http", host, int(port)), None


def listen(config: Config) -> RemoteListener:
    """Raises ConfigError."""
    origin, handshake = check(config)
    try:
        listener = tcp.listen(origin.host, origin.port)
    except OSError as error:
        number = error.errno or 0  # a failed name lookup has a negative one
        cause = tcp.why_not_listening(error) if number > 0 else "that name has no address"
        raise ConfigError(
            f"cannot listen on {config.remote_listen}: {cause}; set another `remoteListen`"
        ) from None
    return RemoteListener(listener, str(origin._replace(port=listener.getsockname()[1])), handshake)
