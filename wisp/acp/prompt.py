"""One prompt, from the editor's request to its stop reason.

One thread does the work. The Run's events, the person's answers and a cancel come from other threads, and
reach it in order through one inbox.
"""

import threading
from queue import SimpleQueue
from typing import Any

from wisp.acp import content
from wisp.acp.transcript import Transcript
from wisp.client.api import Client
from wisp.client.errors import ApiError, Unreachable
from wisp.client.turn import Turn
from wisp.failures import WispError
from wisp.jsonrpc import INTERNAL_ERROR, RpcError
from wisp.records.keys import random_key
from wisp.text.jsontext import Json
from wisp.text.run_warnings import describe_warning

_GONE = "The Runtime stopped, and has not come back. Send your message again, or see `wisp status`."
_CANNOT_ASK = (
    "A call was refused, because this Runtime may not ask you. To change that, run"
    """ `wisp config set confirmationModes '["policy", "interactive"]' && wisp restart`."""
)
# The Runtime's own messages for these speak of keys, which an editor's user never sees.
_FAILURES = {
    "confirmation_timeout": "Nobody decided within confirmTimeoutMs, so the call did not run. Ask again.",
    "shutdown": "The Runtime kept stopping before the turn had ended. Its log may say why.",
}


class Prompt:
    def __init__(self, client: Client, transcript: Transcript, blocks: list[Json]) -> None:
        self._client = client
        self._cancelled = threading.Event()
        self._transcript = transcript
        self._editor = transcript.editor
        self._session = f"/v1/sessions/{transcript.session_id}"
        self._request = {"input": blocks, "idempotencyKey": random_key()}
        self._may_ask = True
        self._inbox = SimpleQueue[tuple[str, Any]]()
        self._questions: dict[str, int] = {}  # the open permission request's id, by its confirmation's

    def cancel(self) -> None:
        """Safe from any thread, and at any time."""
        self._cancelled.set()
        self._client.stop_waiting()
        self._inbox.put(("cancel", None))

    def run(self) -> str:
        """Returns the stop reason. After a cancel that must be `cancelled`, whatever else has happened."""
        try:
            outcome = self._take()
        except WispError as error:
            if self._cancelled.is_set():
                return "cancelled"
            if isinstance(error, Unreachable):
                raise Unreachable(_GONE) from None
            raise
        finally:
            self._withdraw_questions()
        self._transcript.reply.clear()  # after an error it stays, since history may yet have that reply
        return self._conclude(outcome) if outcome and not self._cancelled.is_set() else "cancelled"

    def _take(self) -> Any:
        """The outcome, or None if the turn was cancelled before its message was sent."""
        client = self._client
        # A killed editor leaves its Run behind, perhaps parked, and this message would queue behind that.
        for run_id in unfinished_runs(client, self._transcript.session_id):
            if not self._cancelled.is_set():
                self._follow(run_id)
        self._transcript.catch_up(client)
        if self._cancelled.is_set():
            return None
        turn = self._submit()
        while True:
            run_id = turn.receipt()["runId"]
            self._transcript.own_runs.add(run_id)
            outcome = self._follow(run_id)
            if self._cancelled.is_set() or not turn.continues_after(outcome):
                return outcome

    def _submit(self) -> Turn:
        path = f"{self._session}/runs"
        turn = Turn(self._client, path, self._request | {"confirmationMode": "interactive"})
        try:
            turn.receipt()
        except ApiError as error:
            if error.code != "confirmation_mode_not_allowed":
                raise
            self._may_ask = False
            return Turn(self._client, path, self._request)
        return turn

    def _follow(self, run_id: str) -> Any:
        """Show a Run until it ends, and return its outcome."""
        threading.Thread(target=self._read_events, args=(run_id,), daemon=True).start()
        transcript = self._transcript
        transcript.reply.reset()
        # History can be ahead of the events. The count of calls that have ended says which reply an event
        # belongs to, and so whether it has been shown already. After a gap the count is unknown.
        ended: int | None = 0
        while True:
            name, data = self._inbox.get()
            match name:
                case "run.started" if run_id not in transcript.own_runs:
                    transcript.catch_up(self._client)  # for its prompt
                case "text.delta" if ended is not None and (run_id, ended) not in transcript.replies:
                    transcript.reply.add(data["text"])
                case "reasoning.delta" if ended is not None and (run_id, ended) not in transcript.replies:
                    transcript.think(data["text"])
                case "text.reset":
                    transcript.end_thought()
                    transcript.reply.reset()
                case "gap":
                    ended = None
                case "tool_call.started":
                    transcript.catch_up(self._client)
                    if ended == transcript.results[run_id]:
                        transcript.mark_running(data["toolCallId"])
                case "tool_call":
                    ended = None if ended is None else ended + 1
                    transcript.catch_up(self._client)
                case "run.parked" | "confirmation.resolved":
                    self._ask_next(run_id)
                case "answer":
                    self._decide(run_id, *data)
                case "cancel":
                    self._client.call_patiently("POST", f"/v1/runs/{run_id}/cancel")
                case "error":
                    raise data
                case "run.completed" if ended == transcript.results[run_id]:
                    transcript.end_reply(run_id)  # without history, which a draining Runtime no longer serves
                    return data
                case "run.completed" | "run.failed" | "run.cancelled":
                    self._withdraw_questions()
                    transcript.catch_up(self._client)
                    if transcript.newest_run == run_id:  # history may have reached the next Run's calls
                        transcript.abandon_calls()
                    return data

    def _read_events(self, run_id: str) -> None:
        try:
            for _, name, data in self._client.events(run_id, ["reasoning"]):
                self._inbox.put((name, data))
        except Exception as error:
            self._inbox.put(("error", error))

    # Permission requests. A step's calls are put to the person one at a time.

    def _ask_next(self, run_id: str) -> None:
        # The event may be an old one, or someone may have answered with `wisp confirm`.
        waiting = self._client.call_patiently("GET", f"/v1/runs/{run_id}").get("confirmations", ())
        if waiting and waiting[0]["id"] in self._questions:
            return
        self._withdraw_questions()
        self._transcript.catch_up(self._client)
        if waiting and (shown := self._transcript.open_calls.get(waiting[0]["toolCallId"])):
            self._ask(waiting[0], shown)

    def _ask(self, confirmation: Json, shown: Json) -> None:
        tool, cwd = confirmation["toolName"], self._transcript.cwd
        # History has the arguments as the model wrote them. The confirmation has those that would run.
        shown |= content.describe_call(tool, confirmation["args"], cwd)
        if (preview := confirmation.get("preview")) and "locations" in shown:
            shown["content"] = content.previewed_changes(preview, shown["locations"][0]["path"])
        options = [
            {"optionId": "approve", "kind": "allow_once", "name": "Run this call"},
            {"optionId": "allow_project", "kind": "allow_always", "name": f"Always allow {tool} here"},
            {"optionId": "deny", "kind": "reject_once", "name": "Deny"},
        ]
        params = {
            "sessionId": self._transcript.session_id,
            "toolCall": shown | {"content": [*shown["content"], content.exact_call(confirmation, cwd)]},
            "options": [option for option in options if option["optionId"] in confirmation["decisions"]],
        }
        if not self._cancelled.is_set():
            self._questions[confirmation["id"]] = self._editor.request(
                "session/request_permission",
                params,
                lambda answer: self._inbox.put(("answer", (confirmation["id"], answer))),
            )

    def _decide(self, run_id: str, confirmation_id: str, answer: object) -> None:
        if not self._questions.pop(confirmation_id, None) or self._cancelled.is_set():
            return
        match answer:
            case {"outcome": {"outcome": "selected", "optionId": "approve" | "allow_project" as decision}}:
                pass
            case {"outcome": {"outcome": "cancelled"}}:
                self.cancel()
                return
            case _:  # which includes an error, and an option that was not offered
                decision = "deny"
        try:
            path = f"/v1/runs/{run_id}/confirmations/{confirmation_id}"
            self._client.call_patiently("POST", path, {"decision": decision, "wait": False})
        except ApiError as error:
            if error.status in (400, 403) and decision == "allow_project":  # the call still waits
                self._transcript.notice(str(error))
                self._ask_next(run_id)
            elif error.status != 410:  # it was settled elsewhere, and the events will say how
                raise

    def _withdraw_questions(self) -> None:
        while self._questions:
            self._editor.withdraw(self._questions.popitem()[1])

    def _conclude(self, outcome: Json) -> str:
        """Tell the person what the outcome warns of, and give the stop reason or raise the failure."""
        notice, codes = self._transcript.notice, {warning["code"] for warning in outcome["warnings"]}
        for warning in outcome["warnings"]:
            notice(describe_warning(warning))
        if not self._may_ask and any(call["decision"] == "ask" for call in outcome["toolCalls"]):
            notice(_CANNOT_ASK)
        match outcome:
            case {"failure": {"reason": "step_ceiling", "message": message}}:
                notice(f"{message} Send another message to go on.")
                return "max_turn_requests"
            case {"failure": {"reason": reason, "message": message}}:
                advice = f"{message}\n`wisp doctor` checks the setup, and says how to fix each fault."
                raise RpcError(INTERNAL_ERROR, _FAILURES.get(reason, advice))
            case {"status": "cancelled"}:
                return "cancelled"
            # `refusal` tells the editor that the prompt has been dropped from the conversation. Wisp drops
            # it only if the model gave no text and made no call.
            case {"output": {"text": ""}, "toolCalls": []} if "answer_filtered" in codes:
                return "refusal"
            case _ if "answer_cut" in codes:
                return "max_tokens"
        return "end_turn"


def unfinished_runs(client: Client, session_id: str) -> list[str]:
    """Their ids, oldest first."""
    runs = client.call_patiently("GET", "/v1/runs", sessionId=session_id, limit=20)["runs"]
    return [run["runId"] for run in reversed(runs) if "output" not in run]
