"""The methods that an editor calls.

A message is checked in the thread that reads it, and its work is done in a thread of its own. So Sessions
do not wait for each other, and a cancel always finds the prompts that were sent before it.
"""

import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from wisp import __version__
from wisp.acp import content, listing
from wisp.acp.prompt import Prompt, unfinished_runs
from wisp.acp.transcript import Transcript
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError
from wisp.failures import WispError
from wisp.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, NOT_FOUND, Peer, RpcError
from wisp.system.paths import resolved
from wisp.text.jsontext import Json

EXIT_TIMEOUT_SECONDS = 10
_INITIALIZED = {
    "protocolVersion": 1,  # whichever the editor asked for: if it cannot speak this one, it hangs up
    "agentInfo": {"name": "wisp", "title": "Wisp", "version": __version__},
    "agentCapabilities": {
        "loadSession": True,
        "sessionCapabilities": {"list": {}},
        "promptCapabilities": {"image": True, "embeddedContext": True},
    },
    "authMethods": [],
}
_METHODS = ("initialize", "session/new", "session/list", "session/load", "session/prompt", "session/cancel")
_NO_SERVERS = "wisp: the editor's MCP servers are not started. To use one: wisp connectors add"


@dataclass
class _Session:
    transcript: Transcript
    # Held by the prompt that uses the transcript.
    lock: threading.Lock = field(default_factory=threading.Lock)
    prompts: set[Prompt] = field(default_factory=set)

    def cancel(self) -> None:
        for prompt in self.prompts.copy():
            prompt.cancel()


class Agent:
    def __init__(
        self, connect: Callable[[], Client], ensure_running: Callable[[], None], editor: Peer
    ) -> None:
        """Only a new request from the editor calls `ensure_running`.

        A Runtime that goes away in the middle of one was stopped on purpose, or belongs to a supervisor that
        is about to start it again.
        """
        self._connect = connect
        self._ensure_running = ensure_running
        self._editor = editor
        self._sessions: dict[str, _Session] = {}

    def serve(self) -> None:
        """Answer the editor until it hangs up, and then cancel what it has left running."""
        workers: list[threading.Thread] = []
        try:
            for message in self._editor.incoming():
                try:
                    work = self._accept(message)
                except RpcError as error:
                    if "id" in message:
                        self._editor.fail(message["id"], error)
                    continue
                if "id" in message:
                    worker = threading.Thread(target=self._answer, args=(message["id"], work), daemon=True)
                    worker.start()
                    workers = [worker, *filter(threading.Thread.is_alive, workers)]
        finally:
            for session in self._sessions.copy().values():
                session.cancel()
            deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
            for worker in workers:
                worker.join(deadline - time.monotonic())

    def _accept(self, message: Json) -> Callable[[], Json]:
        """Check a message, and return the work that gives its result."""
        method, params = message["method"], message.get("params")
        match params:
            case {"mcpServers": [_, *_]}:
                print(_NO_SERVERS, file=sys.stderr, flush=True)
        match method, params:
            case "initialize", {"protocolVersion": int()}:
                return lambda: _INITIALIZED
            case "session/new", {"cwd": str(cwd)}:
                return partial(self._new, cwd)
            case "session/list", dict() | None:
                cwd_filter, cursor = map((params or {}).get, ("cwd", "cursor"))
                if isinstance(cwd_filter, str | None) and isinstance(cursor, str | None):
                    return partial(self._list, cwd_filter, cursor)
            case "session/load", {"sessionId": str(session_id), "cwd": str(cwd)}:
                return partial(self._load, session_id, cwd)
            case "session/prompt", {"sessionId": str(session_id), "prompt": list(parts)}:
                session = self._session(session_id)
                blocks = [content.input_block(block, session.transcript.cwd) for block in parts]
                prompt = Prompt(self._connect(), session.transcript, blocks)
                session.prompts.add(prompt)
                return partial(self._prompt, session, prompt)
            case "session/cancel", {"sessionId": str(session_id)}:
                self._session(session_id).cancel()
                return dict
        if method in _METHODS:
            raise RpcError(INVALID_PARAMS, f"A parameter of {method} is missing, or has the wrong type.")
        raise RpcError(METHOD_NOT_FOUND, f"Wisp has these methods only: {', '.join(_METHODS)}.")

    def _answer(self, request_id: object, work: Callable[[], Json]) -> None:
        try:
            self._editor.respond(request_id, work())
        except RpcError as error:
            self._editor.fail(request_id, error)
        except WispError as error:
            status = error.status if isinstance(error, ApiError) else 0
            code = {400: INVALID_PARAMS, 404: NOT_FOUND}.get(status, INTERNAL_ERROR)
            self._editor.fail(request_id, RpcError(code, str(error)))
        except Exception as error:  # or the editor would wait for ever; its text could quote the conversation
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            self._editor.fail(request_id, RpcError(INTERNAL_ERROR, f"`wisp acp` could not go on: {cause}"))

    def _session(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise RpcError(NOT_FOUND, "That Session is not open here: load it, or start a new one.")
        return self._sessions[session_id]

    def _new(self, cwd: str) -> Json:
        self._ensure_running()
        client = self._connect()
        body = {"projectRoot": cwd, "origin": "cli", "externalKey": f"{listing.KEY_PREFIX}{uuid.uuid4()}"}
        session_id = client.call_patiently("POST", "/v1/sessions", body)["id"]
        self._sessions[session_id] = _Session(Transcript(self._editor, session_id, cwd))
        return {"sessionId": session_id}

    def _list(self, cwd: str | None, cursor: str | None) -> Json:
        self._ensure_running()
        return listing.page(self._connect(), cwd, cursor)

    def _load(self, session_id: str, cwd: str) -> Json:
        self._ensure_running()
        client = self._connect()
        root = client.call_patiently("GET", f"/v1/sessions/{quote_segment(session_id)}")["projectRoot"]
        if root != resolved(cwd):
            raise RpcError(INVALID_PARAMS, f"That Session works in {root}: open that folder to load it.")
        transcript = Transcript(self._editor, session_id, cwd)
        session = self._sessions.setdefault(session_id, _Session(transcript))
        session.cancel()  # an editor that loads a Session again has dropped its view of any turn
        with session.lock:
            session.transcript = transcript
            is_busy = unfinished_runs(client, session_id)
            transcript.catch_up(client)
            if is_busy:
                transcript.notice("This turn has not ended. Your next message picks it up first.")
            else:
                transcript.abandon_calls()
        return {}

    def _prompt(self, session: _Session, prompt: Prompt) -> Json:
        try:
            with session.lock:
                self._ensure_running()
                return {"stopReason": prompt.run()}
        finally:
            session.prompts.discard(prompt)
