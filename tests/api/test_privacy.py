"""A marker word in every part of a conversation, and in nothing that is said about it."""

import base64
import json

import pytest

from tests.support.proxy import call, calls, chunk, error, stream
from tests.support.wire import Wire, all_events, head

MARKER = "zanzibar"


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_metric_trace_log_line_audit_row_tool_event_or_failure_holds_the_marker(
    start, proxy, project, collector, form
):
    wisp = start(logFormat=form, llmMaxRetries=1, otlpEndpoint=collector.url)
    wisp.rule("fs_write")
    (project / "AGENTS.md").write_text(MARKER)
    (project / f"{MARKER}.txt").write_text(MARKER)
    session = wisp.session(externalKey=MARKER, title=MARKER)
    file = {"filename": MARKER, "file_data": base64.b64encode(MARKER.encode()).decode()}
    blocks = [{"type": "text", "text": MARKER, "author": "third_party"}, {"type": "file", "file": file}]
    tools = [
        ("fs_read", {"path": f"{MARKER}.txt"}),
        ("fs_read", {"path": f"/{MARKER}", MARKER: MARKER}),
        ("fs_grep", {"pattern": f"({MARKER}"}),
        ("fs_write", {"path": MARKER, "content": MARKER}),
        ("fs_edit", f'{{"path": "{MARKER}'),
        (MARKER, {MARKER: MARKER}),
        (f"mcp__{MARKER}__{MARKER}", {}),
    ]
    answered = stream(chunk({"content": MARKER, "reasoning": MARKER}, "stop", model=MARKER), "[DONE]")
    outcomes = []
    for steps in [
        [calls(*tools, text=MARKER), answered],
        [call("skill_load", name=MARKER), *[error(400, MARKER, MARKER)] * 3],
        [error(500, MARKER), lambda exchange: exchange.answer(502, MARKER.encode())],
        [stream({"error": {"message": MARKER, "type": MARKER}}), stream(f"{{{MARKER}")],
    ]:
        proxy.script(*steps)
        key = f"{MARKER}{len(outcomes)}"
        outcomes.append(wisp.run(blocks, session, idempotencyKey=key, modelPreference=MARKER))
    assert [outcome["status"] for outcome in outcomes] == ["completed", "failed", "failed", "failed"]
    assert outcomes[0]["output"]["text"] == MARKER and len(outcomes[0]["toolCalls"]) == len(tools)

    wisp.request("POST", f"/v1/sessions/{session}/runs", MARKER.encode())
    wisp.request("GET", f"/v1/sessions/{MARKER}", headers={"Authorization": MARKER}, **{MARKER: MARKER})
    with Wire(wisp.url) as wire:
        wire.send(head("GET", "/", MARKER)).answer()

    events = [event for outcome in outcomes for event in all_events(wisp, outcome["runId"])]
    public = {
        "metrics": wisp.request("GET", "/v1/metrics").data.decode(),
        "tool events": [event.data for event in events if event.name.startswith("tool_call")],
        "outcomes": [(outcome["toolCalls"], outcome.get("failure")) for outcome in outcomes],
        "audit": [path.read_text() for path in (wisp.home / "audit").iterdir()],
    }
    assert wisp.stop() == 0
    for place, said in (public | {"log": wisp.log, "traces": [body for *_, body in collector.posts]}).items():
        assert said and MARKER not in str(said), place

    if form == "json":
        lines = [json.loads(line) for line in wisp.log.splitlines()]
        of_runs = [line for line in lines if line["event"].startswith(("run.", "tool.", "proxy.request"))]
        assert {line["runId"] for line in of_runs} == {outcome["runId"] for outcome in outcomes}
