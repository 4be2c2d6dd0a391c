import json
import os
import shutil
import sys

import pytest

from tests.support.mcp import STDIO_SERVER, scripted
from tests.support.mcp_http import HttpServer
from tests.support.proxy import call


def test_a_command_typed_in_a_terminal_works_from_a_runtime_with_another_path(
    prepare, proxy, project, tmp_path
):
    wisp = prepare(env={"PATH": "/usr/bin:/bin"}).start()
    (programs := tmp_path / "my programs").mkdir()
    (programs / "runner").symlink_to(sys.executable)
    shutil.copy(STDIO_SERVER, project / "my server.py")
    (project / "untidy").mkdir()
    shell = {"PATH": f"{programs}:.:/bin", "COPIED": "from the shell"}

    added = wisp.cli(
        *("connectors", "add", "demo", "--stdio", "runner 'my server.py' . untidy", "--project", "."),
        *("--env", "COPIED", "--env", "GIVEN=a=b", "--json"),
        env=shell,
    )

    view = json.loads(added.stdout)
    assert view["command"] == str(programs / "runner")
    assert view["args"] == [str(project / "my server.py"), str(project), "untidy"]
    wisp.rule("mcp__demo__*")
    proxy.script(call("mcp__demo__whoami"))
    wisp.run()
    for expected in (f'"PATH": "{programs}:/bin"', '"COPIED": "from the shell"', '"GIVEN": "a=b"'):
        assert expected in proxy.results[0]


def test_headers_come_from_flags_and_stdin_and_are_not_shown(wisp):
    with HttpServer() as web:
        flags = ("--http", web.url, "--header", "X-Team:ops: night", "--header-stdin")
        added = wisp.cli(
            "connectors", "add", "web", *flags, input="\ufeffAuthorization: Bearer s3cret\r\n\r\n"
        )
        shown = wisp.cli("connectors", "show", "web")
    [(_, headers)] = web.got("initialize")
    assert (headers["authorization"], headers["x-team"]) == ("Bearer s3cret", "ops: night")
    assert "mcp__web__act" in shown.stdout
    assert "s3cret" not in added.stdout + added.stderr + shown.stdout + wisp.log


def test_a_connector_is_enabled_disabled_listed_and_removed(wisp, project, tmp_path):
    def projects_after(*args):
        return json.loads(wisp.cli("connectors", *args, "--json").stdout)["projects"]

    wisp.post("/v1/connectors", scripted(tmp_path))
    assert projects_after("enable", "demo") == [str(tmp_path), str(project)]
    assert projects_after("disable", "demo", "--project", "..") == [str(project)]
    listed = wisp.cli("connectors", "list").stdout.split()
    assert (listed[:2], listed[-1]) == (["demo", "idle"], str(project))
    assert wisp.cli("connectors", "remove", "demo").returncode == 0
    again = wisp.cli("connectors", "remove", "demo")
    assert (again.returncode, again.stderr) == (1, "wisp: There is no such Connector.\n")


def test_show_says_why_a_server_is_down(wisp, tmp_path):
    (tmp_path / "broken").touch()
    wisp.post("/v1/connectors", scripted(tmp_path))
    shown = wisp.cli("connectors", "show", "demo")
    assert shown.returncode == 1
    assert "cannot open the store" in shown.stdout
    assert "exited with code 1" in shown.stderr


def test_telegram_does_not_sign_in_when_it_could_not_be_added(wisp, tmp_path):
    wisp.post("/v1/connectors", scripted(tmp_path, name="telegram"))
    done = wisp.cli("connectors", "add", "telegram")
    assert (done.returncode, done.stderr) == (
        1,
        "wisp: telegram is added already: remove it to sign in again\n",
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--stdio CMD or --http URL"),
        (["--stdio", " "], "needs a command"),
        (["--stdio", "sh 'open"], "no closing quotation"),
        (["--stdio", "no-such-runner -y server"], "no-such-runner is not on PATH (/"),
        (["--stdio", os.devnull], "is not executable"),
        (["--stdio", "TOKEN=s3cret sh"], "variables go in --env"),
        (["--stdio", "sh", "--env", "s3cret"], "--env takes NAME=VALUE"),
        (["--stdio", "sh", "--header", "A: s3cret"], "go with --http"),
        (["--http", "http://127.0.0.1:1", "--env", "A=s3cret"], "goes with --stdio"),
        (["--http", "http://127.0.0.1:1", "--header", "Bearer s3cret"], "a header must look like"),
        (["--http", "http://127.0.0.1:1", "--header-stdin"], "no header on stdin"),
    ],
)
def test_a_command_line_that_cannot_work_is_explained_without_its_secrets(prepare, flags, words):
    done = prepare().cli("connectors", "add", "demo", *flags)
    assert done.returncode == 2
    assert words in done.stderr
    assert "s3cret" not in done.stderr


def test_allow_connector_leaves_denied_tools_denied_and_says_so(wisp, project, tmp_path):
    def allow(*flags):
        done = wisp.cli("permissions", "allow-connector", "demo", "--all", *flags)
        assert done.returncode == 0 and "mcp__demo__ask" in done.stdout
        guarded, skipped = done.stderr.replace("mcp__demo__", "").splitlines()
        assert guarded.startswith("These send")
        assert "echo" not in guarded
        return skipped.removeprefix("Skipped, since a Rule denies them: ")

    wisp.post("/v1/connectors", scripted(tmp_path))
    wisp.rule("mcp__demo__echo", "deny")
    wisp.rule("mcp__demo__f*", "deny")
    wisp.rule("mcp__demo__die", "deny", projectRoot=str(project))
    assert allow() == "echo, flood, freeze."
    assert allow("--project", ".") == "die, echo, flood, freeze."
    assert [rule["decision"] for rule in wisp.get("/v1/permissions")["rules"]].count("deny") == 3
