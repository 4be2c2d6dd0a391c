"""A Streamable HTTP MCP server whose answers a test can replace."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.message = json.loads(body) if body else {}
        self.kind = self.message.get("method", "reply") if body else self.command
        self.server.seen.append((self.kind, self.message, self.headers, self.path))
        self.server.sockets.add(self.connection)
        with suppress(OSError):
            self.server.script.get(self.kind, Exchange.as_usual)(self)

    do_GET = do_DELETE = do_POST

    def as_usual(self):
        session = self.server.session
        if self.kind == "initialize":
            hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            self.answer(200, self.reply(hello), **{"mcp-session-id": session})
        elif self.headers["mcp-session-id"] != session:
            self.answer(404)
        elif self.kind == "tools/list":
            self.answer(200, self.reply({"tools": [{"name": "act", "inputSchema": {"type": "object"}}]}))
        elif self.kind == "tools/call":
            self.answer(200, self.text("acted"))
        else:
            self.answer(202)

    def reply(self, result):
        return json.dumps({"jsonrpc": "2.0", "id": self.message["id"], "result": result})

    def text(self, text):
        return self.reply({"content": [{"type": "text", "text": text}]})

    def answer(self, status, body="", **headers):
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def stream(self, events):
        self.close_connection = True
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.end_headers()
        for event in events:
            self.wfile.write(event.encode())

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        pass


class HttpServer(ThreadingHTTPServer):
    """`script` maps an MCP method (or GET, DELETE, "reply") to a function of the Exchange."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.session = "first"
        self.script = {}
        self.seen = []
        self.sockets = set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def got(self, kind):
        """The message and headers of each request of this kind."""
        return [(message, headers) for seen, message, headers, _ in self.seen if seen == kind]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in list(self.sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, *_):
        pass
