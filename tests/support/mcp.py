"""A running Connector registry, and the scripted stdio server to put in it."""

import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from wisp import config, home
from wisp.connectors.registry import Connectors
from wisp.http.client import Client

STDIO_SERVER = str(Path(__file__).with_name("mcp_stdio.py"))


@asynccontextmanager
async def registry(folder, **settings):
    location = home.Location(str(folder), str(folder / "runtime.json"))
    client = Client()
    connectors = Connectors(config.build({"agentToken": "t" * 32, **settings}, location), client)
    async with anyio.create_task_group() as tasks:
        await tasks.start(connectors.run)
        try:
            yield connectors
        finally:
            tasks.cancel_scope.cancel()
    await client.aclose()


def scripted(folder, *quirks, name="demo", **fields):
    """The body that adds the scripted server, enabled for `folder`."""
    args = ["-I", "-S", STDIO_SERVER, str(folder), *quirks]
    return {"name": name, "command": sys.executable, "args": args, "projects": [str(folder)], **fields}


def answers(folder, by_method_or_tool, **greeting):
    """Fix the scripted server's answers. `greeting` is what it says of itself in the handshake."""
    hello = {"initialize": [{"result": {"protocolVersion": "2025-11-25", **greeting}}]}
    (folder / "answers.json").write_text(json.dumps(hello | by_method_or_tool))


def journal(folder, method):
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry.get("method") == method]


async def callers(connectors, body):
    """Add a Connector, and give a function that calls each of its tools, by the last part of its alias."""
    await connectors.add(body)
    return {tool.name.rpartition("__")[2]: caller(tool) for tool in await connectors.tools(body["name"])}


def caller(tool):
    async def call(arguments):
        return (await tool.call(arguments, {})).text

    return call


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
