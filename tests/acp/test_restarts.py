"""A Runtime that goes away in the middle of a prompt, or that may not ask."""

import io
import signal
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.cli.conftest import Relay
from tests.support.document import check_request
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import TOKEN, eventually

MODES = ["policy", "interactive"]
WRITE = call("fs_write", path="a.txt", content="new")


def test_a_turn_rides_out_restarts_with_nothing_lost_or_repeated(start, proxy, open_editor):
    editor = open_editor(wisp := start(confirmationModes=MODES)).new()
    proxy.script(WRITE)
    asleep = open_editor(wisp).new()  # its Run will end, and lose its events, before it looks again
    missed, _ = asleep.begin(), asleep.asked()
    asleep.process.send_signal(signal.SIGSTOP)
    [parked] = wisp.get("/v1/runs")["runs"]
    first = calls(("fs_write", {"path": "a.txt", "content": "new"}), text="Writing.")
    proxy.script(first, Hold(first="It is "), "Not written.", Hold(first="It is wri", then="tten."))
    last = proxy.steps[-1]
    prompt, question = editor.begin(), editor.asked()

    wisp.stop()  # while it is parked; the answer finds no Runtime
    editor.choose(question, "approve")
    wisp.start()
    editor.sees("It is ")
    wisp.post(
        f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}", {"decision": "deny"}
    )
    wisp.kill()  # while the model writes
    wisp.start()
    editor.sees('"wri"')
    last.release()

    assert editor.end(prompt) == "end_turn"
    assert editor.story == [
        ("agent", "Writing."),
        ("fs_write: a.txt", "completed"),
        ("agent", "It is written."),
    ]
    assert [role for role, _ in wisp.history(editor.session)] == ["user", "assistant", "tool", "assistant"]
    assert len(wisp.get("/v1/audit")["entries"]) == 2
    assert sum(each.get("method") == "session/request_permission" for each in editor.received) == 1

    asleep.process.send_signal(signal.SIGCONT)
    assert asleep.end(missed) == "end_turn"
    assert asleep.story == [("fs_write: a.txt", "failed"), ("agent", "Not written.")]


class LossyRelay(Relay):
    """The first time that it sees a POST, it passes it on and loses the response."""

    def do_POST(self):
        if self.path not in [path for method, path, _ in self.server.requests if method == "POST"]:
            self.wfile = io.BytesIO()
        self.relay()


def test_a_lost_response_repeats_no_session_message_or_call(shared, open_editor, project):
    wisp, proxy = shared
    with ThreadingHTTPServer(("127.0.0.1", 0), LossyRelay) as relay:
        relay.runtime, relay.requests = ("127.0.0.1", urlsplit(wisp.url).port), []
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        editor = open_editor(wisp, "--url", url, "--token", TOKEN).new(project)
        proxy.script(WRITE)
        prompt = editor.begin()
        editor.choose(editor.asked(), "approve")
        assert editor.end(prompt) == "end_turn"
        relay.shutdown()
    assert editor.story == [("fs_write: a.txt", "completed"), ("agent", "ok")]
    assert len(wisp.get("/v1/sessions")["sessions"]) == len(wisp.get("/v1/runs")["runs"]) == 1
    assert sum(method == "POST" for method, *_ in relay.requests) == 6
    for request in relay.requests:
        check_request(*request)


def test_an_answer_that_ends_during_a_drain_ends_the_prompt(wisp, proxy, open_editor):
    editor = open_editor(wisp).new()
    proxy.script(hold := Hold(first="Just ", then="in time."))
    prompt = editor.begin()
    editor.sees("Just ")
    wisp.process.terminate()
    eventually(lambda: "runtime.draining" in wisp.log)
    hold.release()
    assert editor.end(prompt) == "end_turn" and editor.story == [("agent", "Just in time.")]


def test_a_runtime_that_stays_away_fails_the_prompt_and_a_cancel_does_not_wait_for_it(
    start, proxy, open_editor
):
    wisp = start()
    hurried = (
        "import wisp.cli as c, wisp.client as w; w.Client.__init__.__kwdefaults__['patience'] = 0; c.main()"
    )
    failing = open_editor(wisp, command=[sys.executable, "-c", hurried]).new()
    cancelling = open_editor(wisp).new()
    proxy.default = Hold()
    prompts = failing.begin(), cancelling.begin()
    proxy.wait_for_requests(2)
    wisp.kill()
    assert "has not come back" in failing.end(prompts[0])
    cancelling.cancel()
    assert cancelling.end(prompts[1]) == "cancelled"
    assert wisp.cli("status").returncode == 4


def test_a_runtime_that_may_not_ask_still_answers_and_the_fix_is_shown(wisp, proxy, open_editor):
    editor = open_editor(wisp).new()
    proxy.script("Hello.", WRITE, "A draft.")
    assert editor.prompt() == editor.prompt() == "end_turn"
    assert editor.story[:3] == [("agent", "Hello."), ("fs_write: a.txt", "failed"), ("agent", "A draft.")]
    assert "wisp config set confirmationModes" in editor.story[3][1]


def test_a_runtime_that_is_named_by_its_address_is_never_started(user, open_editor, proxy):
    editor = open_editor(user, "--url", proxy.url.removesuffix("/v1"), "--token", "t")
    proxy.close()
    assert "no Runtime answered" in editor.call("session/new", cwd=str(user.project))["message"]
    assert not user.home.exists()
