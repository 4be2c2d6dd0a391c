"""One Service Token at every cap at once, and 10,000 Runs that wait on a caller's tool.

Usage: crowd.py [PHASE...]   It measures this checkout, with the Python that runs it. Linux only.

Each row is a line of JSON. The phase `capped` repeats `caps` where the Runtime may map only 300 MiB for data.
"""

import argparse
import json
import os
import resource
import socket
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from statistics import median

import harness
import mock_model
from harness import milliseconds, report, status_field

CHECKOUT = Path(__file__).resolve().parents[2]
MIB = 2**20
OWNER = uuid.uuid4().hex
TOOLS = [{"name": "ask", "description": "Ask.", "inputSchema": {"type": "object"}, "trusted": True}]
CALL = {
    "index": 0,
    "id": "call_0",
    "type": "function",
    "function": {"name": "caller__ask", "arguments": "{}"},
}
ASK = mock_model.stream_reply(
    mock_model.event({"role": "assistant", "tool_calls": [CALL]}), mock_model.event({}, "tool_calls")
)


def serve_model(port):
    """The instant model, except that it calls a caller's tool, and never answers the message "!hang"."""
    usual = mock_model.answer

    def answer(method, path, body):
        if b"!hang" in body:
            return b""
        return ASK if b"caller__ask" in body else usual(method, path, body)

    mock_model.answer = answer
    mock_model.asyncio.run(mock_model.main(port))


class Caller:
    """One token, with one keep-alive connection, and as many held ones as it opens."""

    def __init__(self, runtime, secret):
        self.runtime, self.secret = runtime, secret
        self.connection = runtime.held.enter_context(closing(HTTPConnection("127.0.0.1", runtime.port, 60)))

    def send(self, method, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self.connection.request(method, path, data, {"Authorization": f"Bearer {self.secret}"})
        reply = self.connection.getresponse()
        return reply.status, json.loads(reply.read() or "{}")

    def call(self, method, path, body=None):
        status, answer = self.send(method, path, body)
        assert status < 300, answer
        return answer

    def message(self, text, **fields):
        return {"session": {"projectRoot": self.runtime.project}, "input": text, **fields}

    def run(self):
        assert self.call("POST", "/v1/runs", self.message("Say hello."))["output"]["text"] == mock_model.TEXT

    def open(self, method, path, *fields):
        """Send a head on a connection of its own, which reads slowly."""
        held = self.runtime.held.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        held.settimeout(60)
        held.connect(("127.0.0.1", self.runtime.port))
        lines = (
            f"{method} {path} HTTP/1.1",
            "Host: localhost",
            f"Authorization: Bearer {self.secret}",
            *fields,
        )
        held.sendall("".join(f"{line}\r\n" for line in (*lines, "")).encode())
        return held

    def hold(self, path):
        """Begin a GET, and read no more than its status."""
        return int(self.open("GET", path).recv(12).split()[1])

    def hold_upload(self, size):
        """Send all but the last byte of a body, if the Runtime has room for it."""
        held = self.open("POST", "/v1/runs", f"Content-Length: {size}", "Expect: 100-continue")
        if (status := int(held.recv(12).split()[1])) == 100:
            held.sendall(b" " * (size - 1))
        return status


class Runtime:
    def __init__(self, folder, port, pid, held):
        self.folder, self.port, self.pid, self.held = folder, port, pid, held
        self.project = str(folder / "project")
        self.owner = Caller(self, OWNER)

    def token(self, name):
        fields = {"name": name, "scopes": ["run", "files"], "projects": [self.project]}
        return Caller(self, self.owner.call("POST", "/v1/tokens", fields)["token"])

    def revoke(self, name):
        return milliseconds(lambda: self.owner.call("DELETE", f"/v1/tokens/{name}"))

    def mib(self, field):
        return status_field(self.pid, field) / 1024


@contextmanager
def runtime(model_port, wrapper=()):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as held:
        folder, port = Path(scratch), harness.free_port()
        (folder / "project").mkdir()
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(CHECKOUT),
            "HOME": scratch,
            "WISP_AGENT_TOKEN": OWNER,
            "WISP_PORT": str(port),
            "WISP_PROXY_URL": f"http://127.0.0.1:{model_port}/v1",
            "WISP_CONTEXT_WINDOW_TOKENS": str(10**8),
            "WISP_LOG_LEVEL": "error",
        }
        command = [*wrapper, sys.executable, "-m", "wisp", "serve"]
        with harness.listening(command, port, env=env, cwd=folder, stdout=sys.stderr) as pid:
            yield Runtime(folder, port, pid, held)


def medians(actions, times):
    """Each action returns its milliseconds. They take turns, so the machine's load falls on all alike."""
    rounds = [[action() for action in actions] for _ in range(times)]
    return [median(column) for column in zip(*rounds, strict=True)]


def revoke_a_spare(wisp):
    wisp.token("spare")
    return wisp.revoke("spare")


def until_refused(attempt):
    """How many attempts were taken before the first 429."""
    taken = 0
    while (status := attempt()) != 429:
        assert status < 300, status
        taken += 1
    return taken


def fill(wisp, greedy):
    """Take the token to each of its caps, and say how much it then holds."""
    history = greedy.call("POST", "/v1/runs", greedy.message("word " * MIB))["sessionId"]
    (wisp.folder / "project/large").write_bytes(os.urandom(16 * MIB))
    fork, hang = {"forkOf": {"sessionId": history}}, greedy.message("!hang", wait=False)
    held = {"forks": until_refused(lambda: greedy.send("POST", "/v1/sessions", fork)[0])}

    # Its bytes cost the most as one message that is with the model. Cancelling that frees them for the rest.
    large = greedy.call("POST", "/v1/runs", greedy.message("word " * (6 * MIB) + "!hang", wait=False))
    watched = greedy.call("POST", "/v1/runs", hang)["runId"]
    until_refused(lambda: greedy.send("POST", "/v1/runs", hang)[0])
    assert greedy.call("POST", f"/v1/runs/{large['runId']}/cancel")["runIds"]
    assert until_refused(lambda: greedy.send("POST", "/v1/runs", hang)[0]) == 1

    held["histories"] = int(greedy.hold(f"/v1/sessions/{history}/history") == 200)
    held["uploads"] = [greedy.hold_upload(15 * MIB) for _ in range(30)].count(100)
    held["downloads"] = [greedy.hold(f"/v1/sessions/{history}/files/large") for _ in range(30)].count(200)
    held["streams"] = until_refused(lambda: greedy.hold(f"/v1/runs/{watched}/events"))
    return held


def caps(model_port, phase="caps", wrapper=()):
    def compare(figure, idle, crowded):
        report(phase=phase, figure=figure, idle_ms=idle, crowded_ms=crowded, ratio=crowded / idle)

    with runtime(model_port, wrapper) as quiet, runtime(model_port, wrapper) as wisp:
        runs = [partial(milliseconds, each.token("other").run) for each in (quiet, wisp)]
        medians(runs, 20)  # to warm up
        report(phase=phase, **fill(wisp, wisp.token("greedy")))
        compare("another's Run", *medians(runs, 100))
        idle, crowded = medians([partial(revoke_a_spare, each) for each in (quiet, wisp)], 30)
        compare("revoking another", idle, crowded)
        compare("revoking that token", idle, wisp.revoke("greedy"))
        report(phase=phase, figure="the Run that meets the end of its backlog", ms=runs[1]())
        while wisp.owner.call("GET", "/v1/runs?status=queued&limit=1")["runs"]:
            time.sleep(0.01)
        report(phase=phase, figure="peak memory", mib=wisp.mib("VmHWM"))


def capped(model_port):
    # This limit counts each thread's whole stack, used or not, so those are made smaller too.
    caps(model_port, "capped", ["prlimit", f"--data={300 * MIB}", f"--stack={MIB}"])


def skills(model_port):
    """200 listings at once of a Project's 300 skills, while a Run goes on in another Project."""
    with runtime(model_port) as wisp:
        for number in range(300):
            (folder := wisp.folder / f"many/.agents/skills/skill-{number}").mkdir(parents=True)
            (folder / "SKILL.md").write_text(f"---\ndescription: A skill.\n---\n{'A line of it. ' * 500}")
        root = str(wisp.folder / "many")
        fields = {"name": "lister", "scopes": ["run"], "projects": [root]}
        lister = Caller(wisp, wisp.owner.call("POST", "/v1/tokens", fields)["token"])
        idle = median(milliseconds(wisp.owner.run) for _ in range(30))
        replies = [HTTPResponse(lister.open("GET", f"/v1/skills?projectRoot={root}")) for _ in range(200)]
        crowded = [milliseconds(wisp.owner.run) for _ in range(5)]
        replies[0].begin()
        assert json.load(replies[0])["skills"]
        report(phase="skills", idle_ms=idle, crowded_ms=median(crowded), worst_ms=max(crowded))


def waiting(model_port):
    def park(count):
        caller = Caller(wisp, OWNER)
        for _ in range(count):
            assert caller.call("POST", "/v1/runs", caller.message("Ask.", tools=TOOLS))["calls"]

    with runtime(model_port) as wisp, ThreadPoolExecutor(8) as pool:
        park(1)
        before = wisp.mib("VmRSS")
        list(pool.map(park, [1250] * 8))
        report(phase="waiting", runs=10_000, added_mib=wisp.mib("VmRSS") - before)


PHASES = {phase.__name__: phase for phase in (caps, capped, skills, waiting)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phases", nargs="*", metavar="PHASE", help=", ".join(PHASES))
    parser.add_argument("--model", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.model:
        serve_model(arguments.model)
        return
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    port = harness.free_port()
    with harness.listening([sys.executable, __file__, "--model", str(port)], port):
        for name in arguments.phases or PHASES:
            PHASES[name](port)


if __name__ == "__main__":
    main()
