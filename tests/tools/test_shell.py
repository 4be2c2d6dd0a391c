"""The shell's output buffer, and its trial of the sandbox. Commands are run in tests/real/."""

import json
import os
import random
import re
import threading
from itertools import product
from types import SimpleNamespace

import anyio
import pytest

from tests.support.folders import plant
from tests.support.workspace import workspace_for
from wisp.failures import ToolError
from wisp.project.instructions import read_project
from wisp.records.rules import ProjectSettings
from wisp.tools.shell import sandbox, wording
from wisp.tools.shell import tool as shell
from wisp.tools.shell.capture import Capture

CONFIG = SimpleNamespace(bash_sandbox="required", wisp_home="/nonexistent", bash_timeout_ms=120_000)


@pytest.mark.parametrize("seed", range(20))
def test_output_is_whole_or_counts_exactly_what_it_cut_however_it_is_split(seed, tmp_path):
    chance = random.Random(seed)
    limit, text = chance.randint(110, 400), "".join(chance.choices("aé😀\n", k=chance.randrange(1500)))
    output, data = Capture(limit, str(tmp_path)), text.encode()
    while data:
        size = chance.randint(1, 90)
        output.add(data[:size])
        data = data[size:]
    if len(text) <= limit:
        assert output.sample == text
    else:
        shown = output.cut(limit, "advice")
        head, cut, tail = re.split(r"\n\[\.\.\. (\d+) characters cut \.\.\.\]\n\[advice\]\n", shown)
        assert text.startswith(head) and text.endswith(tail)
        assert len(head) + int(cut) + len(tail) == len(text) and len(shown) <= limit
    output.close()


@pytest.mark.anyio
async def test_the_description_is_short_and_follows_the_settings(monkeypatch):
    monkeypatch.setattr(sandbox, "probe", lambda _: "bwrap")
    subject, seen = shell.Shell(CONFIG), set()
    many = tuple(f"/opt/é{number}" for number in range(100))
    for choice in product((False, True), (False, True), ((), many), [()], (None, "/repo/.git")):
        tool = await subject.tool(ProjectSettings(*choice))
        assert (
            len(json.dumps([tool.name, tool.description, tool.parameters], ensure_ascii=False).encode()) < 900
        )
        seen.add(tool.description)
    assert len(seen) == 16


@pytest.mark.parametrize(
    ("said", "status", "program"),
    [
        ("bash: line 1: pytest: command not found", 0, "pytest"),
        ("/bin/sh: 1: node: not found", 2, "node"),
        ("/usr/bin/env: \u2018node\u2019: No such file or directory", 127, "node"),
        (
            "bash: line 1: .venv/bin/pytest: cannot execute: required file not found",
            127,
            "/p/.venv/bin/pytest",
        ),
        ("bash: line 1: /opt/x: No such file or directory", 127, "/opt/x"),
        ("bash: line 1: input.txt: No such file or directory", 1, None),
        ("bash: line 1: --yes: command not found", 127, None),
    ],
)
def test_a_missing_program_is_answered_with_the_owners_command(said, status, program):
    hint = wording.missing_program(f"{said}\n", status, "/p", os.path.expanduser("~/.wisp"))
    assert f"`wisp projects expose {program} --project /p`" in hint if program else hint is None


@pytest.mark.anyio
async def test_a_trial_that_breaks_down_costs_only_the_shell(monkeypatch):
    monkeypatch.setattr(sandbox, "probe", lambda _: 1 / 0)
    subject = shell.Shell(CONFIG)
    assert not await subject.probe() and "log has the diagnostics" in subject.error


@pytest.mark.anyio
async def test_a_cancel_does_not_wait_for_a_trial_that_hangs(monkeypatch):
    began, may_end, ended = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(sandbox, "probe", lambda _: (began.set(), may_end.wait(10), ended.set()))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(shell.Shell(CONFIG).probe)
        await anyio.to_thread.run_sync(began.wait)
        tasks.cancel_scope.cancel()
    assert not ended.is_set()
    may_end.set()


def test_a_sandbox_that_a_cancel_has_closed_is_not_prepared_afterwards(tmp_path):
    box = sandbox.Sandbox("bwrap", CONFIG)
    box.close()
    with pytest.raises(ToolError, match="cancelled"):
        box.prepare(workspace_for(read_project(plant(tmp_path, {}))))
