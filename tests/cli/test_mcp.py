"""`wisp mcp` behind this folder's relay, which checks each request against the document."""

from tests.mcp.test_server import Agent
from tests.support.command import finish


def test_the_requests_of_the_mcp_server_are_in_the_document(wisp, project):
    agent = Agent(wisp, project)
    assert agent.call("run", message="Hello.", thread="t") == (False, "ok")
    [run] = wisp.get("/v1/runs")["runs"]
    assert agent.call("result", runId=run["runId"]) == (False, "ok")
    assert finish(agent.process).returncode == 0
