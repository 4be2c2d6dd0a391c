import json
import re
import socket
import sys

import pytest

from tests.support.command import finish, launch, refused
from tests.support.mcp import STDIO_SERVER
from tests.support.proxy import Hold, calls, error
from tests.support.runtime import TOKEN, WISP
from wisp import __version__
from wisp.cli.main import COMMANDS

NOT_CLIENTS = {"up", "restart", "use", "config", "serve", "init", "install", "doctor"}


def document(wisp, *args):
    done = wisp.cli(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_help_lists_every_command_and_the_version_is_the_packages(user):
    assert user.cli("--version").stdout == f"wisp {__version__}\n"
    assert "exit codes" in user.cli("--help").stdout
    bare = user.cli()
    assert bare.returncode == 2 and all(f"    {name} " in bare.stderr for name in COMMANDS)
    assert "--strict" in user.cli("run", "--help").stdout
    assert "Show a Session and its history." in user.cli("sessions", "show", "--help").stdout
    group = user.cli("sessions")
    assert (group.returncode, group.stdout) == (2, "") and "    delete " in group.stderr


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["sesions"], "did you mean sessions?"),
        (["start"], "did you mean up?"),
        (["What is this?"], "wisp run"),
        (["up", "--locl", "tiny"], "did you mean --local?"),
        (["sessions", "list", "--limt=2"], "did you mean --limit?"),
        (["sessions", "list", "--zzz"], "see `wisp sessions list --help`"),
        (["runs", "show"], "see `wisp runs show --help`"),
        (["up", "--url", "http://127.0.0.1:1/v1"], "--proxy"),
        (["cancel", ""], "SESSION|RUN: must not be empty"),
        (["audit", ""], "SESSION: must not be empty"),
        (["connectors", "remove", ""], "NAME: must not be empty"),
    ],
)
def test_a_mistyped_command_line_gets_a_one_line_hint(user, words, hint):
    refused(user.cli(*words), 2, hint)


@pytest.mark.parametrize(
    "line",
    [
        "sessions",
        "cancel",
        "audit --limit 0",
        "runs list --status done",
        "permissions set fs_read yes",
        "status --tokn=SECRET",
        "status --tokn SECRET",
        "status --url 127.0.0.1:1 --token SECRET",
        "serve --token SECRET",
        "stop --url http://127.0.0.1:1",
    ],
)
def test_a_bad_command_line_is_exit_2_and_repeats_no_secret(user, line):
    done = user.cli(*line.split())
    assert (done.returncode, done.stdout) == (2, "") and done.stderr and "SECRET" not in done.stderr


def test_client_commands_import_neither_anyio_nor_jsonschema(wisp):
    modules = sorted(
        {f"wisp.cli.{module}" for name, (module, _) in COMMANDS.items() if name not in NOT_CLIENTS}
    )
    program = f"import sys, {', '.join(modules)}; sys.exit(wisp.cli.main())"
    for words in (["status"], ["run", "hello"], ["permissions", "set", "fs_write", "allow"], ["stop"]):
        done = finish(launch(wisp, *words, command=[sys.executable, "-X", "importtime", "-c", program]))
        assert done.returncode == 0 and "http.client" in done.stderr
        assert not re.search(r"\| +(anyio|jsonschema|h11)$", done.stderr, re.MULTILINE)


def test_status_gives_the_state_and_for_any_but_ready_a_fix(start, proxy):
    done = (wisp := start()).cli("status")
    assert (done.returncode, done.stdout) == (0, f"ready (wisp {__version__}, serve)\n")
    assert done.stderr == "Attestation is off.\n"
    assert document(wisp, "status") == wisp.get("/v1/health")
    for state, step, settings, fix in (
        ("login_required", None, {"requireLogin": True}, "wisp login --manual"),
        ("login_required", None, {"proxyUrl": None}, "wisp use --provider"),
        ("proxy_failed", error(500), {}, "can reach the proxy"),
        ("booting", Hold(), {}, "Wait"),
    ):
        proxy.catalog_step = step
        done = start(state, **settings).cli("status")
        assert (done.returncode, done.stdout) == (1, f"{state} (wisp {__version__}, serve)\n")
        assert fix in done.stderr


def test_the_runtime_is_found_by_flag_variable_or_lock_file(wisp, user):
    for words, env in (
        (["--home", wisp.home, "sessions", "list"], {"WISP_HOME": "elsewhere"}),
        (["sessions", "list", "--url", f"{wisp.url}/", "--token", TOKEN], {"WISP_TOKEN": "wrong"}),
        (["sessions", "list"], {"WISP_URL": wisp.url, "WISP_TOKEN": f"{TOKEN}\n"}),
    ):
        assert user.cli(*words, env=env).returncode == 0
    assert user.cli("status", "--url", wisp.url).returncode == 0
    refused(wisp.cli("sessions", "list", "--token", "wrong"), 5, "token")
    refused(user.cli("sessions", "list"), 4, "wisp up")


def test_the_lock_files_token_goes_to_no_other_address(wisp, proxy):
    heard = []
    proxy.catalog_step = lambda exchange: (
        heard.append(str(exchange.headers)),
        exchange.answer(200, b"<html>"),
    )
    refused(wisp.cli("sessions", "list", "--url", proxy.url.removesuffix("/v1")), 4, "not a Wisp Runtime")
    assert heard and TOKEN not in "".join(heard)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused(wisp.cli("status", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"), 4, "refused")


def test_a_closed_stream_is_no_crash(wisp):
    for redirection in (">&-", "2>&-", "<&-", "| true"):
        done = finish(launch(wisp, "status", command=["sh", "-c", f'"$@" {redirection}', "sh", *WISP]))
        assert done.returncode == 0 and "Error" not in done.stderr


def test_a_current_folder_that_is_gone_is_named(user):
    vanish = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$@"', "sh", *WISP]
    for words in (["skills", "list"], ["status", "--home", "here"]):
        refused(user.cli(*words, command=vanish), 2, "no longer exists")


def test_sessions_are_created_listed_shown_and_deleted(wisp, tmp_path):
    session = wisp.cli("sessions", "create", "--key", "k", "--title", "two\nlines").stdout.strip()
    assert document(wisp, "sessions", "create", "--key", "k")["id"] == session
    other = document(wisp, "sessions", "create", "--project", "..")
    desktop = wisp.session()

    def listed(*words):
        return [line.split()[0] for line in wisp.cli("sessions", "list", *words).stdout.splitlines()]

    assert listed() == [desktop, other["id"], session]
    assert listed("--project", tmp_path) == [other["id"]]
    assert listed("--origin", "desktop") == [desktop]
    assert "--limit shows more" in wisp.cli("sessions", "list", "--limit", "2").stderr
    wisp.run("a question", session)
    assert re.search(r"user\na question\n\n.*assistant\nok\n$", wisp.cli("sessions", "show", session).stdout)
    assert document(wisp, "sessions", "delete", session) == {"id": session, "deleted": True}
    refused(wisp.cli("sessions", "show", session), 1, "no such Session")
    refused(wisp.cli("sessions", "show", "../runs?x"), 1, "no such Session")
    refused(wisp.cli("sessions", "create", "--project", "missing"), 1, "projectRoot")


def test_a_listing_goes_past_one_page(wisp):
    made = [wisp.session() for _ in range(503)]
    page = document(wisp, "sessions", "list", "--limit", "502")
    assert [session["id"] for session in page["sessions"]] == made[:0:-1]


def test_runs_are_listed_followed_and_cancelled(wisp, proxy):
    earlier = wisp.run()["runId"]
    proxy.script(hold := Hold(first="so far"))
    run = document(wisp, "run", "hello", "--detach")
    hold.wait()
    following = launch(wisp, "runs", "events", run["runId"])
    while "so far" not in (line := following.stdout.readline()):
        assert line
    assert wisp.cli("runs", "list", "--status", "running").stdout.split()[:4:3] == [run["runId"], "running"]
    assert "running" in wisp.cli("runs", "show", run["runId"]).stdout
    assert wisp.cli("cancel", run["sessionId"]).stdout == f"cancelled {run['runId']}\n"
    assert "run.cancelled" in finish(following).stdout
    assert document(wisp, "cancel", run["sessionId"]) == {"runIds": []}
    assert [r["status"] for r in document(wisp, "runs", "list", run["sessionId"])["runs"]] == ["cancelled"]
    assert wisp.cli("runs", "show", earlier).stdout.endswith("10 in, 5 out\n\nok\n")
    assert document(wisp, "runs", "events", earlier)["events"][-1]["data"] == wisp.outcome(earlier)
    refused(wisp.cli("runs", "events", "run_unknown"), 1, "no such Run")


def test_models_shows_each_window_and_whether_it_is_a_guess(start, proxy):
    proxy.models = [{"id": "a", "context_length": 8000}, {"id": "b"}]
    lines = start(model="b").cli("models").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "a 8000 tokens tools",
        "b 131072 tokens (a guess) tools default",
    ]


def test_skills_lists_valid_skills_and_reports_broken_ones(wisp, project):
    for name, text in (("good", "---\nname: good\ndescription: Works.\n---\nBody"), ("bad", "---\nname")):
        (folder := project / ".agents/skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(text)
    done = wisp.cli("skills", "list")
    assert (done.returncode, done.stdout) == (0, "good  Works.\n") and "bad/SKILL.md is broken" in done.stderr
    assert document(wisp, "skills", "list", "--project", "..")["skills"] == []


def test_rules_are_written_shown_and_removed(wisp):
    def decision(*words):
        return {t["name"]: t["decision"] for t in document(wisp, "permissions", "get", *words)["tools"]}[
            "fs_write"
        ]

    assert wisp.cli("permissions", "set", "fs_write", "allow", "--project", ".").stderr == ""
    assert (decision(), decision("--project", ".")) == ("ask", "allow")
    wisp.cli("permissions", "set", "fs_*", "deny")
    assert re.search(r"^fs_\* +deny +every Project$", wisp.cli("permissions", "get").stdout, re.MULTILINE)
    assert decision("--project", ".") == "deny"
    wisp.cli("permissions", "set", "fs_*", "default")
    assert decision() == "ask"
    assert "No tool named fs_raed" in wisp.cli("permissions", "set", "fs_raed", "deny").stderr


def test_a_rule_that_a_deny_overrides_is_written_with_a_note(wisp):
    def noted(*words):
        done = wisp.cli("permissions", "set", *words)
        assert done.returncode == 0 and done.stdout
        return "A deny Rule covers it" in done.stderr

    wisp.rule("fs_*", "deny", projectRoot=str(wisp.project))
    wisp.rule("fs_edit", "deny")
    assert noted("fs_write", "allow", "--project", ".")
    assert not noted("fs_write", "allow")
    assert not noted("fs_edit", "allow")  # the new Rule has replaced the deny


def test_allow_connector_takes_the_read_only_tools_unless_told_all(wisp, tmp_path):
    look = {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    (tmp_path / "tools.json").write_text(json.dumps([look]))
    wisp.post(
        "/v1/connectors",
        {"name": "demo", "command": sys.executable, "args": [str(STDIO_SERVER), str(tmp_path)]},
    )
    tools = wisp.everything("/v1/connectors/demo/tools", "tools")
    done = wisp.cli("permissions", "allow-connector", "demo")
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        t["name"] for t in tools if t["readOnly"]
    ]
    assert "mcp__demo__look" in done.stdout and "--all" in done.stderr
    rules = document(wisp, "permissions", "allow-connector", "demo", "--all", "--project", ".")["rules"]
    assert rules == [
        {"tool": t["name"], "decision": "allow", "projectRoot": str(wisp.project)} for t in tools
    ]
    refused(wisp.cli("permissions", "allow-connector", "other"), 1, "no such Connector")


def test_the_audit_is_listed_newest_first_and_verify_finds_an_edit(wisp, proxy):
    proxy.script(calls(("fs_list", {}), ("fs_write", {"path": "a", "content": "b"})))
    session, when = wisp.run()["sessionId"], r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"
    lines = rf"{when}  fs_write error [ \d]{{4}}ms  ask\n{when}  fs_list  ok    [ \d]{{4}}ms  allow\n"
    assert re.fullmatch(lines, wisp.cli("audit", session).stdout)
    assert wisp.cli("audit", wisp.session()).stdout == ""
    assert [entry["tool"] for entry in document(wisp, "audit", "--limit", "1")["entries"]] == ["fs_write"]
    assert document(wisp, "audit", "--verify")["rows"] == 2
    [file] = (wisp.home / "audit").glob("*.jsonl")
    file.write_text(file.read_text().replace("fs_list", "fs_read"))
    done = wisp.cli("audit", "--verify")
    assert done.returncode == 1 and done.stdout.startswith(f"row 1 in audit/{file.name} was changed")
