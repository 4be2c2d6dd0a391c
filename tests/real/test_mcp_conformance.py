"""The official conformance suite's client scenarios, with a real Runtime as the client."""

import json
import shlex
import subprocess

import pytest

from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import CHECKOUT, WISP

REAL = CHECKOUT / ".counterparts" / "mcp"
need((REAL / "stamp").exists(), "the MCP conformance suite is not installed: run .ci/mcp-counterparts")

SUITE = [REAL / "node/bin/node", REAL / "npm/node_modules/.bin/conformance"]


@pytest.mark.parametrize(
    ("scenario", "step", "words"),
    [
        ("initialize", "nothing to call", None),
        ("tools_call", call("mcp__suite__add_numbers", a=2, b=3), "5"),
        ("sse-retry", call("mcp__suite__test_reconnection"), "completed successfully"),
    ],
    ids=["initialize", "tools_call", "sse-retry"],
)
def test_the_scenario_passes(wisp, proxy, project, tmp_path, scenario, step, words):
    wisp.rule("mcp__suite__*")
    proxy.script(step)
    cli = shlex.join(WISP)
    (client := tmp_path / "client.sh").write_text(  # the suite appends its server's URL
        f'{cli} connectors add suite --http "$1" --project .\n'
        f"{cli} run --strict go\n"
        f"{cli} connectors remove suite\n"
    )

    options = ["--command", f"sh -e {client}", "--scenario", scenario, "--output-dir", tmp_path / "report"]
    done = subprocess.run(
        [*SUITE, "client", *options], cwd=project, env=wisp.env, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    [report] = (tmp_path / "report").glob("*/checks.json")
    assert {check["status"] for check in json.loads(report.read_text())} - {"INFO"} == {"SUCCESS"}
    assert [words in result for result in proxy.results] == ([True] if words else [])
