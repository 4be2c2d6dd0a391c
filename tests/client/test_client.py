"""`wisp.client` against a real Runtime."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import wait
from functools import partial
from typing import Annotated, Any, Literal

import pytest

from tests.support.command import finish, launch
from tests.support.proxy import Hold, call, calls, error
from tests.support.runtime import CHECKOUT, PATIENCE, eventually, in_background
from wisp.client import ApiError, Client, ClientError, NoAnswer, Unreachable, tool
from wisp.system import lock

# Its tool says that it has begun, and then waits for a line.
PROGRAM = '''
import sys
from wisp.client import Client, tool

@tool(trusted=True)
def pay() -> str:
    """Pay."""
    print("paying", flush=True)
    return sys.stdin.readline()

print(Client().run("Pay.", session="s", key=sys.argv[1], tools=[pay]).text)
'''


@pytest.fixture(scope="module")
def shared_settings():
    return {"confirmationModes": ["policy", "interactive"]}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("WISP_URL", "WISP_TOKEN", "WISP_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def proxy(shared):
    return shared[1]


@pytest.fixture
def client(reused, monkeypatch):
    monkeypatch.chdir(reused.project)
    return Client(home=str(reused.home))


class Gate:
    """A tool that waits to be released, and counts its calls."""

    def __init__(self):
        self.count, self.reached, self.released = 0, threading.Event(), threading.Event()
        self.tool = tool(trusted=True)(self.pay)

    def pay(self) -> str:
        """Pay."""
        self.count += 1
        self.reached.set()
        assert self.released.wait(PATIENCE)
        return "Paid."


def program(wisp, key):
    return launch(wisp, key, command=[sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE)


def test_the_manuals_example_runs_on_the_standard_library_alone(reused, proxy):
    _, example = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/adapters.md").read_text(), re.S)
    proxy.script(call("caller__create_event", title="Lunch", day="Friday"), "Booked.")
    done = finish(launch(reused, command=[sys.executable, "-S", "-c", example]))  # -S: no site-packages
    assert (done.stdout, done.stderr) == ("Booked.\n", "")
    assert "Friday now has 1 event." in proxy.results[0]


def test_a_function_is_described_by_its_annotations():
    @tool(trusted=False, read_only=True)
    def find(word: Annotated[str, "What for."], tags: list[int] | None, *, by: Literal["age"] = "age") -> Any:
        """Find notes."""
        return word

    assert find("it", None) == "it"
    assert find.declaration == {
        "name": "find",
        "description": "Find notes.",
        "trusted": False,
        "readOnly": True,
        "inputSchema": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "description": "What for."},
                "tags": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
                "by": {"enum": ["age"]},
            },
            "required": ["word", "tags"],
            "additionalProperties": False,
        },
    }


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(a: int): pass", "docstring"),
        ("def f(a): 'Do.'", "annotate a"),
        ("def f(a: list[bytes]): 'Do.'", "annotate a"),
        ("def f(*a: int): 'Do.'", "named argument"),
        ("async def f(): 'Do.'", "plain function"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_at_once(source, words):
    exec(source, names := {})
    with pytest.raises(TypeError, match=words):
        tool(trusted=True)(names["f"])


def test_each_call_of_a_step_gets_its_value_its_exception_or_word_that_it_was_too_large(client, proxy):
    @tool(trusted=True)
    def look(kind: str) -> Any:
        """Look."""
        return {"small": {"día": 1}, "large": "x" * 2**25}[kind]

    proxy.script(calls(*(("caller__look", {"kind": kind}) for kind in ("small", "other", "large"))), "Seen.")
    outcome = client.run("Look.", tools=[look])
    assert outcome.text == "Seen."
    assert [each["ok"] for each in outcome.document["toolCalls"]] == [True, False, False]
    for result, words in zip(proxy.results, ('{"día": 1}', "KeyError: 'other'", "The call ran"), strict=True):
        assert words in result


def test_a_run_that_failed_has_no_text_and_its_key_continues_the_turn(client, proxy):
    proxy.script(calls(("fs_list", {}), text="Half."), error(402), "Whole.")
    failed = client.run("Go.")
    with pytest.raises(NoAnswer) as raised:
        print(failed.text)
    assert (failed.status, raised.value.code) == ("failed", "quota_exhausted")
    assert client.run("Go.", key=failed.key).text == "Whole."
    with pytest.raises(ApiError) as conflict:
        client.run("Something else.", key=failed.key)
    assert conflict.value.code == "idempotency_conflict"


def test_a_run_that_asks_a_person_is_returned_and_goes_on_by_its_key(client, reused, proxy):
    (gate := Gate()).released.set()
    proxy.script(call("fs_write", path="a", content="b"), call("caller__pay"), "Done.")
    options = {"tools": [gate.tool], "confirmationMode": "interactive"}
    parked = client.run("Go.", **options)
    [confirmation] = parked.document["confirmations"]
    decided = reused.cli("confirm", parked.run_id, confirmation["id"], "approve")
    assert "which has yet to run its own tool pay" in decided.stdout
    assert "the caller's pay" in reused.cli("runs", "list").stdout
    listed = reused.cli("confirm")
    assert listed.stdout == ""
    assert "programs" in listed.stderr
    assert client.run("Go.", key=parked.key, **options).text == "Done."


def test_the_call_of_a_killed_process_is_reported_and_not_run_again(reused, proxy):
    holder = reused.holder("killed", "run", trusted=True)
    proxy.script(call("caller__pay"), "I will check.")
    first = program(holder, "k")
    assert first.stdout.readline() == "paying\n"
    first.kill()
    finish(first)
    assert finish(program(holder, "k")).stdout == "I will check.\n"
    assert "may have acted" in proxy.results[0]


@pytest.mark.parametrize("during", ["the model", "a tool"])
def test_ctrl_c_cancels_the_run(reused, proxy, during):
    proxy.script(hold := Hold(call("caller__pay")))
    running = program(reused, during)
    hold.wait()
    if during == "a tool":
        hold.release()
        assert running.stdout.readline() == "paying\n"
    running.send_signal(signal.SIGINT)
    running.wait(PATIENCE)
    assert running.communicate()[1].endswith("KeyboardInterrupt\n")
    assert reused.outcome(reused.get("/v1/runs")["runs"][0]["runId"])["status"] == "cancelled"


def test_a_repeat_and_a_steer_leave_a_running_call_to_the_thread_that_has_it(client, reused, proxy):
    gate = Gate()
    proxy.script(hold := Hold(call("fs_list")), call("caller__pay"), "Done.")

    def send(text, **options):
        return in_background(client.run, text, session="shared", tools=[gate.tool], **options)

    first = send("Pay.", key="twice")
    hold.wait()
    repeat = send("Pay.", key="twice")
    # Another process, whose tool would print if it were run.
    steering = PROGRAM.replace('session="s"', 'session="shared", whenBusy="steer"')
    steer = launch(reused, "steer", command=[sys.executable, "-c", steering])
    eventually(lambda: reused.get("/v1/runs", status="queued")["runs"])
    hold.release()
    assert gate.reached.wait(PATIENCE)
    assert not wait([first, repeat], 0.5).done  # time for either of the others to do harm
    gate.released.set()
    assert (first.result().text, repeat.result().text, finish(steer).stdout) == ("Done.", "Done.", "Done.\n")
    assert gate.count == 1
    assert "Paid." in proxy.results[-1]


def test_a_turn_rides_out_a_kill_during_its_tool_and_a_stop_during_the_model(start, proxy, project):
    wisp, gate = start(shutdownDrainTimeoutMs=0), Gate()
    proxy.script(call("caller__pay"), hold := Hold(), "Done.")
    running = in_background(Client(home=str(wisp.home)).run, "Pay.", project=project, tools=[gate.tool])
    assert gate.reached.wait(PATIENCE)
    wisp.kill()
    gate.released.set()
    wisp.start()  # on another port, and with another token in runtime.lock
    hold.wait()
    wisp.restart()
    outcome = running.result(PATIENCE)
    assert (outcome.text, gate.count) == ("Done.", 1)
    assert [role for role, _ in wisp.history(outcome.session_id)] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert "Paid." in proxy.results[0]


def test_a_steer_and_the_turn_that_it_joined_both_ride_out_a_kill(start, proxy, project):
    wisp = start()
    proxy.script(before := Hold(call("fs_list")), after := Hold(), "Both done.")
    send = partial(in_background, Client(home=str(wisp.home)).run, project=project, session="s")
    first = send("First.")
    before.wait()
    steer = send("Second.", whenBusy="steer")
    eventually(lambda: wisp.get("/v1/runs", status="queued")["runs"])
    before.release()
    after.wait()
    wisp.kill()
    wisp.start()
    outcome, joined = first.result(PATIENCE), steer.result(PATIENCE)
    assert (outcome.text, outcome.joined) == ("Both done.", None)
    assert (joined.text, joined.joined) == ("Both done.", outcome.run_id)
    assert len(proxy.requests) == 3


def test_no_token_goes_to_the_address_that_a_dead_runtime_left(reused, tmp_path):
    address = lock.address(str(reused.home))  # something listens there, but nothing holds this home
    (tmp_path / "runtime.lock").write_text(json.dumps(address))
    with pytest.raises(Unreachable, match="no Runtime is serving"):
        Client(home=str(tmp_path), patience=0.05).run("hello")


def test_an_empty_token_does_not_stand_for_the_owners(reused):
    with pytest.raises(ClientError, match="empty"):
        Client(token="", home=str(reused.home))
