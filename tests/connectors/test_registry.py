import json

import anyio
import pytest

from tests.support.mcp import alive, caller, callers, journal, registry, scripted
from wisp.failures import ConfigError, Refusal, StorageError, ToolError

pytestmark = pytest.mark.anyio


URL = "http://127.0.0.1:1/mcp"


async def test_connectors_survive_a_restart_and_their_secrets_are_never_shown(tmp_path):
    async with registry(tmp_path) as connectors:
        shown = [
            await connectors.add({"name": "web", "url": URL, "headers": {"Authorization": "Bearer s3cret"}}),
            await connectors.add(scripted(tmp_path, env={"KEY": "s3cret"})),
        ]
    async with registry(tmp_path) as connectors:
        assert connectors.views() == shown[::-1]
        assert "s3cret" not in json.dumps([shown, connectors.view("web"), connectors.view("demo")])
        assert (shown[0]["headerNames"], shown[1]["envNames"]) == (["Authorization"], ["KEY"])
        assert journal(tmp_path, "started") == []
        whoami = next(tool for tool in await connectors.tools("demo") if tool.name.endswith("whoami"))
        assert json.loads(await caller(whoami)({}))["env"]["KEY"] == "s3cret"
    assert (tmp_path / "connectors.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "Bad_Name", "url": URL}, "name must match"),
        ({"name": "line\n", "url": URL}, "name must match"),
        ({}, "exactly one of command and url"),
        ({"command": "x", "url": URL}, "exactly one of command and url"),
        ({"command": "./s3cret"}, "command must be an absolute path"),
        ({"command": "x", "args": ["s3cret\0"]}, "args cannot hold a NUL"),
        ({"command": "x", "env": {"A=s3cret": ""}}, "env has a name"),
        ({"command": "x", "headers": {}}, "headers goes with url"),
        ({"url": URL, "env": {}}, "env goes with command"),
        ({"url": "ftp://s3cret"}, "http or https"),
        ({"url": "http://127.0.0.1:s3cret/"}, "http or https"),
        ({"url": "http://me:s3cret@127.0.0.1/"}, "user name or password"),
        ({"url": URL + " s3cret"}, "encoded"),
        ({"url": URL, "headers": {"A": "s3cret\r\nB: c"}}, "one line of ASCII"),
        ({"url": URL, "headers": {"A: s3cret": ""}}, "headers has a name"),
        ({"url": URL, "headers": {"Content-Length": "1"}}, "which Wisp fills in"),
        ({"url": URL, "projects": ["."]}, "projects[0]"),
        ({"url": URL, "projects": ["/", "/s3cret\0"]}, "projects[1]"),
    ],
)
async def test_a_connector_that_cannot_work_is_refused_without_quoting_it(tmp_path, fields, words):
    async with registry(tmp_path) as connectors:
        with pytest.raises(Refusal) as refusal:
            await connectors.add({"name": "demo", **fields})
        assert connectors.views() == []
    assert refusal.value.status == 400
    assert words in str(refusal.value)
    assert "s3cret" not in str(refusal.value)


async def test_of_racing_additions_of_one_name_one_wins(tmp_path):
    statuses = []

    async def add():
        try:
            await connectors.add({"name": "web", "url": URL, "projects": [str(tmp_path)]})
            statuses.append(201)
        except Refusal as refusal:
            statuses.append(refusal.status)

    async with registry(tmp_path) as connectors, anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(add)
    assert sorted(statuses) == [201, 400, 400, 400]


async def test_a_project_gets_only_the_connectors_enabled_for_it(tmp_path):
    (project := tmp_path / "project").mkdir()
    (tmp_path / "link").symlink_to(project)
    async with registry(tmp_path) as connectors:
        view = await connectors.add(scripted(tmp_path, projects=[f"{tmp_path}/link/", str(project)]))
        assert view["projects"] == [str(project)]
        assert await connectors.tools_for(str(tmp_path)) == ([], [])
        assert journal(tmp_path, "started") == []
        tools, down = await connectors.tools_for(str(project))
    assert "mcp__demo__echo" in [tool.name for tool in tools]
    assert down == []


async def test_a_project_whose_folder_has_gone_does_not_block_a_change(tmp_path):
    (project := tmp_path / "project").mkdir()
    async with registry(tmp_path) as connectors:
        await connectors.add(scripted(tmp_path, projects=[str(project)]))
        project.rmdir()
        both = [str(project), str(tmp_path)]
        assert (await connectors.update("demo", {"projects": both}))["projects"] == both


async def test_only_a_change_to_how_it_is_reached_restarts_a_server(tmp_path):
    async with registry(tmp_path) as connectors:
        old = await callers(connectors, scripted(tmp_path, env={"KEY": "first"}))
        pid = json.loads(await old["whoami"]({}))["pid"]
        assert (await connectors.update("demo", {"projects": []}))["status"] == "running"
        assert json.loads(await old["whoami"]({}))["pid"] == pid

        assert (await connectors.update("demo", {"env": {"OTHER": "second"}}))["envNames"] == ["OTHER"]
        assert not alive(pid)
        with pytest.raises(ToolError, match=r"was not made.*changed"):
            await old["whoami"]({})

        view = await connectors.update("demo", {"url": URL})
        assert (view["transport"], "command" in view) == ("http", False)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"url": URL + "/v2"}, ["Authorization"]),
        ({"url": "http://127.0.0.1:2/mcp"}, []),
        ({"url": "https://127.0.0.1:1/mcp"}, []),
        ({"url": "http://localhost:1/mcp", "headers": {"X-Key": "new"}}, ["X-Key"]),
    ],
)
async def test_headers_do_not_follow_a_url_to_another_origin(tmp_path, change, names):
    async with registry(tmp_path) as connectors:
        await connectors.add({"name": "web", "url": URL, "headers": {"Authorization": "Bearer s3cret"}})
        assert (await connectors.update("web", change))["headerNames"] == names


async def test_removing_a_connector_stops_its_server(tmp_path):
    async with registry(tmp_path) as connectors:
        await callers(connectors, scripted(tmp_path))
        await connectors.remove("demo")
        assert not alive(journal(tmp_path, "started")[0]["pid"])
        assert await connectors.tools_for(str(tmp_path)) == ([], [])
        for attempt in (connectors.remove("demo"), connectors.update("demo", {}), connectors.tools("demo")):
            with pytest.raises(Refusal, match="no such Connector"):
                await attempt


async def test_a_change_that_cannot_be_stored_is_not_made(tmp_path):
    (tmp_path / "connectors.json.new").mkdir()
    async with registry(tmp_path) as connectors:
        with pytest.raises(StorageError):
            await connectors.add({"name": "web", "url": URL})
        assert connectors.views() == []


@pytest.mark.parametrize("stored", [7, [7], [{}], [{"name": "x"}], [{"name": "x", "url": 7}]])
async def test_a_damaged_list_stops_the_start(tmp_path, stored):
    (tmp_path / "connectors.json").write_text(json.dumps({"format": 1, "connectors": stored}))
    with pytest.raises(ConfigError, match=r"connectors\.json is damaged"):
        async with registry(tmp_path):
            pass
