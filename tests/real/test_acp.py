"""The official Agent Client Protocol client drives `wisp acp`, set up as the manual says."""

import json
import re
from contextlib import asynccontextmanager

import anyio
import pytest

from tests.support.command import user  # noqa: F401
from tests.support.editor import check_message, need_acp, story
from tests.support.proxy import THINK, THOUGHT, Hold, call, reply
from tests.support.runtime import CHECKOUT, WISP

need_acp()

import acp  # noqa: E402
from acp import schema  # noqa: E402


class Client:
    def __init__(self):
        self.updates, self.questions, self.has_update = [], [], anyio.Event()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update.model_dump(mode="json", by_alias=True))
        self.has_update.set()

    async def request_permission(self, session_id, tool_call, options, **_):
        self.questions.append(tool_call)
        [once] = [option for option in options if option.kind == "allow_once"]
        return acp.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=once.option_id)
        )

    async def read_text_file(self, session_id, path, **_):
        raise acp.RequestError.resource_not_found(path)


@asynccontextmanager
async def connect(account, settings):
    client, events = Client(), []
    command = [*WISP, *json.loads(settings)["agent_servers"]["Wisp"]["args"]]
    spawned = acp.spawn_agent_process(client, *command, env=account.env, observers=[events.append])
    async with spawned as (agent, _):
        capabilities = schema.ClientCapabilities(fs=schema.FileSystemCapabilities(read_text_file=True))
        assert (await agent.initialize(acp.PROTOCOL_VERSION, capabilities)).agent_capabilities.load_session
        yield agent, client
    sent, received = ([e.message for e in events if e.direction == way] for way in ("outgoing", "incoming"))
    methods = {each["id"]: each["method"] for each in sent if each.keys() >= {"id", "method"}}
    assert len(received) > 5
    for message in received:
        check_message(message, methods)


@pytest.mark.anyio
async def test_the_official_client_streams_edits_cancels_and_loads_after_a_restart(user, proxy, project):  # noqa: F811
    zed, jetbrains, _ = re.findall(r"```json\n(.*?)```", (CHECKOUT / "docs/editors.md").read_text(), re.S)
    (notes := project / "notes.md").write_text("We recieve it.\n")
    proxy.script(
        greeting := Hold(first="Hel", then="lo."),
        call("fs_edit", path="notes.md", old="recieve", new="receive"),
        call("fs_write", path="log.md", content="One typo."),
        "Fixed.",
        hold := Hold(first="Once upon"),
        "Still here.",
    )

    async with connect(user, zed) as (agent, client):
        with pytest.raises(acp.RequestError, match="run `wisp up --provider NAME --model MODEL`"):
            await agent.new_session(str(project))
        assert not user.home.exists()
        assert user.cli("init", "--proxy", proxy.url, "--port", "0").returncode == 0
        session = (await agent.new_session(str(project))).session_id

        async def prompt(text):
            block = schema.TextContentBlock(type="text", text=text)
            return (await agent.prompt(session_id=session, prompt=[block])).stop_reason

        async def finish_greeting():
            await client.has_update.wait()
            greeting.release()

        async def cancel():
            await anyio.to_thread.run_sync(hold.wait)
            await agent.cancel(session)

        async with anyio.create_task_group() as group:
            group.start_soon(finish_greeting)
            assert await prompt("Hi") == "end_turn"
        assert [update["content"]["text"] for update in client.updates] == ["Hel", "lo."]

        assert await prompt("Fix the typo") == "end_turn"
        diff = client.questions[0].content[0]
        assert (diff.path, diff.old_text, diff.new_text) == (
            str(notes),
            "We recieve it.\n",
            "We receive it.\n",
        )
        assert notes.read_text() == "We receive it.\n" and (project / "log.md").read_text() == "One typo."

        async with anyio.create_task_group() as group:
            group.start_soon(cancel)
            assert await prompt("Tell a story") == "cancelled"
        assert hold.hung_up.wait(5)

    assert user.cli("stop").returncode == 0

    async with connect(user, jetbrains) as (agent, client):
        await agent.load_session(cwd=str(project), session_id=session)
        assert await prompt("And now?") == "end_turn"
        assert story(client.updates) == [
            ("user", "Hi"),
            ("agent", "Hello."),
            ("user", "Fix the typo"),
            ("fs_edit: notes.md", "completed"),
            ("fs_write: log.md", "completed"),
            ("agent", "Fixed."),
            ("user", "Tell a story"),
            ("agent", "Still here."),
        ]
    assert "Fixed." in str(proxy.messages)


@pytest.mark.anyio
async def test_the_official_client_gets_thoughts_and_a_list_of_sessions(wisp, proxy, project, tmp_path):
    settings = re.findall(r"```json\n(.*?)```", (CHECKOUT / "docs/editors.md").read_text(), re.S)[0]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    async with connect(wisp, settings) as (agent, client):

        async def prompt(session, text):
            await agent.prompt(session_id=session, prompt=[schema.TextContentBlock(type="text", text=text)])

        older, newer, _unused, other = [
            (await agent.new_session(str(folder))).session_id
            for folder in (project, project, project, elsewhere)
        ]
        proxy.script(reply(THINK, "Hello."))
        await prompt(older, "Greet\nme")
        *thoughts, answer = client.updates
        assert {update["sessionUpdate"] for update in thoughts} == {"agent_thought_chunk"}
        assert THOUGHT.search("".join(update["content"]["text"] for update in thoughts))
        assert (answer["sessionUpdate"], answer["content"]["text"]) == ("agent_message_chunk", "Hello.")

        for session, text in ((newer, "Second"), (other, "Third"), (older, "Once more")):
            await prompt(session, text)
        wisp.cli("run", "Not from an editor")
        listed = (await agent.list_sessions(cwd=str(project))).sessions
        assert [(each.session_id, each.title) for each in listed] == [(older, "Greet me"), (newer, "Second")]
        assert [each.session_id for each in (await agent.list_sessions()).sessions] == [older, other, newer]
