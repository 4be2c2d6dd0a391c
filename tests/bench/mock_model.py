"""An OpenAI-compatible model that answers at once. Usage: mock_model.py PORT

GET /stats says how many chat calls it has had and what the last one carried,
so a benchmark can check that a server really sends its history. A message that
ends in "!read PATH" gets a tool call ("!read PATH*N" gets N of them), one that ends in
"!run WORD" a command, and one that ends in "!say BYTES" a long answer.
One that holds "!play"
has a JSON list of calls, which are made one a step. Given WORK, it reads a file three times and
then streams an answer a word at a time. That and the plain answer come on all three APIs.
"""

import asyncio
import json
import re
import socket
import sys

TEXT = "Hello from the mock."
BASE = {"id": "chatcmpl-mock", "created": 1, "model": "mock"}
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
stats = {"calls": 0}


def json_reply(body, status=b"200 OK"):
    data = json.dumps(body).encode()
    head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(data)) + data


def event(delta, finish=None, **extra):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return json.dumps({**BASE, "object": "chat.completion.chunk", "choices": [choice], **extra})


def stream_reply(*events, chat=True):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    frames = (
        [f"data: {e}\n\n".encode() for e in (*events, "[DONE]")]
        if chat
        else [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events]
    )
    return head + b"".join(b"%x\r\n%s\r\n" % (len(f), f) for f in frames) + b"0\r\n\r\n"


CHOICE = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
WHOLE = json_reply({**BASE, "object": "chat.completion", "choices": [CHOICE], "usage": USAGE})
STREAM = stream_reply(
    event({"role": "assistant", "content": ""}),
    event({"content": TEXT}),
    event({}, "stop"),
    event({}, choices=[], usage=USAGE),
)


WORK, WORDS, NOTE = "Study notes.txt.", ["word "] * 400, "a line of the notes\n"
NOTE_LINES = 200
READ = json.dumps({"path": "notes.txt"})


def chat_reply(pieces, call_id):
    call = {"index": 0, "id": call_id, "type": "function", "function": {"name": "fs_read", "arguments": READ}}
    deltas = [{"role": "assistant", "tool_calls": [call]}] if call_id else [{"content": p} for p in pieces]
    end = event({}, "tool_calls" if call_id else "stop")
    return stream_reply(*map(event, deltas), end, event({}, choices=[], usage=USAGE))


def responses_reply(pieces, call_id):
    item = {"type": "message", "content": [{"type": "output_text", "text": "".join(pieces)}]}
    if call_id:
        item = {"type": "function_call", "call_id": call_id, "name": "fs_read", "arguments": READ}
    place = {"item_id": "msg_mock", "output_index": 0, "content_index": 0}
    whole = {"model": "mock", "output": [item], "usage": {"input_tokens": 10, "output_tokens": 5}}
    return stream_reply(
        *({"type": "response.output_text.delta", **place, "delta": piece} for piece in pieces),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
        chat=False,
    )


def messages_reply(pieces, call_id):
    block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces]
    if call_id:
        block = {"type": "tool_use", "id": call_id, "name": "fs_read", "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": READ}]
    end = {"stop_reason": "tool_use" if call_id else "end_turn"}
    return stream_reply(
        {"type": "message_start", "message": {"model": "mock", "usage": {"input_tokens": 10}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
        chat=False,
    )


WRITERS = {
    "/v1/chat/completions": chat_reply,
    "/v1/responses": responses_reply,
    "/v1/messages": messages_reply,
}
# By path: the plain answer, and the four steps of the working Run.
PLAIN = {path: write([TEXT], None) for path, write in WRITERS.items()}
STEPS = {
    path: [*(write([], f"call_{number}") for number in range(3)), write(WORDS, None)]
    for path, write in WRITERS.items()
}
ORDER = re.compile(r"!(read|say|run) (\S+)$")


def call_reply(name, arguments, number=0):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
    return stream_reply(event({"role": "assistant", "tool_calls": [call]}), event({}, "tool_calls"))


def play(script, messages):
    calls, made = json.loads(script), sum(message["role"] == "tool" for message in messages)
    return call_reply(*calls[made], made) if made < len(calls) else STREAM


def obey(verb, argument):
    if verb == "run":
        return call_reply("bash_run", {"command": argument})
    if verb == "say":
        return stream_reply(*[event({"content": "word " * 20})] * (int(argument) // 100), event({}, "stop"))
    path, _, times = argument.partition("*")
    function = {"name": "fs_read", "arguments": json.dumps({"path": path})}
    calls = [{"index": n, "id": f"call{n}", "function": function} for n in range(int(times or 1))]
    return stream_reply(*(event({"tool_calls": [call]}) for call in calls), event({}, "tool_calls"))


def answer(method, path, body):
    if path in STEPS and WORK.encode() in body:  # a step counts only once the file's text has come back
        return STEPS[path][body.count(NOTE.strip().encode()) // NOTE_LINES]
    if (method, path) == ("POST", "/v1/chat/completions"):
        request = json.loads(body)
        stats.update(
            calls=stats["calls"] + 1,
            messages=len(request["messages"]),
            tools=len(request.get("tools") or ()),
            stream=bool(request.get("stream")),
            bytes=len(body),
        )
        if b"!play " in body:
            first = next(message for message in request["messages"] if message["role"] == "user")
            return play(first["content"].partition("!play ")[2], request["messages"])
        last = request["messages"][-1]
        if last["role"] == "user" and (order := ORDER.search(str(last["content"])[-100:])):
            return obey(*order.groups())
        return STREAM if stats["stream"] else WHOLE
    if path in PLAIN:
        stats["calls"] += 1
        return PLAIN[path]
    if (method, path) == ("GET", "/v1/models"):
        return json_reply({"object": "list", "data": [{"id": "mock", "object": "model"}]})
    if (method, path) == ("GET", "/stats"):
        return json_reply(stats)
    return json_reply({"error": {"message": "not found"}}, b"404 Not Found")


async def serve(reader, writer):
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
            headers = dict(line.lower().partition(":")[::2] for line in lines)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            writer.write(answer(*first.split()[:2], body))
            await writer.drain()
            if "close" in headers.get("connection", ""):
                break
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main(port):
    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
