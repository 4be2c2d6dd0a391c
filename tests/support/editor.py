"""An editor that starts `wisp acp`, and holds each of its messages to the protocol's official models."""

import json
import subprocess
import threading
from contextlib import suppress
from importlib.util import find_spec
from itertools import count, groupby
from queue import SimpleQueue

from tests.support.command import launch
from tests.support.counterparts import need
from tests.support.runtime import PATIENCE, WISP

_MODELS = {
    "initialize": "InitializeResponse",
    "session/new": "NewSessionResponse",
    "session/list": "ListSessionsResponse",
    "session/load": "LoadSessionResponse",
    "session/prompt": "PromptResponse",
    "session/update": "SessionNotification",
    "session/request_permission": "RequestPermissionRequest",
    "$/cancel_request": "CancelRequestNotification",
}


def need_acp():
    need(find_spec("acp"), "agent-client-protocol is not installed")


def check_message(message, methods):
    """`methods` has those of the editor's requests, by id."""
    from acp import schema

    assert message["jsonrpc"] == "2.0"
    if "error" in message:
        name, body = "Error", message["error"]
    elif "result" in message:
        name, body = _MODELS[methods[message["id"]]], message["result"]
    else:
        name, body = _MODELS[message["method"]], message["params"]
    # The models drop what they do not know, and mend some of the rest, so the round trip must change nothing.
    model = getattr(schema, name).model_validate(body)
    assert model.model_dump(mode="json", by_alias=True, exclude_unset=True) == body


def story(updates):
    """What a person sees: ("user" or "agent", text) for each message, and (title, status) for each call."""
    entries = {}
    for update in updates:
        if key := update.get("messageId"):
            entry = entries.setdefault(key, [update["sessionUpdate"].partition("_")[0], ""])
            entry[1] += update["content"]["text"]
        elif update["sessionUpdate"] == "tool_call":
            assert update["toolCallId"] not in entries
            entries[update["toolCallId"]] = [update["title"], update["status"]]
        else:
            entries[update["toolCallId"]][1] = update["status"]
    ids = [key for key, _ in groupby(update.get("messageId") for update in updates) if key]
    assert len(ids) == len(set(ids)), "a message was interrupted by another"
    return [tuple(entry) for entry in entries.values()]


class Editor:
    def __init__(self, who, *args, command=WISP):
        need_acp()
        self.project, self.received, self.session = who.project, [], None
        self.process = launch(who, "acp", *args, command=command, stdin=subprocess.PIPE)
        self._ids, self._methods, self._lines, self._taken = count(1), {}, SimpleQueue(), set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)

    def write(self, data):
        self.process.stdin.buffer.write(data)
        self.process.stdin.buffer.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def expect(self, wanted):
        """The first message that `wanted` accepts, and that has not been returned before."""
        index = 0
        while True:
            if index == len(self.received):
                self.received.append(json.loads(self._lines.get(timeout=PATIENCE)))
                check_message(self.received[-1], self._methods)
            if index not in self._taken and wanted(self.received[index]):
                self._taken.add(index)
                return self.received[index]
            index += 1

    def request(self, method, **params):
        self._methods[request_id := next(self._ids)] = method
        self.send(id=request_id, method=method, params=params)
        return request_id

    def result(self, request_id):
        """Or the error."""
        answer = self.expect(lambda message: "method" not in message and message["id"] == request_id)
        return answer.get("result", answer.get("error"))

    def call(self, method, **params):
        return self.result(self.request(method, **params))

    def new(self, cwd=None):
        self.session = self.call("session/new", cwd=str(cwd or self.project), mcpServers=[])["sessionId"]
        return self

    def load(self, session, cwd=None):
        self.session = session
        return self.call("session/load", sessionId=session, cwd=str(cwd or self.project), mcpServers=[])

    def begin(self, *blocks):
        prompt = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks or ["go"]]
        return self.request("session/prompt", sessionId=self.session, prompt=prompt)

    def end(self, request_id):
        """A prompt's stop reason, or its error's message."""
        result = self.result(request_id)
        return result.get("stopReason") or result["message"]

    def prompt(self, *blocks):
        return self.end(self.begin(*blocks))

    def cancel(self):
        self.send(method="session/cancel", params={"sessionId": self.session})

    def asked(self, method="session/request_permission"):
        return self.expect(lambda message: message.get("method") == method)

    def choose(self, question, option):
        self.send(id=question["id"], result={"outcome": {"outcome": "selected", "optionId": option}})

    def sees(self, text):
        self.expect(lambda message: text in json.dumps(message.get("params", {}).get("update")))

    @property
    def updates(self):
        sent = [each["params"] for each in self.received if each.get("method") == "session/update"]
        return [each["update"] for each in sent if each["sessionId"] == self.session]

    @property
    def story(self):
        return story(self.updates)

    def close(self):
        """Close stdin, wait for the exit, and return stderr."""
        with suppress(OSError):
            self.process.stdin.close()
        self.process.wait(PATIENCE)
        self._reader.join()
        return self.process.stderr.read()
