"""The tables of a Run's states and of a call's."""

import itertools

import pytest

from wisp.records.calls import Call, CallState, Wait
from wisp.records.runs import Run, Status
from wisp.runs import calls
from wisp.runs.lifecycle import move

ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        *itertools.product(ENDED, Status),
        (None, Status.COMPLETED),
        (Status.QUEUED, Status.COMPLETED),
        (Status.RUNNING, Status.QUEUED),
    ],
)
def test_an_ended_run_stays_ended_and_only_a_running_one_completes(before, after):
    with pytest.raises(ValueError, match="cannot go"):
        move(Run("run", "ses", "run", 0, status=before), after)


@pytest.mark.parametrize("state", [CallState.STARTED, CallState.DONE, CallState.VOID])
def test_no_moves_lead_a_call_that_may_have_acted_or_never_will_to_start(state):
    reached, frontier = set(), calls.MOVES[state]
    while frontier - reached:
        reached |= frontier
        frontier = set().union(*(calls.MOVES[each] for each in frontier))
    assert CallState.STARTED not in reached


@pytest.mark.parametrize("state", [CallState.STARTED, CallState.VOID])
def test_a_call_that_has_left_its_wait_holds_nothing_of_the_conversation(state):
    wait = Wait("person", "cfm_1", "deny", note="zanzibar")
    call = Call(
        "t", 0, 0, "r", "c", CallState.READY, wait=wait, name="zanzibar", arguments='{"a": "zanzibar"}'
    )
    assert "zanzibar" not in repr(calls.move(call, state))
