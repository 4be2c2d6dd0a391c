"""What the editor has been shown of a Session.

The Session's history is the record, and `catch_up` shows each of its messages once. That serves a load, a
live Run and a Run that was cut off alike. Streamed text is only a preview of the next stored reply: when that
reply turns up in history, the editor is sent whatever it still lacks of it.
"""

import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from wisp.acp import content
from wisp.client.api import Client
from wisp.jsonrpc import Peer
from wisp.text.jsontext import Json

BROKE_OFF = "\n\n*That answer broke off.*\n\n"
_THOUGHT = "agent_thought_chunk"


class ReplyText:
    """Sends the text of the reply that is under way.

    The protocol cannot take text back. So after a reset, nothing is sent while the next attempt repeats what
    has been shown. If it differs, the shown text is marked as broken off, and the attempt is sent whole.
    """

    def __init__(self, send: Callable[[str, str], None]) -> None:
        """`send` takes a message's id, and more of its text."""
        self._send = send
        self.clear()

    def clear(self) -> None:
        self._id = str(uuid.uuid4())
        self._pieces: list[str] = []  # of this attempt
        self._ahead = ""  # shown by an earlier attempt, and not yet repeated by this one

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if self._ahead.startswith(text):
            self._ahead = self._ahead[len(text) :]
        elif text.startswith(self._ahead):
            self._send(self._id, text[len(self._ahead) :])
            self._ahead = ""
        else:
            self._start_over()

    def reset(self) -> None:
        self._pieces, self._ahead = [], "".join(self._pieces) + self._ahead

    def end(self, whole: str | None) -> None:
        """`whole` is the stored reply, or None if this attempt was streamed to its end."""
        if whole is not None:
            self.reset()
            self.add(whole)
        if self._ahead:
            self._start_over()
        self.clear()

    def _start_over(self) -> None:
        self._send(self._id, BROKE_OFF)
        text = "".join(self._pieces)
        self.clear()
        self.add(text)


class Transcript:
    def __init__(self, editor: Peer, session_id: str, cwd: str) -> None:
        self.editor = editor
        self.session_id = session_id
        self.cwd = cwd
        self.reply = ReplyText(self._send_text)
        self.open_calls: dict[str, Json] = {}  # those without a result, as shown, by their ids in history
        self.results = Counter[str]()  # how many have been shown, by Run
        # The replies that have been shown. Each is known by its Run, and the number of results before it.
        self.replies: set[tuple[str, int]] = set()
        self.own_runs: set[str] = set()  # the editor shows their prompts itself
        self.newest_run: str | None = None  # the Run of the last message that was read, and of any open call
        self._newest: str | None = None  # the id of the last message that was read
        self._thought: str | None = None  # the id of the thought that is under way

    def think(self, text: str) -> None:
        """More of the model's reasoning. History has none, so it is shown only as it streams."""
        self._thought = thought = self._thought or str(uuid.uuid4())
        self._send_text(thought, text, _THOUGHT)

    def end_thought(self) -> None:
        self._thought = None

    def catch_up(self, client: Client) -> None:
        """Show what history has gained."""
        for message in reversed(self._read_back(client)):
            run_id = message["runId"]
            self._newest, self.newest_run = message["id"], run_id
            if message["role"] == "tool":
                self.results[run_id] += 1
                self._end_call(message["toolCallId"], message["ok"], message["text"])
                continue
            self.abandon_calls()
            if message["role"] == "assistant":
                self.end_reply(run_id, message["text"])
                for call in message.get("toolCalls", ()):
                    self._begin_call(message["id"], call)
            elif run_id not in self.own_runs:
                self._send_text(message["id"], content.without_files(message["text"]), "user_message_chunk")

    def _read_back(self, client: Client) -> list[Any]:
        """The messages that have not been read yet, newest first."""
        path, limit = f"/v1/sessions/{self.session_id}/history", 8 if self._newest else 500
        messages: list[Any] = []
        cursor = None
        while True:
            page = client.call_patiently("GET", path, order="desc", limit=limit, cursor=cursor)
            for message in page["messages"]:
                if message["id"] == self._newest:
                    return messages
                messages.append(message)
            if not (cursor := page["nextCursor"]):
                return messages

    def end_reply(self, run_id: str, whole: str | None = None) -> None:
        if (place := (run_id, self.results[run_id])) not in self.replies:
            self.replies.add(place)
            self.reply.end(whole)

    def _begin_call(self, message_id: str, call: Json) -> None:
        shown = content.describe_call(call["name"], call["arguments"] or {}, self.cwd)
        # Some models number the calls of each reply afresh, and the editor needs ids that never repeat.
        shown["toolCallId"] = f"{message_id}:{call['id']}"
        self.open_calls[call["id"]] = shown
        self._update("tool_call", **shown, status="pending")

    def mark_running(self, call_id: str) -> None:
        if shown := self.open_calls.get(call_id):
            self._update("tool_call_update", toolCallId=shown["toolCallId"], status="in_progress")

    def _end_call(self, call_id: str, ok: bool, result: str) -> None:
        if shown := self.open_calls.pop(call_id, None):
            self._update(
                "tool_call_update",
                toolCallId=shown["toolCallId"],
                status="completed" if ok else "failed",
                content=[*(shown["content"] if ok else ()), content.code_block(result)],
            )

    def abandon_calls(self) -> None:
        """Call when the open calls' Run has ended. Any of them that had begun would have a result."""
        for call_id in [*self.open_calls]:
            self._end_call(call_id, False, "This call did not run.")

    def notice(self, text: str) -> None:
        """Wisp's own words, as a message apart from the model's."""
        self._send_text(str(uuid.uuid4()), f"\n\n**Wisp:** {text}\n\n")

    def _send_text(self, message_id: str, text: str, kind: str = "agent_message_chunk") -> None:
        self._update(kind, messageId=message_id, content={"type": "text", "text": text})

    def _update(self, kind: str, /, **fields: object) -> None:
        if kind != _THOUGHT:
            self.end_thought()
        update = {"sessionUpdate": kind, **fields}
        self.editor.notify("session/update", {"sessionId": self.session_id, "update": update})
