"""The core stays small, and knows no provider's format."""

import re
import signal

import pytest

from tests.support.runtime import CHECKOUT, eventually

MAX_FILES = 35

# Loaded into the Runtime to note each file whose code runs. SIGUSR1 writes the list and starts a new one.
PROFILER = """
import os, signal, sys, threading
entered = set()

def note(frame, event, _):
    if event == "call":
        entered.add(frame.f_code.co_filename)

def report(*_):
    with open(os.environ["ENTERED"] + ".new", "w") as file:
        file.write("\\n".join(list(entered)))
    entered.clear()
    os.rename(file.name, os.environ["ENTERED"])

signal.signal(signal.SIGUSR1, report)
threading.setprofile(note)
sys.setprofile(note)
"""
PROVIDER_FIELDS = re.compile(
    r"""["'](tool_calls|tool_call_id|tool_choice|tool_use|function|image_url|file_data|reasoning(_\w+)?|choices"""
    r"""|finish_reason|extra_content|max_\w*tokens|(prompt|completion|input|output)_tokens|role)["']"""
)


@pytest.fixture
def profiled(prepare, tmp_path):
    """A Runtime, and a function that gives the files it has entered since the last call."""

    def entered():
        wisp.process.send_signal(signal.SIGUSR1)
        files = eventually(report.exists) and report.read_text().splitlines()
        report.unlink()
        return sorted(files)

    (tmp_path / "sitecustomize.py").write_text(PROFILER)
    report = tmp_path / "entered"
    wisp = prepare(env={"PYTHONPATH": f"{CHECKOUT}:{tmp_path}", "ENTERED": report}).start()
    return wisp, entered


def test_a_keyed_run_without_tools_enters_few_files(profiled):
    wisp, entered = profiled
    wisp.run()
    session = wisp.session()
    entered()
    assert wisp.run("hello", session, idempotencyKey="k")["status"] == "completed"
    files = [file for file in entered() if file.startswith(f"{CHECKOUT}/wisp/")]
    assert f"{CHECKOUT}/wisp/runs/turn.py" in files and len(files) <= MAX_FILES, "\n".join(files)


def test_jsonschema_is_not_loaded_until_a_request_is_wrong(profiled):
    wisp, entered = profiled
    assert (
        wisp.run("hello", idempotencyKey="k", confirmationMode="policy", wait=True)["status"] == "completed"
    )
    assert not [file for file in entered() if "/jsonschema/" in file]
    assert wisp.request("POST", "/v1/sessions", {"projectRoot": 7}).status == 400
    assert [file for file in entered() if "/jsonschema/" in file]


def test_nothing_above_the_channel_spells_a_providers_field():
    files = [file for package in ("runs", "tools") for file in (CHECKOUT / "wisp" / package).rglob("*.py")]
    assert files and not {
        file: found for file in files if (found := PROVIDER_FIELDS.findall(file.read_text()))
    }
