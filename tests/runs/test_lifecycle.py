"""The table of a Run's states, and the key's fingerprint."""

import itertools
from dataclasses import fields, replace

import pytest

from wisp.records.callers import OWNER
from wisp.records.runs import Run, Status
from wisp.runs.executor import RunRequest
from wisp.runs.lifecycle import move

ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)
REQUEST = RunRequest(OWNER, "key", "ses_1", "hello", None, None, "big")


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


def test_every_field_but_the_caller_and_the_key_is_part_of_the_fingerprint():
    names = [field.name for field in fields(REQUEST)]
    same = [name for name in names if replace(REQUEST, **{name: "other"}).fingerprint == REQUEST.fingerprint]
    assert same == ["caller", "key"]
