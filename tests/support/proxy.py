"""A scripted OpenAI-compatible proxy that refuses what real providers refuse.

`proxy.script(step, ...)` queues answers. A step is a string, or a function of an Exchange such as those
below. With nothing queued, `proxy.default` answers.
"""

import json
import re
import select
import socket
import struct
import sys
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

PATIENCE = 30
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
_call_ids = count(1)


def chunk(delta=None, finish=None, **more):
    return {
        "model": "scripted-1",
        "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}],
        **more,
    }


def frames(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events).encode()


def stream(*events):
    """Exactly these events, and then the end of the body."""
    return lambda exchange: exchange.stream(frames(*events))


def say(*pieces, finish="stop"):
    deltas = [chunk({"content": piece}) for piece in pieces]
    return stream(*deltas, chunk(finish=finish), {"choices": [], "usage": USAGE}, "[DONE]")


def calls(*wanted, text=None):
    """Call several tools in one step. Each is (name, arguments); a string goes out as it is."""

    def step(exchange):
        events = [chunk({"role": "assistant", "content": text})]
        for index, (name, arguments) in enumerate(wanted):
            encoded = arguments if isinstance(arguments, str) else json.dumps(arguments)
            head = {
                "index": index,
                "id": f"call_{next(_call_ids)}",
                "function": {"name": name, "arguments": ""},
            }
            events += [
                chunk({"tool_calls": [part]})
                for part in (head, {"index": index, "function": {"arguments": encoded}})
            ]
        exchange.stream(frames(*events, chunk(finish="tool_calls", usage=USAGE), "[DONE]"))

    return step


def call(tool, /, **arguments):
    return calls((tool, arguments))


def error(status, message="no", code=None, headers=()):
    return lambda exchange: exchange.answer(status, {"error": {"message": message, "code": code}}, headers)


def reset(exchange):
    """Break the connection in the middle of an answer."""
    exchange.begin()
    exchange.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    exchange.close_connection = True


class Hold:
    """A step that sends `first`, then waits to be released, and notices if Wisp hangs up meanwhile."""

    def __init__(self, then="held", first=None):
        self.reached, self.released, self.hung_up = threading.Event(), threading.Event(), threading.Event()
        self._then, self._first = then, first

    def __call__(self, exchange):
        if self._first:
            exchange.begin()
            exchange.write(frames(chunk({"content": self._first})))
        self.reached.set()
        while not self.released.wait(0.01):
            if select.select([exchange.connection], [], [], 0)[0]:
                exchange.close_connection = True
                self.hung_up.set()
                return
        exchange.play(self._then)

    def wait(self):
        assert self.reached.wait(PATIENCE), "the model was never asked"
        return self

    def release(self):
        self.released.set()


def objection(request):
    """Why a strict provider would refuse this request, if it would."""
    messages, unanswered = request["messages"], []
    if request.get("tools") == []:
        return "tools is empty"
    for tool in request.get("tools", ()):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool["function"]["name"]):
            return "a tool's name is malformed"
        if tool["function"]["parameters"].get("type") != "object":
            return "a tool's parameters are not an object"
    for before, message in zip([{"role": None}, *messages], messages, strict=False):
        role = message["role"]
        follows = {"system": [None], "user": [None, "system", "assistant"], "assistant": ["user", "tool"]}
        if before["role"] not in follows.get(role, ["assistant", "tool"]):
            return f"{role} follows {before['role']}"
        if role == "tool":
            if message["tool_call_id"] not in unanswered:
                return "a result has no call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            return "a call has no result"
        content = message.get("content")
        if not (content.strip() if isinstance(content, str) else content) and not message.get("tool_calls"):
            return f"an empty {role} message"
        for made in message.get("tool_calls", ()):
            if not made["id"] or made["id"] in unanswered:
                return "a call's id is empty or repeated"
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", made["function"]["name"]):
                return "a call's name is malformed"
            try:
                dict(**json.loads(made["function"]["arguments"]))
            except (ValueError, TypeError):
                return "a call's arguments are not a JSON object"
            unanswered.append(made["id"])
    if unanswered:
        return "a call has no result"
    return (
        None if messages[-1]["role"] in ("user", "tool") else "the last message is not the user's or a tool's"
    )


class Exchange(BaseHTTPRequestHandler):
    """One request. `body` is its JSON."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        if proxy.catalog_step:
            proxy.catalog_step(self)
        elif self.path != "/v1/models":
            self.answer(404, {"error": {"message": "no such route"}})
        elif self.authorised():
            self.answer(200, {"object": "list", "data": proxy.models})

    def do_POST(self):
        proxy, length = self.server, int(self.headers["content-length"])
        if len(data := self.rfile.read(length)) < length:  # the Runtime was killed
            self.close_connection = True
            return
        self.body, self._begun = json.loads(data), False
        if not self.authorised():
            return
        with proxy.changed:
            proxy.requests.append(self.body)
            proxy.headers.append(self.headers)
            if fault := objection(self.body):
                proxy.refusals.append(fault)
                step = error(400, fault)
            elif proxy.window and len(data) // 4 > proxy.window:
                proxy.overflows += 1
                step = error(
                    400, "This model's maximum context length is exceeded.", "context_length_exceeded"
                )
            else:
                step = proxy.steps.popleft() if proxy.steps else proxy.default
            proxy.changed.notify_all()
        self.play(step)

    def authorised(self):
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            self.answer(401, {"error": {"message": "bad key", "code": "invalid_api_key"}})
            return False
        return True

    def play(self, step):
        (say(step) if isinstance(step, str) else step)(self)

    def answer(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def begin(self):
        if not self._begun:
            self._begun = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()

    def write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, data):
        self.begin()
        self.wfile.write((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port=0, tls=None, handler=Exchange):
        super().__init__(("127.0.0.1", port), handler)
        self.url = (
            f"https://localhost:{self.server_port}/v1" if tls else f"http://127.0.0.1:{self.server_port}/v1"
        )
        self.models = [{"id": "scripted"}]
        self.catalog_step = None  # answers every GET in place of the catalog
        self.key = None  # the bearer to insist on
        self.window = None  # in tokens of four bytes
        self.default = "ok"
        self.steps = deque()
        self.requests, self.headers, self.refusals, self.connections = [], [], [], []
        self.overflows = 0
        self.changed = threading.Condition()
        self._tls = tls
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def script(self, *steps):
        self.steps.extend(steps)

    @property
    def messages(self):
        """Those of the last request."""
        return self.requests[-1]["messages"]

    @property
    def results(self):
        """The tool results in the last request."""
        return [message["content"] for message in self.messages if message["role"] == "tool"]

    @property
    def offered(self):
        """The names of the tools in the last request."""
        return [tool["function"]["name"] for tool in self.requests[-1].get("tools", ())]

    def wait_for_requests(self, number):
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.requests) >= number, PATIENCE)

    def finish_request(self, request, address):
        if self._tls:
            request = self._tls.wrap_socket(request, server_side=True)
        self.connections.append(request)
        with request:
            super().finish_request(request, address)

    def drop_connections(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.server_close()
        self.drop_connections()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)
