import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.proxy import call, error
from tests.support.runtime import CHECKOUT, WISP

EXAMPLE = CHECKOUT / "docs" / "incident-bot"
README = (EXAMPLE / "README.md").read_text()
DRAFT = "Latency has recovered.\n\nDraft for #ops: Checkout is back to normal."


def test_the_commands_in_the_readme_give_a_draft_and_post_only_what_is_approved(start, proxy, tmp_path):
    wisp = start(confirmationModes=["policy", "interactive"])
    (programs := tmp_path / "bin").mkdir()
    (programs / "python3").symlink_to(sys.executable)
    (programs / "wisp").write_text(f'#!/bin/sh\nexec {shlex.join(WISP)} "$@"\n')
    (programs / "wisp").chmod(0o755)
    proxy.script(
        call("skill_load", name="triage"),
        call("mcp__chatstore__read_thread", thread="4711"),
        call("fs_write", path="notes/4711.md", content="Cause: the 10:40 deploy.\n"),
        call("mcp__chatstore__post_message", thread="4711", text="Checkout is back to normal."),
        DRAFT,
        call("mcp__chatstore__post_message", thread="4711", text="Resolved."),
        "Posted.",
    )

    commands = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL))
    env = wisp.env | {"HOME": str(tmp_path), "PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", commands], cwd=CHECKOUT, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert (done.stdout.count(DRAFT), len(proxy.requests)) == (2, 7)
    assert "  text:\n  | Resolved.\n" in done.stdout and "\nPosted.\n" in done.stdout
    assert "Cause: the 10:40 deploy." in done.stdout
    audit_row = re.compile(r"Z +(\w+) +(ok|error) +\d+ms +(.+)")
    assert audit_row.findall(done.stdout) == audit_row.findall(README) != []
    before, after = (
        json.loads((at / "chat.json").read_text()) for at in (EXAMPLE, tmp_path / "incident-bot")
    )
    assert after == {"4711": [*before["4711"], {"author": "on-call", "text": "Resolved."}]}

    assert "Incident desk" in proxy.messages[0]["content"]
    assert "Read the incident's thread" in proxy.results[0]
    thread = json.loads(re.search(r"\{.*\}", proxy.results[1])[0])
    assert [message["fromMe"] for message in thread["messages"]] == [False, True, False]


def adapter(wisp, alert):
    command = [sys.executable, EXAMPLE / "adapter.py"]
    return subprocess.run(command, input=alert, env=wisp.env, capture_output=True, text=True)


def test_the_adapter_reports_a_failed_run_and_can_then_be_run_again(wisp, proxy):
    proxy.script(error(402), DRAFT)
    alert = (EXAMPLE / "alert.json").read_text()
    bot = wisp.holder("bot", "run", projects=[str(EXAMPLE / "project")])
    failed, again = adapter(bot, alert), adapter(bot, alert)
    assert (failed.returncode, failed.stdout, "quota" in failed.stderr) == (1, "", True)
    assert (again.returncode, again.stdout) == (0, DRAFT + "\n")


@pytest.mark.parametrize(
    ("alert", "words"),
    [("[", "must be JSON"), ('{"incident": 1, "event": "e", "text": "t"}', "Token")],
)
def test_the_adapter_names_what_is_missing(reused, alert, words):
    done = adapter(reused.seen_with("wisp_any"), alert)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)
