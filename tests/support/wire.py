"""HTTP and server-sent events over a bare socket, for what a well-behaved client would never send."""

import http.client
import json
import socket
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.document import check_event
from tests.support.runtime import PATIENCE, TOKEN, Answer


def head(method, target, *fields, token=TOKEN, host="127.0.0.1", version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", *fields]
    lines += [f"Host: {host}"] * (host is not None) + [f"Authorization: Bearer {token}"] * bool(token)
    return "".join(f"{line}\r\n" for line in [*lines, ""]).encode("latin-1")


def post(target, body, *fields, **options):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head("POST", target, f"Content-Length: {len(data)}", *fields, **options) + data


class Wire:
    """One connection. A small `window` makes the server feel at once that it is not being read."""

    def __init__(self, url, window=None):
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE)
        if window:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        self.socket.connect((urlsplit(url).hostname, urlsplit(url).port))
        self.file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def send(self, *pieces):
        for piece in pieces:
            self.socket.sendall(piece)
        return self

    def answer(self, with_body=True):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        if not with_body or status in (100, 204):
            return Answer(status, headers, b"")
        if headers["transfer-encoding"] != "chunked":
            return Answer(status, headers, self.file.read(int(headers.get("content-length", -1))))
        chunks = []
        while size := int(self.file.readline(), 16):
            chunks.append(self.file.read(size + 2)[:-2])
        self.file.readline()
        return Answer(status, headers, b"".join(chunks))

    def is_closed(self):
        return self.file.read(1) == b""


class Event(NamedTuple):
    id: int | None
    name: str
    data: dict


def events_in(lines):
    """Parses a Run's stream without Wisp's parser, and holds each event to the OpenAPI document."""
    fields = {}
    for line in lines:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = value
        elif fields:
            event = Event(fields.get("id") and int(fields["id"]), fields["event"], json.loads(fields["data"]))
            check_event(event.name, event.data)
            yield event
            fields = {}


@contextmanager
def watch(runtime, run_id, after=None, include=None):
    """A Run's events, as they come."""
    headers = {"Authorization": f"Bearer {runtime.token}"} | (
        {} if after is None else {"Last-Event-ID": str(after)}
    )
    with closing(runtime.connect()) as connection:
        query = f"?include={include}" if include else ""
        connection.request("GET", f"/v1/runs/{run_id}/events{query}", headers=headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield events_in(response)


def all_events(runtime, run_id, after=None, include=None):
    with watch(runtime, run_id, after, include) as events:
        return list(events)


def rebuild(events):
    """`output.text` from (name, data) pairs, by the rule that docs/watching.md gives."""
    text = step = ""
    for name, data in events:
        if name == "text.delta":
            step += data["text"]
        elif name == "text.reset":
            step = ""
        elif name != "reasoning.delta":
            text, step = step or text, ""
    return text


def resident_bytes(runtime):
    with open(f"/proc/{runtime.process.pid}/statm") as numbers:
        return int(numbers.read().split()[1]) * 4096
