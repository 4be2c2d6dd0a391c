"""Here the commands reach their Runtime through a relay, which holds each request to the OpenAPI document."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.command import user  # noqa: F401
from tests.support.document import check_request


class Relay(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, body))
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        with suppress(OSError), socket.create_connection(self.server.runtime) as runtime:
            runtime.sendall(f"{self.requestline}\r\n{headers}Connection: close\r\n\r\n".encode() + body)
            while data := runtime.recv(2**16):
                self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay


@pytest.fixture
def start(start):
    relays = []

    def start_behind_relay(*state, **config):
        runtime = start(*state, **config)
        relays.append(relay := ThreadingHTTPServer(("127.0.0.1", 0), Relay))
        relay.runtime, relay.requests = ("127.0.0.1", urlsplit(runtime.url).port), []
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        lock = runtime.home / "runtime.lock"
        lock.write_text(
            json.dumps(json.loads(lock.read_text()) | {"url": f"http://127.0.0.1:{relay.server_port}"})
        )
        return runtime

    yield start_behind_relay
    for relay in relays:
        relay.shutdown()
        relay.server_close()
        for request in relay.requests:
            check_request(*request)
