"""Schemathesis against a real Runtime, whose model calls no tool."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import TOKEN

need(find_spec("schemathesis"), "install the extra `counterparts`")

# These start a program or reach another host. With no Connector, the other Connector routes start nothing.
LEFT_OUT = [
    "add_connector",
    "start_login",
    "complete_login",
    "refresh_attestation",
    "run_doctor",
    "set_model",
]
LEFT_OUT += ["add_webhook"]  # Runs would be posted to whatever URL the fuzzer made up
LEFT_OUT += ["move_project"]  # it would then put files into whatever folder it had named
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
]


@pytest.mark.timeout(300)
def test_schemathesis_finds_no_5xx_and_no_answer_that_departs_from_the_document(start, proxy, tmp_path):
    wisp = start(logLevel="info")
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="a.txt", content="a"))
    known = wisp.run()
    (tmp_path / "openapi.json").write_bytes(wisp.request("GET", "/v1/openapi.json").data)
    done = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", wisp.url),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", ",".join(CHECKS)),
            *("--seed=1", "--max-examples=15", "--generation-database=none", "--suppress-health-check=all"),
            "--phases=examples,coverage,fuzzing",
            *(f"--exclude-operation-id={name}" for name in LEFT_OUT),
        ],
        cwd=tmp_path,
        env=wisp.env
        | {
            "NO_PROXY": "*",
            "SCHEMATHESIS_HOOKS": "tests.support.fuzzing",
            "FUZZ_PROJECT": str(wisp.project),
            "FUZZ_SESSION": known["sessionId"],
            "FUZZ_RUN": known["runId"],
        },
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    # It got past the checks of requests, and pointed nothing outside the Project.
    sessions = wisp.everything("/v1/sessions", "sessions")
    assert wisp.log.count("status=completed") > 5  # the listings miss what it has deleted
    roots = {row.get("projectRoot") for row in sessions + wisp.get("/v1/permissions")["rules"]}
    assert roots <= {None, str(wisp.project)}
    audited = [row["tool"] for row in wisp.everything("/v1/audit", "entries")]
    assert len([tool for tool in audited if tool not in ("undo", "redo")]) == 1
