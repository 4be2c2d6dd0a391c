"""Signing in, in a real process, against the stand-in data centre."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

pytest.importorskip("telethon")

from telethon import functions, types

from tests.support.telegram import API_HASH, API_ID, CODE, HANG_UP, Telegram
from wisp.system.process import wisp_command

# A blank session would dial Telegram itself, so here it starts out with the stand-in's address and key.
REDIRECT = """
import json, os, sys
from telethon import sessions

real = sessions.StringSession
sessions.StringSession = lambda saved: real(os.environ["TELEGRAM_SESSION"])
"""
SIGN_IN = f"""{REDIRECT}
import signal
from wisp.cli.terminal.telegram import sign_in
from wisp.failures import WispError

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
if "NO_EXTRA" in os.environ:
    sys.modules["telethon"] = None
try:
    print(json.dumps(sign_in()))
except WispError as error:
    sys.exit(f"refused: {{error}}")
except KeyboardInterrupt:
    sys.exit(130)
"""
ACCOUNT = [str(API_ID), API_HASH, "+15550100"]


@pytest.fixture
def telegram():
    with Telegram() as server:
        server.signed_in = False
        yield server


def sign_in(telegram, *answers, **env):
    typed = "".join(answer + "\n" for answer in answers)
    command = [sys.executable, "-c", SIGN_IN]
    done = subprocess.run(command, env=telegram.env | env, input=typed, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_signing_in_gives_a_connector_that_works(telegram, tmp_path):
    done = sign_in(telegram, f" {API_ID}\r", API_HASH + " ", "+1 (555) 01-00", "24 680")
    connector = json.loads(done.stdout)
    assert connector["env"] == telegram.env
    (asked,) = telegram.received(functions.auth.SendCodeRequest)
    assert (asked.phone_number, asked.api_id, asked.api_hash) == ("15550100", API_ID, API_HASH)
    call = json.dumps({"id": 1, "method": "tools/call", "params": {"name": "list_chats"}})
    command = [*wisp_command(), *connector["args"]]
    answer = subprocess.check_output(command, env=connector["env"], input=call, text=True, cwd=tmp_path)
    assert len(json.loads(answer)["result"]["structuredContent"]["chats"]) == 3


def test_the_documented_commands_add_it_and_allow_only_reading(wisp, telegram):
    add = [sys.executable, "-c", f"{REDIRECT}from wisp.cli import main; sys.exit(main())"]
    add += ["connectors", "add", "telegram", "--project", "."]
    typed = "\n".join([*ACCOUNT, CODE])
    subprocess.run(add, env=wisp.env | telegram.env, cwd=wisp.project, input=typed, text=True, check=True)
    assert wisp.cli("permissions", "allow-connector", "telegram", "--project", ".").returncode == 0
    rules = wisp.get("/v1/permissions", projectRoot=wisp.project)["rules"]
    allowed = {rule["tool"].removeprefix("mcp__telegram__") for rule in rules if "mcp__" in rule["tool"]}
    assert allowed == {"list_chats", "read_messages", "search_messages"}


def test_mistyped_answers_are_asked_again_and_a_password_is_taken_exactly(telegram):
    telegram.password = " pass-wörd "
    done = sign_in(telegram, "abc", *ACCOUNT, "11111", CODE, "pass-wörd", "", " pass-wörd ")
    assert done.returncode == 0 and telegram.signed_in
    assert all(said in done.stderr for said in ("must be a number", "not the code", "not the password"))
    assert len(telegram.received(functions.auth.SendCodeRequest)) == 1


@pytest.mark.parametrize(
    ("answers", "reply", "said"),
    [
        ([], None, "The input ended at the question: API id"),
        ([str(API_ID), "a", "b", "c"], None, "No usable answer was given to the question: API hash"),
        (ACCOUNT, None, "The input ended at the question: The code"),
        ([*ACCOUNT, "1", "2", "3"], None, "That is not the code"),
        (ACCOUNT, types.RpcError(400, "API_ID_INVALID"), "Telegram does not know that API id"),
        (ACCOUNT, types.RpcError(420, "FLOOD_WAIT_3600"), "Telegram asks for a wait of 3600 seconds"),
    ],
    ids=["no-input", "bad-hash", "no-code", "wrong-codes", "unknown-api-id", "flood"],
)
def test_each_fault_is_one_clear_sentence(telegram, answers, reply, said):
    telegram.scripted[functions.auth.SendCodeRequest] = [reply] if reply else []
    done = sign_in(telegram, *answers)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"refused: {said}" in done.stderr


def test_a_connection_lost_on_the_way_is_made_again(telegram):
    telegram.scripted[functions.auth.SignInRequest] = [HANG_UP]
    assert sign_in(telegram, *ACCOUNT, CODE).returncode == 0


def test_the_missing_extra_is_named_before_any_question(telegram):
    said = sign_in(telegram, NO_EXTRA="1").stderr
    assert said.startswith("refused: ") and "wisp-runtime[telegram]" in said


def test_a_terminal_shows_no_secret_and_ctrl_c_ends_a_prompt(telegram):
    telegram.password = "secret"
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", SIGN_IN]
    pipes = {"stdin": terminal, "stderr": terminal, "start_new_session": True}
    with subprocess.Popen(command, env=telegram.env, **pipes) as child:
        os.close(terminal)
        shown = ""
        try:
            prompts = ["id: ", "hash: ", "number: ", "sent: ", "password: "]
            for prompt, answer in zip(prompts, [*ACCOUNT, CODE, None], strict=True):
                while not shown.endswith(prompt):
                    shown += os.read(screen, 4096).decode()
                if answer:
                    os.write(screen, answer.encode() + b"\n")
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()
            os.close(screen)
    assert "+15550100" in shown and API_HASH not in shown and CODE not in shown


@pytest.mark.parametrize("installer", ["import wisp.install", "from wisp.system import install"])
def test_a_connector_that_an_earlier_release_stored_is_migrated(wisp, telegram, installer):
    args = ["-P", "-c", installer, "/gone/site-packages", "wisp.connectors.telegram"]
    old = {"name": "telegram", "command": "/gone/python", "args": args, "env": telegram.env, "cwd": "/"}
    old |= {"projects": [str(wisp.project)], "trusted": True}
    (file := wisp.home / "connectors.json").write_text(json.dumps({"format": 1, "connectors": [old]}))
    assert len(wisp.restart().get("/v1/connectors/telegram/tools")["tools"]) == 4
    new = old | {"command": "wisp", "args": ["connectors", "serve", "telegram"]}
    assert json.loads(file.read_text())["connectors"] == [new]
