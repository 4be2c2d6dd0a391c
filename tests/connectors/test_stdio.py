import json
import random

import anyio
import pytest

from tests.support.mcp import alive, callers, journal, registry, scripted, until
from wisp.connectors import mcp, stdio
from wisp.failures import Refusal, ToolError
from wisp.text import jsontext

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("quirk", ["untidy", "paged", "stateless", *mcp.HANDSHAKE_REVISIONS])
async def test_every_kind_of_server_gives_the_same_tools_and_results(tmp_path, quirk):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path, quirk))
        assert len(call) == 11
        assert json.loads(await call["echo"]({"word": "سلام\n\u2028"})) == {"word": "سلام\n\u2028"}
    assert len(journal(tmp_path, "notifications/initialized")) == (quirk != "stateless")


@pytest.mark.parametrize(
    ("quirk", "words"),
    [("1999-01-01", "speaks no MCP revision"), ("endless", "more than 512 tools or pages")],
)
async def test_a_server_that_cannot_be_used_is_down_with_the_cause(tmp_path, quirk, words):
    async with registry(tmp_path) as connectors:
        await connectors.add(scripted(tmp_path, quirk))
        with pytest.raises(Refusal, match=words) as refusal:
            await connectors.tools("demo")
    assert (refusal.value.status, refusal.value.code) == (502, "connector_unavailable")


async def test_a_server_without_tools_is_up(tmp_path):
    async with registry(tmp_path) as connectors:
        await connectors.add(scripted(tmp_path, "toolless"))
        assert await connectors.tools_for(str(tmp_path)) == ([], [])


async def test_a_missing_program_is_reported_with_where_it_was_looked_for(tmp_path):
    async with registry(tmp_path) as connectors:
        await connectors.add({"name": "demo", "command": "npx", "env": {"PATH": f"{tmp_path}:.:"}})
        with pytest.raises(Refusal) as refusal:
            await connectors.tools("demo")
    assert f"npx was not found on PATH ({tmp_path})" in str(refusal.value)


async def test_a_program_that_cannot_run_is_reported(tmp_path):
    (program := tmp_path / "server").write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    async with registry(tmp_path) as connectors:
        await connectors.add({"name": "demo", "command": str(program)})
        with pytest.raises(Refusal, match="cannot be started: No such file"):
            await connectors.tools("demo")


async def test_a_server_gets_a_minimal_environment_and_no_project_to_start_in(tmp_path, monkeypatch):
    monkeypatch.setenv("WISP_API_KEY", "secret")
    monkeypatch.chdir(tmp_path)
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path, env={"OWN": "a b"}))
        seen = json.loads(await call["whoami"]({}))
    assert seen["cwd"] == "/"
    assert {"OWN", "PATH"} <= seen["env"].keys() <= {*stdio.INHERITED, "OWN", "LC_CTYPE"}


async def test_stderr_is_drained_and_only_its_masked_tail_is_shown(tmp_path, caplog):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path, env={"KEY": "hunter2"}))
        await call["complain"]({"words": "n" * 2**18 + "\x1b[2Jbad key hunter2!"})
        await until(lambda: connectors.view("demo")["stderr"].endswith("[2Jbad key *******!"))
        assert len(connectors.view("demo")["stderr"]) == stdio.TAIL_BYTES - 1
        assert "stderr" not in connectors.views()[0]
    assert not any("bad key" in str(vars(record)) for record in caplog.records)


def test_no_part_of_a_secret_shows_wherever_the_tail_is_cut():
    rng = random.Random(1)
    for _ in range(200):
        tail = stdio.StderrTail({"A": "QRSTUVW", "B": "UVWXYZ"})
        pieces = (rng.choice(["QRSTUVW", "UVWXYZ", "QRSTUVWXYZ", "." * rng.randrange(9)]) for _ in range(900))
        data, step = "".join(pieces).encode(), rng.randrange(1, 5000)
        for start in range(0, len(data), step):
            tail.add(data[start : start + step])
        assert set(tail.text()) == {".", "*"}


async def test_a_reply_of_several_mebibytes_is_accepted(tmp_path):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        assert len(await call["big"]({"size": 10 * 2**20})) == 10 * 2**20


def test_values_are_counted_outside_strings_only():
    text = '\\",[{ NaN Infinity' * jsontext.MAX_VALUES
    fits = {"id": 1, "jsonrpc": "2.0", "result": [text] + [0] * (jsontext.MAX_VALUES - 4)}
    assert mcp.parse(json.dumps(fits)) == [fits]
    fits["result"].append(0)
    assert str(mcp.parse(json.dumps(fits))[0]["result"]) == (
        "it has more than 200000 values, or nests deeper than 64 levels"
    )


async def test_a_number_that_json_lacks_costs_neither_a_tool_nor_a_result(tmp_path):
    schema = '{"properties": {"x": {"default": Infinity, "minimum": -Infinity, "title": "NaN"}}}'
    (tmp_path / "tools.json").write_text(f'[{{"name": "odd", "inputSchema": {schema}}}]')
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        [odd] = [tool for tool in await connectors.tools("demo") if tool.name.endswith("odd")]
        assert odd.parameters["properties"] == {"x": {"default": None, "title": "NaN"}}
        assert await call["raw"]({"line": '{"id":ID,"result":{"structuredContent":[NaN]}}'}) == "[null]"


async def test_an_error_with_no_id_fails_nothing_if_it_could_be_about_another_message(tmp_path):
    lines = '{"id":null,"error":{"code":-32600}}\n{"id":ID,"result":{"content":["fine"]}}'
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path, "pedantic"))
        assert len(call) == 11
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call["ignore"], {})
            await until(lambda: journal(tmp_path, "tools/call"))
            assert await call["raw"]({"line": lines}) == "fine"
            tasks.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("die", {}, "exited with code 3"),
        ("big", {"size": mcp.MAX_MESSAGE_BYTES}, "more than 16 MiB"),
        ("flood", {"piece": "no newline"}, "more than 16 MiB"),
        ("flood", {"piece": "\n"}, "more than 16 MiB"),
        ("flood", {"piece": '{"id":1,"method":"ping"}\n'}, "more than 16 MiB"),
        ("raw", {"line": '{"jsonrpc":"2.0","id":ID,"result":7}'}, "not a result"),
        ("raw", {"line": '{"jsonrpc":"2.0","id":ID,"result":{"a":1e999}}'}, "a number is out of range"),
        ("raw", {"line": '{"jsonrpc":"2.0","id":ID,"result":[' + "{}," * 10**5 + "0]}"}, "200000 values"),
        ("raw", {"line": '{"id":null,"error":{"code":-32700,"message":"too long"}}'}, "too long"),
        (
            "raw",
            {"line": '{"result":' + "[" * 9999 + "]" * 9999 + ',"jsonrpc":"2.0","id":ID}'},
            "deeper than 64",
        ),
        ("raw", {"line": '{"id":ID,"error":{"code":-32603,"message":"disk full"}}'}, "-32603: disk full"),
        ("raw", {"line": '{"id":ID,"error":"no"}'}, "an error"),
        ("raw", {"line": '{"id":ID,"result":{"resultType":"input_required"}}'}, "which Wisp refuses"),
    ],
    ids=lambda value: str(value)[:50],
)
async def test_a_server_that_dies_floods_or_lies_costs_one_call(tmp_path, tool, arguments, words):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        with pytest.raises(ToolError, match=rf"(?s){words}.*may have acted"):
            await call[tool](arguments)
        assert await call["echo"]({}) == "{}"
    assert [entry["params"]["name"] for entry in journal(tmp_path, "tools/call")] == [tool, "echo"]


async def test_stray_replies_are_skipped_and_bad_bytes_are_replaced(tmp_path):
    reply = '{"id":%s,"result":{"content":[{"type":"text","text":"%s"}]}}'
    lines = [reply % (id, "stray") for id in ("999", "[ID]", "true", "null")]
    lines += ["[" + reply % ("ID", "caf\xe9 \\ud83d") + "]", reply % ("ID", "again")]
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        assert await call["raw"]({"line": "\n".join(lines)}) == "caf\ufffd \ufffd"


async def test_a_ping_is_answered_and_every_other_request_is_refused(tmp_path):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        assert json.loads(await call["ask"]({"method": "ping"}))["result"] == {}
        for method in ("sampling/createMessage", "roots/list", "elicitation/create"):
            assert json.loads(await call["ask"]({"method": method}))["error"]["code"] == -32601
    assert journal(tmp_path, "initialize")[0]["params"]["capabilities"] == {}


async def test_a_cancelled_call_is_withdrawn_and_the_server_stays(tmp_path):
    async with registry(tmp_path) as connectors:
        call = await callers(connectors, scripted(tmp_path))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call["ignore"], {})
            await until(lambda: journal(tmp_path, "tools/call"))
            tasks.cancel_scope.cancel()
        await call["echo"]({})
    [notice] = journal(tmp_path, "notifications/cancelled")
    assert notice["params"]["requestId"] == journal(tmp_path, "tools/call")[0]["id"]
    assert len(journal(tmp_path, "started")) == 1


async def test_a_server_is_asked_to_leave_before_it_is_killed(tmp_path):
    async with registry(tmp_path) as connectors:
        await callers(connectors, scripted(tmp_path, "stubborn"))
    [asked], [told] = journal(tmp_path, "stdin closed"), journal(tmp_path, "terminated")
    assert asked["pid"] == told["pid"]
    assert not alive(told["pid"])
