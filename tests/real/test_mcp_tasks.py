"""The official MCP client hands `wisp mcp` a task, set up as the manual says."""

import json
import re
import subprocess

from tests.support.command import finish, launch
from tests.support.counterparts import need
from tests.support.proxy import Hold
from tests.support.runtime import CHECKOUT, WISP

REAL = CHECKOUT / ".counterparts" / "mcp"
need((REAL / "stamp").exists(), "the MCP SDK is not installed: run .ci/mcp-counterparts")

# It collects the slow task from a new server, once its own stdin has a line or has ended.
CLIENT = """
import json, os, sys, anyio
from mcp import Client, StdioServerParameters

def server(*more):
    command, *args = *sys.argv[1:], *more
    return Client(StdioServerParameters(command=command, args=args, env=dict(os.environ)))

def show(value):
    print(json.dumps(value), flush=True)

async def main():
    async with server("--wait", "0.1") as client:
        show([tool.name for tool in (await client.list_tools()).tools])
        slow = (await client.call_tool("run", {"message": "Slow.", "thread": "t"})).structured_content
        show(slow)
    sys.stdin.readline()
    async with server() as client:
        show((await client.call_tool("result", {"runId": slow["runId"]})).structured_content)
        show((await client.call_tool("run", {"message": "Quick.", "thread": "t"})).content[0].text)

anyio.run(main)
"""


def test_the_official_client_hands_over_a_task_and_collects_a_slow_one(wisp, proxy):
    *_, settings = re.findall(r"```json\n(.*?)```", (CHECKOUT / "docs/editors.md").read_text(), re.S)
    server = [*WISP, *json.loads(settings)["mcpServers"]["wisp"]["args"]]
    proxy.script(hold := Hold("At last."), "At once.")
    client = launch(
        wisp, *server, command=[REAL / "sdk2/bin/python", "-I", "-c", CLIENT], stdin=subprocess.PIPE
    )
    assert json.loads(client.stdout.readline()) == ["run", "result"]
    slow = json.loads(client.stdout.readline())
    assert slow["status"] in ("queued", "running")
    assert slow["runId"] in slow["text"]
    hold.wait().release()
    done = finish(client)
    collected, quick = map(json.loads, done.stdout.splitlines())
    assert collected == {"runId": slow["runId"], "status": "completed", "text": "At last."}
    assert quick == "At once."
    assert [message["role"] for message in proxy.messages] == ["system", "user", "assistant", "user"]
