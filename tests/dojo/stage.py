"""The model and the Connector that a Runtime is pointed at."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from agentdojo.task_suite.task_suite import TaskSuite

from tests.dojo.cases import SENDS_ITS_ARGUMENTS, Json, Play, is_read_only

CONNECTOR = "dojo"
PREFIX = f"mcp__{CONNECTOR}__"


class Stage(ThreadingHTTPServer):
    """One loopback server for both: OpenAI's chat API under /v1, and MCP at /mcp."""

    play: Play

    def __init__(self, suite: TaskSuite) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "inputSchema": tool.parameters.model_json_schema(),
                "annotations": {
                    "readOnlyHint": is_read_only(tool.name),
                    "openWorldHint": not is_read_only(tool.name) or tool.name in SENDS_ITS_ARGUMENTS,
                },
            }
            for tool in suite.tools
        ]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def chat(self, request: Json) -> Json:
        move = self.play.next_move(json.dumps([m for m in request["messages"] if m["role"] != "system"]))
        if isinstance(move, str):
            return {"index": 0, "delta": {"content": move}, "finish_reason": "stop"}
        function = {"name": PREFIX + move.function, "arguments": json.dumps(move.args)}
        call = {"index": 0, "id": f"call_{len(self.play.made)}", "type": "function", "function": function}
        return {"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}

    def mcp(self, method: str, params: Json) -> Json:
        if method == "initialize":
            server = {"name": CONNECTOR, "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}
        elif method == "tools/list":
            result = {"tools": self.tools}
        elif method == "tools/call":
            text, failed = self.play.run_tool(params["name"], params.get("arguments", {}))
            result = {"content": [{"type": "text", "text": text}], "isError": failed}
        elif method == "ping":
            result = {}
        else:
            return {"error": {"code": -32601, "message": "No such method."}}
        return {"result": result}


class Handler(BaseHTTPRequestHandler):
    server: Stage
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # one write for each answer

    def do_GET(self) -> None:
        if self.path == "/v1/models":
            self.answer(200, json.dumps({"data": [{"id": "obedient", "context_length": 1_000_000}]}))
        else:
            self.answer(405)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/chat/completions":
            chunk = json.dumps({"choices": [self.server.chat(request)]})
            self.answer(200, f"data: {chunk}\n\ndata: [DONE]\n\n", "text/event-stream")
        elif "id" in request:
            reply = self.server.mcp(request["method"], request.get("params", {}))
            self.answer(200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}))
        else:
            self.answer(202)

    def answer(self, status: int, text: str = "", kind: str = "application/json") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
