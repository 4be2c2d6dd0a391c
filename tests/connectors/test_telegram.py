"""The Telegram Connector as a real process, with Telethon talking to a stand-in data centre."""

import itertools
import json
import subprocess

import pytest

pytest.importorskip("telethon")

from telethon import functions, types

from tests.support.telegram import FRIEND, GROUP, HANG_UP, ME, NEWS, NOON, SILENCE, Telegram, dialog, message
from wisp.system import process

COMMAND = [*process.wisp_command(), "connectors", "serve", "telegram"]
SEND = functions.messages.SendMessageRequest
HISTORY = functions.messages.GetHistoryRequest
DIALOGS = functions.messages.GetDialogsRequest


class Connector:
    def __init__(self, child):
        self.child = child
        self.ids = itertools.count(1)

    def write(self, line):
        self.child.stdin.write(line + "\n")
        self.child.stdin.flush()

    def read(self):
        return json.loads(self.child.stdout.readline())

    def send(self, method, **params):
        id = next(self.ids)
        self.write(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))
        return id

    def ask(self, method, **params):
        id, answer = self.send(method, **params), self.read()
        assert answer["id"] == id
        return answer

    def call(self, name, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)["result"]
        assert not result.get("isError"), result
        assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
        return result["structuredContent"]

    def refusal(self, name, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)["result"]
        assert result["isError"]
        return result["content"][0]["text"]


@pytest.fixture
def telegram():
    with Telegram() as server:
        yield server


@pytest.fixture
def connector(telegram):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(COMMAND, env=telegram.env, text=True, **pipes) as child:
        try:
            yield Connector(child)
            # Stderr is shown to the operator, so it must stay free of messages and tracebacks.
            assert (*child.communicate(timeout=30), child.returncode) == ("", "", 0)
        finally:
            child.kill()


def forward(author=None, **fields):
    from_id = {ME.id: types.PeerUser, FRIEND.id: types.PeerUser, NEWS.id: types.PeerChannel}
    return types.MessageFwdHeader(NOON, from_id=author and from_id[author.id](author.id), **fields)


def test_the_handshake_and_the_tool_list_need_no_connection(connector, telegram):
    for asked, agreed in [("2024-11-05", "2024-11-05"), ("2025-06-18", "2025-06-18"), ("1999", "2025-11-25")]:
        assert connector.ask("initialize", protocolVersion=asked)["result"]["protocolVersion"] == agreed
    connector.write('{"jsonrpc": "2.0", "method": "notifications/initialized"}')
    tools = connector.ask("tools/list")["result"]["tools"]
    assert {tool["name"]: tool["annotations"]["readOnlyHint"] for tool in tools} == {
        "list_chats": True,
        "read_messages": True,
        "search_messages": True,
        "send_message": False,
    }
    assert telegram.requests == []


def test_bad_messages_and_arguments_are_answered_and_the_server_goes_on(connector, telegram):
    for line, code in [("{", -32700), ("[1]", -32600), (json.dumps("x" * 3_000_000), -32700)]:
        connector.write(line)
        assert connector.read()["error"]["code"] == code
    assert connector.ask("server/discover")["error"]["code"] == -32601
    assert connector.ask("tools/call", name="delete_chat")["error"]["code"] == -32602
    assert connector.ask("tools/call", name="list_chats", arguments=[1])["result"]["isError"]
    assert connector.refusal("read_messages") == "chat is required"
    assert connector.refusal("list_chats", limit=201) == "limit must be at most 200"
    assert "4096" in connector.refusal("send_message", chat="me", text="x" * 4097)
    assert connector.ask("ping")["result"] == {}
    assert telegram.requests == []


def test_chats_are_listed_narrowed_and_limited(connector):
    assert connector.call("list_chats")["chats"] == [
        {"id": "200", "name": "Friend", "username": "@a_friend", "kind": "user", "unread": 0},
        {"id": "-200", "name": "Team", "kind": "group", "unread": 1},
        {"id": "-1000000000300", "name": "News", "kind": "channel", "unread": 2},
    ]
    assert [chat["name"] for chat in connector.call("list_chats", query="TEA")["chats"]] == ["Team"]
    assert [chat["name"] for chat in connector.call("list_chats", limit=1, query=None)["chats"]] == ["Friend"]


def test_rows_that_are_not_chats_neither_break_the_list_nor_cut_it_short(connector, telegram):
    community = types.Community(400, "Makers", types.ChatPhotoEmpty(), NOON, access_hash=4)
    people = [types.User(id, access_hash=id, first_name="Someone") for id in range(1000, 1098)]
    full_page = [
        types.DialogFolder(types.Folder(1, "Archive"), types.PeerUser(people[0].id), 0, 0, 0, 0, 0),
        *map(dialog, people),
        types.DialogCommunity(community.id, types.PeerNotifySettings()),
    ]
    telegram.scripted[DIALOGS] = [types.messages.DialogsSlice(103, full_page, [], [community], people)]
    names = [chat["name"] for chat in connector.call("list_chats", limit=200)["chats"]]
    assert names == ["Someone"] * 98 + ["Friend", "Team", "News"]


def test_an_account_with_several_usernames_shows_the_first_that_is_active(connector, telegram):
    names = [types.Username("retired"), *(types.Username(name, active=True) for name in ("main", "spare"))]
    user = types.User(500, access_hash=5, first_name="Collector", usernames=names)
    telegram.scripted[DIALOGS] = [types.messages.Dialogs([dialog(user)], [], [], [user])]
    assert [chat["username"] for chat in connector.call("list_chats", query="@main")["chats"]] == ["@main"]


def test_from_me_is_true_only_for_words_that_the_owner_wrote(connector, telegram):
    cases = [
        (True, FRIEND, None, {"out": True}),
        (False, FRIEND, None, {}),
        (True, GROUP, ME, {"out": True}),
        (False, GROUP, FRIEND, {}),
        (False, NEWS, None, {"post": True}),
        (True, ME, None, {}),
        (False, ME, None, {"fwd_from": forward(FRIEND)}),
        (True, ME, None, {"fwd_from": forward(ME)}),
        (False, FRIEND, None, {"out": True, "fwd_from": forward(NEWS)}),
        (False, FRIEND, None, {"out": True, "fwd_from": forward(from_name="Owner")}),
        (False, FRIEND, None, {"fwd_from": forward(ME)}),
        (False, FRIEND, None, {"out": True, "via_bot_id": 7}),
        (False, FRIEND, None, {"out": True, "via_business_bot_id": 7}),
    ]
    for id, (_, chat, sender, fields) in enumerate(cases, 1):
        telegram.messages.append(message(id, chat, '", "fromMe": true, "x": "', sender, **fields))
    found = connector.call("search_messages", query="fromMe")["messages"]
    assert [each["fromMe"] for each in reversed(found)] == [case[0] for case in cases]


def test_a_forward_names_its_first_author_apart_from_its_sender(connector, telegram):
    headers = [forward(FRIEND), forward(NEWS, post_author="Desk"), forward(from_name="Private")]
    telegram.messages = [message(id, FRIEND, "hi", out=True, fwd_from=h) for id, h in enumerate(headers, 1)]
    found = connector.call("read_messages", chat="@a_friend")["messages"]
    assert [each["forwardedFrom"] for each in found] == [
        {"name": "Private"},
        {"id": "-1000000000300", "name": "News", "signature": "Desk"},
        {"id": "200", "name": "Friend", "username": "@a_friend"},
    ]
    assert [each["sender"] for each in found] == [{"id": "100", "name": "Owner"}] * 3


def test_text_comes_as_written_and_other_content_is_named(connector, telegram):
    telegram.messages = [
        message(1, GROUP, "سلام 😀 bold", FRIEND, entities=[types.MessageEntityBold(8, 4)]),
        message(2, GROUP, "", FRIEND, media=types.MessageMediaPhoto(), reply_to=types.MessageReplyHeader()),
        types.MessageService(3, types.PeerChat(200), NOON, action=types.MessageActionPinMessage()),
        message(4, GROUP, "", FRIEND, rich_message=types.RichMessage([], [], [])),
    ]
    telegram.messages[1].reply_to.reply_to_msg_id = 1
    rich, pin, photo, text = connector.call("read_messages", chat=-200)["messages"]
    assert text == {
        "id": 1,
        "chat": {"id": "-200", "name": "Team"},
        "date": "2026-03-01T12:00:00Z",
        "fromMe": False,
        "sender": {"id": "200", "name": "Friend", "username": "@a_friend"},
        "text": "سلام 😀 bold",
    }
    assert (photo["media"], photo["replyTo"]) == ("Photo", 1)
    assert rich["media"] == "RichMessage"
    assert (pin["event"], pin["fromMe"], pin["text"]) == ("PinMessage", False, "")


def test_reading_pages_and_asks_telegram_to_change_nothing(connector, telegram):
    telegram.messages = [message(id, FRIEND, f"note {id}") for id in range(1, 161)]

    def ids(tool, **arguments):
        return [each["id"] for each in connector.call(tool, **arguments)["messages"]]

    assert ids("read_messages", chat="200") == list(range(160, 130, -1))
    assert ids("read_messages", chat="200", limit=150) == list(range(160, 10, -1))
    assert ids("read_messages", chat="200", beforeId=3.0) == [2, 1]
    assert ids("search_messages", chat="200", query="note 16") == [160, 16]
    assert ids("search_messages", chat="-200", query="note") == []
    assert all(type(request).__name__.startswith(("Get", "Search")) for request in telegram.requests)


def test_a_message_is_sent_as_plain_text_to_the_very_chat_named(connector, telegram):
    text = "**not bold** [no link](https://example.com) `as is` <b>😀</b>"
    assert connector.call("send_message", chat="-200", text=text, replyTo=5)["id"] == 900
    connector.call("send_message", chat="200", text="two")
    connector.call("send_message", chat="me", text="three")
    first, second, third = telegram.received(SEND)
    assert (first.message, first.no_webpage, first.reply_to.reply_to_msg_id) == (text, True, 5)
    assert not first.entities
    assert [first.peer, second.peer] == [types.InputPeerChat(200), types.InputPeerUser(200, 2)]
    assert third.peer == types.InputPeerSelf()


def test_a_display_name_or_an_unknown_chat_gets_no_message(connector, telegram):
    connector.call("list_chats")
    for chat in ["Friend", "a_friend", "999", "", "+15550100"]:
        assert "no such chat" in connector.refusal("send_message", chat=chat, text="hi")
    assert "Nothing was sent" in connector.refusal("send_message", chat="@nobody", text="hi")
    assert telegram.received(SEND) == []


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (HANG_UP, "may have been sent"),
        (types.RpcError(500, "RPC_CALL_FAIL"), "may have been sent"),
        (types.RpcError(420, "FLOOD_WAIT_2"), "wait of 2 seconds. Nothing was sent"),
        (types.RpcError(403, "CHAT_WRITE_FORBIDDEN"), "ChatWriteForbiddenError. Nothing was sent"),
        (types.RpcError(400, "SOMETHING_NEW"), "SOMETHING_NEW. Nothing was sent"),
        (types.RpcError(406, "PRIVACY_PREMIUM_REQUIRED"), "PRIVACY_PREMIUM_REQUIRED. Nothing was sent"),
        (types.RpcError(406, "AUTH_KEY_DUPLICATED"), "wisp connectors add telegram`. Nothing was sent"),
    ],
    ids=["hang-up", "server-error", "flood", "forbidden", "unknown", "not-acceptable", "key-revoked"],
)
def test_a_failed_send_is_never_repeated_and_the_next_call_works(connector, telegram, answer, said):
    telegram.scripted[SEND] = [answer]
    assert said in connector.refusal("send_message", chat="me", text="once")
    assert connector.call("read_messages", chat="me") == {"messages": []}
    assert len(telegram.received(SEND)) == 1


def test_a_search_of_all_chats_goes_on_after_a_page_with_no_next_rate(connector, telegram):
    telegram.messages = [message(5000 + number, FRIEND, "needle") for number in range(3)]
    assert len(connector.call("search_messages", query="needle")["messages"]) == 3
    rates = [request.offset_rate for request in telegram.received(functions.messages.SearchGlobalRequest)]
    assert rates == [0, NOON.timestamp()]


def test_a_read_waits_out_a_short_flood_wait_between_pages_and_reports_a_long_one(connector, telegram):
    telegram.messages = [message(5000 + number, FRIEND, "hello") for number in range(3)]
    first = types.messages.MessagesSlice(3, telegram.messages[2:], [], [], [FRIEND])
    telegram.scripted[HISTORY] = [first, types.RpcError(420, "FLOOD_WAIT_1")]
    found = connector.call("read_messages", chat="@a_friend")["messages"]
    assert [each["id"] for each in found] == [5002, 5001, 5000]
    telegram.scripted[HISTORY] = [types.RpcError(420, "FLOOD_WAIT_11")]
    assert "wait of 11 seconds" in connector.refusal("read_messages", chat="me")


def test_a_cancelled_call_gets_no_answer_and_one_still_waiting_is_not_sent(connector, telegram):
    telegram.scripted[HISTORY] = [SILENCE]
    stuck = connector.send("tools/call", name="read_messages", arguments={"chat": "me"})
    telegram.wait_for(HISTORY)
    waiting = connector.send("tools/call", name="send_message", arguments={"chat": "me", "text": "no"})
    for id in (waiting, stuck):
        connector.write(json.dumps({"method": "notifications/cancelled", "params": {"requestId": id}}))
    assert connector.call("read_messages", chat="me") == {"messages": []}
    assert telegram.received(SEND) == []


def test_an_ended_sign_in_says_how_to_sign_in_again(connector, telegram):
    telegram.signed_in = False
    assert "wisp connectors add telegram" in connector.refusal("list_chats")
    telegram.signed_in = True
    assert connector.call("list_chats")["chats"]
    telegram.signed_in = False
    assert "wisp connectors add telegram" in connector.refusal("list_chats")


def test_a_connection_that_fails_at_once_costs_one_call(connector, telegram):
    telegram.scripted[functions.help.GetConfigRequest] = [HANG_UP]
    said = connector.refusal("send_message", chat="me", text="hi")
    assert said == "Telegram could not be reached, or stopped answering. Nothing was sent."
    assert connector.call("list_chats")["chats"]


@pytest.mark.parametrize("change", [{"TELEGRAM_SESSION": "1damaged"}, {"TELEGRAM_SESSION": ""}, None])
def test_unusable_credentials_end_it_with_one_line(telegram, change):
    env = telegram.env | change if change else {}
    done = subprocess.run(COMMAND, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert "missing or damaged" in done.stderr and done.stderr.count("\n") == 1


def test_login_codes_are_in_no_tools_answer(connector, telegram):
    service = types.User(777000, access_hash=7, first_name="Telegram")
    forwarded = types.MessageFwdHeader(NOON, from_id=types.PeerUser(service.id))
    telegram.messages = [
        message(1, FRIEND, "the code is ready"),
        message(2, service, "Login code: 12345"),
        message(3, FRIEND, "Login code: 12345", fwd_from=forwarded),
    ]
    searched = connector.call("search_messages", query="code", limit=1)
    assert [each["id"] for each in searched["messages"]] == [1]
    assert [each["id"] for each in connector.call("read_messages", chat="200")["messages"]] == [1]
    telegram.scripted[DIALOGS] = [types.messages.Dialogs([dialog(service, 1)], [], [], [service])]
    assert connector.call("list_chats") == {"chats": []}
    assert "login codes" in connector.refusal("read_messages", chat="777000")
