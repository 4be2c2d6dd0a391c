"""`wisp mcp`, spoken to line by line. tests/real has the official client."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.command import finish, launch
from tests.support.proxy import Hold, call, error
from wisp.client import Client
from wisp.mcp.tasks import Tasks


class Agent:
    def __init__(self, wisp, cwd, *args):
        self.process = launch(wisp, "mcp", "--project", cwd, *args, stdin=subprocess.PIPE)

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def begin(self, name, **arguments):
        self.send(id=1, method="tools/call", params={"name": name, "arguments": arguments})

    def read(self):
        return json.loads(self.process.stdout.readline())

    def call(self, name, **arguments):
        """Whether it is an error, and its text."""
        self.begin(name, **arguments)
        result = self.read()["result"]
        return result["isError"], result["content"][0]["text"]


@pytest.fixture
def proxy(shared):
    return shared[1]


@pytest.fixture
def open_agent(reused, project):
    agents = []

    def open_agent(*args, wisp=reused):
        agents.append(Agent(wisp, project, *args))
        return agents[-1]

    yield open_agent
    for agent in agents:
        done = finish(agent.process)
        assert (done.returncode, done.stderr) == (0, "")


def tokens_of(wisp, project):
    return [each for each in wisp.get("/v1/tokens")["tokens"] if each["projects"] == [str(project)]]


def test_the_other_agent_has_the_reach_of_an_untrusted_token(open_agent, reused, proxy, project):
    agent, twin, owners = open_agent(), open_agent(), reused.run("private")
    twin.begin("result", runId=owners["runId"])  # so that both look for the token at once
    assert agent.call("result", runId=owners["runId"]) == (True, "There is no such Run.")
    assert "no such Run" in str(twin.read())

    proxy.script(call("fs_write", path="a", content="b"), "Tried.")
    assert agent.call("run", message="Write.")[1].endswith("failed or were refused: fs_write.")
    assert twin.call("run", message="Hello.") == (False, "ok")
    [token] = tokens_of(reused, project)
    assert (token["scopes"], token["trusted"]) == (["run"], False)
    assert all(each["tainted"] for each in reused.get("/v1/sessions", projectRoot=project)["sessions"])
    assert (reused.home / "mcp-tokens" / token["name"]).stat().st_mode & 0o077 == 0

    reused.request("DELETE", f"/v1/tokens/{token['name']}")
    assert agent.call("run", message="Again.")[0]
    assert tokens_of(reused, project) == []
    assert open_agent().call("run", message="Again.") == (False, "ok")


def test_a_thread_outlasts_the_server_and_a_lost_secret(open_agent, reused, proxy, project):
    open_agent().call("run", message="Remember this.", thread="t")
    [token] = tokens_of(reused, project)
    (reused.home / "mcp-tokens" / token["name"]).write_text("")
    open_agent().call("run", message="What was it?", thread="t")
    assert "Remember this." in str(proxy.messages)


def test_a_service_token_that_is_given_is_used(open_agent, reused, project):
    open_agent(wisp=reused.holder("given", "run", projects=[str(project)])).call("run", message="Hello.")
    assert [each["name"] for each in tokens_of(reused, project)] == ["given"]


def test_bad_calls_and_failed_tasks_are_errors(open_agent, proxy):
    agent = open_agent()
    for arguments in ({}, {"message": 1}, {"message": "a", "thread": 1}, {"message": "a", "project": "/"}):
        assert "do not fit" in agent.call("run", **arguments)[1]
    agent.begin("other")
    assert agent.read()["error"]["code"] == -32602
    assert proxy.requests == []
    proxy.script(error(402))
    is_error, text = agent.call("run", message="Hello.")
    assert is_error
    assert "quota_exhausted" in text


@pytest.mark.parametrize("how", ["a cancel", "a hang-up"])
def test_a_task_whose_id_nobody_has_is_cancelled(open_agent, reused, proxy, how):
    proxy.script(hold := Hold())
    (agent := open_agent()).begin("run", message="Slow.")
    hold.wait()
    if how == "a cancel":
        agent.send(method="notifications/cancelled", params={"requestId": 1})
    else:
        agent.process.stdin.close()
        agent.process.stdin = None
    assert reused.outcome(reused.get("/v1/runs")["runs"][0]["runId"])["status"] == "cancelled"


def test_a_task_whose_runtime_stays_away_can_be_collected_later(start, proxy, project):
    wisp = start()
    has_receipt = threading.Event()

    class Watched(Client):
        def call(self, method, *args, **options):
            if method == "GET":
                has_receipt.set()
            return super().call(method, *args, **options)

    tasks = Tasks(Watched(home=str(wisp.home), patience=0.5), str(project), wait_seconds=60)
    proxy.script(hold := Hold())
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(tasks.call, "run", {"message": "Slow."}, threading.Event())
        hold.wait()
        assert has_receipt.wait(30)
        wisp.kill()
        hold.release()
        told = sent.result()
    assert "do not send it again" in told["content"][0]["text"]

    wisp.start()
    collected = tasks.call("result", {"runId": told["structuredContent"]["runId"]}, threading.Event())
    assert collected["structuredContent"]["text"] == "ok"
