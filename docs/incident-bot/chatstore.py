"""A chat store as an MCP server on stdio: `python3 chatstore.py THREADS.json`. Standard library only."""

import json
import sys
from pathlib import Path

ME = "on-call"
STORE = Path(sys.argv[1])


def read_thread(thread):
    """Read a thread, oldest message first. `fromMe` is true for what the account's owner wrote."""
    # Only the store knows who wrote a message, so it says so in a field that no text can forge.
    messages = json.loads(STORE.read_bytes())[str(thread)]
    return {"messages": [message | {"fromMe": message["author"] == ME} for message in messages]}


def post_message(thread, text):
    """Post to a thread, as the account's owner."""
    threads = json.loads(STORE.read_bytes())
    threads[str(thread)].append({"author": ME, "text": text})
    STORE.write_text(json.dumps(threads, indent=2), encoding="utf-8")
    return {"posted": True}


def describe(tool, *arguments, read_only):
    properties = {name: {"type": "string"} for name in arguments}
    return {
        "name": tool.__name__,
        "description": tool.__doc__,
        "inputSchema": {"type": "object", "properties": properties, "required": arguments},
        "annotations": {"readOnlyHint": read_only},
    }


def call(name, arguments):
    try:
        value = {"read_thread": read_thread, "post_message": post_message}[name](**arguments)
    except (KeyError, TypeError) as error:
        return {"content": [{"type": "text", "text": f"Unknown or missing: {error}"}], "isError": True}
    return {"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": value}


def answer(method, params):
    match method:
        case "initialize":
            about = {"serverInfo": {"name": "chatstore", "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": {"protocolVersion": "2025-11-25", **about}}
        case "tools/list":
            reading = describe(read_thread, "thread", read_only=True)
            posting = describe(post_message, "thread", "text", read_only=False)
            return {"result": {"tools": [reading, posting]}}
        case "tools/call":
            return {"result": call(params["name"], params.get("arguments", {}))}
        case "ping":
            return {"result": {}}
    return {"error": {"code": -32601, "message": "No such method"}}


for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" in request:  # a notification has none, and gets no answer
        reply = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
