"""The Telegram Connector under real MCP clients: Wisp's own, and the official SDK's."""

import importlib.util
import json
import subprocess

import pytest

from tests.support.counterparts import need
from tests.support.proxy import calls
from tests.support.runtime import CHECKOUT
from wisp.system import process

need(importlib.util.find_spec("telethon"), "the telegram extra is not installed")

from tests.support.telegram import FRIEND, Telegram, functions, message  # noqa: E402

COMMAND, *ARGS = [*process.wisp_command(), "connectors", "serve", "telegram"]
SDK_CLIENT = """
import json, sys, anyio
from mcp import Client, StdioServerParameters

async def main():
    async with Client(StdioServerParameters(**json.load(sys.stdin))) as client:
        tools = (await client.list_tools()).tools
        result = await client.call_tool("read_messages", {"chat": "@a_friend"})
    read_only = [tool.name for tool in tools if tool.annotations.read_only_hint]
    print(json.dumps([read_only, result.structured_content]))

anyio.run(main)
"""


@pytest.fixture
def telegram():
    with Telegram() as server:
        server.messages = [message(1, FRIEND, "lunch?"), message(2, FRIEND, "yes", out=True)]
        yield server


def test_a_run_reads_a_chat_and_sends_only_once_a_rule_allows_it(wisp, proxy, project, telegram):
    connector = {"name": "telegram", "command": COMMAND, "args": ARGS, "env": telegram.env}
    wisp.post("/v1/connectors", connector | {"projects": [str(project)]})
    read = "mcp__telegram__read_messages", {"chat": "200"}
    send = "mcp__telegram__send_message", {"chat": "200", "text": "at noon"}
    for allowed, verdicts, sent in [(read, [True, False], []), (send, [True, True], ["at noon"])]:
        wisp.rule(allowed[0])
        proxy.script(calls(read, send), "done")
        assert [made["ok"] for made in wisp.run()["toolCalls"]] == verdicts
        assert [each.message for each in telegram.received(functions.messages.SendMessageRequest)] == sent
    assert all(part in proxy.results[0] for part in ("lunch?", '"fromMe":true', '"fromMe":false'))
    shown = wisp.log + json.dumps(wisp.get("/v1/connectors/telegram"))
    assert "lunch" not in shown and telegram.env["TELEGRAM_SESSION"] not in shown


def test_the_official_sdk_lists_and_calls_its_tools(telegram):
    python = CHECKOUT / ".counterparts/mcp/sdk2/bin/python"
    need(python.exists(), "run .ci/mcp-counterparts")
    server = json.dumps({"command": COMMAND, "args": ARGS, "env": telegram.env})
    read_only, found = json.loads(
        subprocess.check_output([python, "-c", SDK_CLIENT], input=server, text=True)
    )
    assert read_only == ["list_chats", "read_messages", "search_messages"]
    assert [(each["text"], each["fromMe"]) for each in found["messages"]] == [
        ("yes", True),
        ("lunch?", False),
    ]
