"""Runs that call tools on MCP servers written by others. .ci/mcp-counterparts installs them."""

import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.counterparts import need
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import CHECKOUT, eventually, in_background

REAL = CHECKOUT / ".counterparts" / "mcp"
need((REAL / "stamp").exists(), "the MCP servers are not installed: run .ci/mcp-counterparts")

EVERYTHING = [str(REAL / "node/bin/node"), str(REAL / "npm/node_modules/.bin/mcp-server-everything")]


def connect(wisp, **fields):
    wisp.post("/v1/connectors", {"name": "real", "projects": [str(wisp.project)], **fields})
    wisp.rule("mcp__real__*", trustedOnly=False)  # a server's instructions taint the Session
    return wisp.everything("/v1/connectors/real/tools", "tools")


def use(wisp, proxy, *wanted):
    """Make these calls in one Run, and say which succeeded."""
    proxy.script(calls(*((f"mcp__real__{tool}", arguments) for tool, arguments in wanted)))
    outcome = wisp.run()
    assert (outcome["status"], outcome["warnings"]) == ("completed", [])
    return [made["ok"] for made in outcome["toolCalls"]]


@contextmanager
def running(argv, **options):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, text=True, **options) as server:
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def sdk_server(era, port=0):
    argv = [REAL / "sdk2/bin/python", "-I", CHECKOUT / "tests/support/mcp_sdk_server.py", era, str(port)]
    with running(argv, stdout=subprocess.PIPE) as server:
        server.port = int(server.stdout.readline())
        yield server


@contextmanager
def everything_over_http(port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([*EVERYTHING, "streamableHttp"], env={"PORT": str(port)}, stdout=subprocess.DEVNULL):
        eventually(listening)
        yield


@pytest.mark.parametrize("sdk", ["sdk1", "sdk2"])
def test_the_time_server_converts_a_time_and_reports_an_error(wisp, proxy, sdk):
    connect(wisp, command=str(REAL / sdk / "bin/mcp-server-time"))
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert use(wisp, proxy, ("convert_time", noon), ("get_current_time", {"timezone": "Mars/X"})) == [
        True,
        False,
    ]
    assert "T21:00:00+09:00" in proxy.results[0]
    assert "Mars/X" in proxy.results[1]


def test_the_time_server_works_without_the_handshake(wisp, proxy):
    refuse_first = """read -r _; echo '{"id":1,"error":{"code":-32601}}'; exec "$0" """
    connect(wisp, command="sh", args=["-c", refuse_first, str(REAL / "sdk2/bin/mcp-server-time")])
    assert use(wisp, proxy, ("get_current_time", {"timezone": "UTC"})) == [True]
    assert 'revision="2026-07-28"' in wisp.log


def test_the_git_server_may_read_but_not_stage_until_all_its_tools_are_allowed(wisp, proxy, project):
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "new.txt").write_text("x")
    command = f"'{REAL}/sdk2/bin/mcp-server-git' --repository ."
    assert wisp.cli("connectors", "add", "real", "--stdio", command, "--project", ".").returncode == 0
    where = {"repo_path": str(project)}
    wanted = ("git_add", where | {"files": ["new.txt"]}), ("git_status", where)

    wisp.cli("permissions", "allow-connector", "real")
    assert use(wisp, proxy, *wanted) == [False, True]
    assert "Untracked files" in proxy.results[1]

    wisp.cli("permissions", "allow-connector", "real", "--all")
    assert use(wisp, proxy, *wanted) == [True, True]
    assert "Changes to be committed" in proxy.results[1]


@pytest.mark.parametrize(("era", "revision"), [("handshake", "2025-11-25"), ("stateless", "2026-07-28")])
def test_a_python_sdk_server_works_over_http_in_each_era(wisp, proxy, era, revision):
    with sdk_server(era) as server:
        connect(wisp, url=f"http://127.0.0.1:{server.port}/mcp")
        wanted = (
            ("add", {"a": 2, "b": 3}),
            ("route", {"region": "東京"}),
            ("picture", {}),
            ("add", {"a": "x"}),
        )
        assert use(wisp, proxy, *wanted, ("grow", {})) == [True, True, True, False, True]
        for result, words in zip(
            proxy.results, ['{"total":5}', f"東京 by {revision}", "an image"], strict=False
        ):
            assert result.count(words) == 1
        assert "mcp__real__grown" not in proxy.offered
        wanted = ("grown", {}), ("list_resources", {}), ("read_resource", {"uri": "notes://Oslo"})
        assert all(use(wisp, proxy, *wanted))
        assert "notes://{city}" in proxy.results[1] and "Notes on Oslo" in proxy.results[2]
        assert "Add before you route." in proxy.messages[0]["content"]

        proxy.script(call("mcp__real__wait"))
        session = wisp.session()
        waiting = in_background(wisp.run, session=session)
        assert server.stdout.readline() == "waiting\n"
        wisp.post(f"/v1/sessions/{session}/cancel")
        assert (waiting.result()["status"], server.stdout.readline()) == ("cancelled", "cancelled\n")

    with sdk_server(era, server.port):
        wisp.get("/v1/connectors/real/tools")
        assert use(wisp, proxy, ("add", {"a": 1, "b": 1})) == [True]
    assert wisp.run()["warnings"] == [{"code": "connector_unavailable", "name": "real"}]


def try_everything(wisp, proxy):
    expected = [
        ("echo", {"message": "سلام"}, "Echo: سلام"),
        ("get-structured-content", {"location": "Chicago"}, '"humidity":'),
        ("get-tiny-image", {}, "[Attachment 1: image/png]"),
        ("get-resource-links", {"count": 1}, "A link to a resource (demo://"),
        ("get-resource-reference", {"resourceType": "Text"}, "[Resource (demo://"),
        ("trigger-long-running-operation", {"duration": 0.2, "steps": 2}, "completed"),
        ("list_resources", {}, "demo://resource/dynamic/text/{resourceId}"),
        ("read_resource", {"uri": "demo://resource/dynamic/text/7"}, "Resource 7"),
    ]
    assert all(use(wisp, proxy, *((tool, arguments) for tool, arguments, _ in expected)))
    for result, (*_, words) in zip(proxy.results, expected, strict=True):
        assert words in result
    assert "mcp__real__simulate-research-query" not in proxy.offered  # it can run only as a task


def test_server_everything_works_on_stdio(wisp, proxy):
    connect(wisp, command=EVERYTHING[0], args=EVERYTHING[1:])
    try_everything(wisp, proxy)


def test_server_everything_works_over_http_and_across_a_restart_in_the_middle_of_a_run(wisp, proxy):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with everything_over_http(port):
        connect(wisp, url=f"http://127.0.0.1:{port}/mcp")
        try_everything(wisp, proxy)
        proxy.script(hold := Hold(then=call("mcp__real__get-sum", a=1, b=2)))
        outcome = in_background(wisp.run)
        hold.wait()
    with everything_over_http(port):
        hold.release()
        assert outcome.result()["toolCalls"][0]["ok"]
    assert "is 3" in proxy.results[0]
