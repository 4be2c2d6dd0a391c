"""Every client scenario of the official conformance suite, played at once against one real Runtime."""

import json
import subprocess
import sys
from typing import NamedTuple

from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import CHECKOUT

REAL = CHECKOUT / ".counterparts" / "mcp"
need((REAL / "stamp").exists(), "the MCP conformance suite is not installed: run .ci/mcp-counterparts")

SUITE = [REAL / "node/bin/node", REAL / "npm/node_modules/.bin/conformance"]
CLIENT = CHECKOUT / "tests/support/conformance_client.py"
SCENARIOS = 26

UNSUPPORTED = {
    "auth/client-credentials-jwt",
    "auth/cross-app-access-complete-flow",
    "elicitation-sep1034-client-defaults",
}
# What the user must be told. In every other scenario it is "test", the result of the suite's usual tool.
OUTPUT = {
    "initialize": "nothing to call",
    "tools_call": "5",
    "sse-retry": "completed successfully",
    "auth/scope-step-up": "run `wisp connectors login scope-step-up`",
    "auth/scope-retry-limit": "a scope that its login lacks",
    "auth/resource-mismatch": "describes another resource",
}


class Report(NamedTuple):
    statuses: set
    stdout: str
    stderr: str


def call_the_tool_and_repeat_its_result(exchange):
    last = exchange.body["messages"][-1]
    tools = [tool["function"]["name"] for tool in exchange.body.get("tools", ())]
    if last["role"] == "tool":
        exchange.play(f"The result: {last['content']}")
    elif name := next((name for name in tools if name.startswith("mcp__")), None):
        exchange.play(call(name, a=2, b=3))
    else:
        exchange.play("nothing to call")


def play_all(wisp, folder):
    command = f"exec {sys.executable} {CLIENT} {folder}"
    options = [
        "--command",
        command,
        "--suite",
        "all",
        "--timeout",
        "100000",
        "--output-dir",
        folder / "report",
    ]
    env = wisp.env | {"OTHER_SCENARIOS": str(SCENARIOS - 1)}
    subprocess.run([*SUITE, "client", *options], env=env, capture_output=True)
    return {
        str(file.parent.relative_to(folder / "report"))[: -len("-2000-01-01T00-00-00-000Z")]: Report(
            {check["status"] for check in json.loads(file.read_text())} - {"INFO"},
            file.with_name("stdout.txt").read_text(),
            file.with_name("stderr.txt").read_text(),
        )
        for file in folder.glob("report/**/checks.json")
    }


def test_every_scenario_passes_but_those_that_the_manual_names(wisp, proxy, tmp_path):
    proxy.default = call_the_tool_and_repeat_its_result
    reports = play_all(wisp, tmp_path)

    assert len(reports) == SCENARIOS
    failed = {name: report for name, report in reports.items() if report.statuses != {"SUCCESS"}}
    assert failed.keys() == UNSUPPORTED, failed
    manual = (CHECKOUT / "docs/tested.md").read_text()
    assert all(name in manual for name in UNSUPPORTED) and f"{SCENARIOS - len(failed)} of" in manual

    for name in reports.keys() - UNSUPPORTED:
        _, stdout, stderr = reports[name]
        if name in ("auth/scope-retry-limit", "auth/resource-mismatch"):  # a client must give up in these
            assert OUTPUT[name] in stderr, name
        else:
            assert OUTPUT.get(name, "\ntest\n") in stdout and "wisp: " not in stderr, (name, stdout, stderr)
    assert "test-token" not in wisp.log + str(reports)
