"""Continuing a turn that failed: what that needs, and what it adds to history."""

from wisp.failures import Reason, RunFailure
from wisp.records.clock import new_call_id
from wisp.records.messages import Content, Part, ToolCall
from wisp.records.runs import Run
from wisp.runs.calls import Calls
from wisp.store.history import History
from wisp.store.store import Store
from wisp.text.sanitize import frame


def has_message(store: Store, run: Run) -> bool:
    """Whether what a Run's turn was asked is still on disk. Retention may have erased it."""
    return store.inbox.preview(run.turn_id) is not None or bool(store.history.opening_message(run))


def reminder(history: History, run: Run) -> Content:
    """What the turn was asked, for when other turns have come since."""
    opening = history.opening_message(run)
    if opening is None:
        raise RunFailure(Reason.INTERNAL, "the turn's history has been erased")
    note = frame("note", "Your work on the owner's earlier message, which follows, was interrupted.")
    note += "\nFinish it now, and repeat no action that was already taken:"
    asked = [opening, *history.steers(run, opening)]
    parts: list[Part] = [note]
    for message in asked:
        parts += history.parts_of(run.session_id, message) or [message.text]
    text = "\n".join([note, *(message.text for message in asked)])
    return Content(text, parts if any(message.parts_bytes for message in asked) else ())


def repeat_calls_to_children(history: History, run: Run, calls: Calls) -> list[ToolCall]:
    """Begin a step with the calls whose children were cut off. Each meets its own child once more."""
    cut = [call for call in calls.step if call.is_for_a_child and call.handover and not call.handover.digest]
    if not cut:
        return []
    written = {call.id: call for call in history.latest_calls(run)}
    again = [written[call.id]._replace(id=new_call_id()) for call in cut]
    calls.plan(run, again, [None] * len(again))
    for old, new in zip(cut, calls.step, strict=True):
        calls.update(new._replace(handover=old.handover))
    return again
