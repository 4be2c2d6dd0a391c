"""The reference is complete, and the manual's commands and programs run as they are written."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support.command import finish, launch, user  # noqa: F401
from tests.support.counterparts import need
from tests.support.document import DOCUMENT
from tests.support.proxy import Hold, call, error
from tests.support.receiver import Receiver
from tests.support.runtime import CHECKOUT
from wisp import config
from wisp.cli.main import COMMANDS

REFERENCE = (CHECKOUT / "docs/reference.md").read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / "docs" / page).read_text(), re.M | re.S)


def leaves(parser, words):
    """Each command that can be run, with its own flags."""
    flags = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
    groups = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
    if not groups:
        yield words, flags
    for group in groups:
        for name, child in group.items():
            yield from leaves(child, f"{words} {name}")


def commands():
    for name, (module, _) in COMMANDS.items():
        getattr(import_module(f"wisp.cli.{module}"), f"define_{name}")(parser := argparse.ArgumentParser())
        parser.format_help()
        yield from leaves(parser, f"wisp {name}")


def test_the_reference_has_every_route_and_no_other():
    routes = {f"{method.upper()} {path}" for path, item in DOCUMENT["paths"].items() for method in item}
    assert set(re.findall(r"^\| `([A-Z]+ /\S+)`", REFERENCE, re.M)) == routes


def test_the_reference_has_every_setting_with_its_default_and_no_other():
    table = REFERENCE.partition("## Settings")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?", table, re.M))
    assert listed == {
        key: json.dumps(rule["default"]) if "default" in rule else "" for key, rule in config.KEYS.items()
    }


def test_the_reference_has_every_command_with_each_of_its_flags():
    for words, flags in commands():
        # Its row in a table, or a table of its own.
        place = re.search(rf"^\| `{words}` \| \|\n(\|.*\n)+|^\|[^|]*`{words}[ `].*", REFERENCE, re.M)
        assert place, words
        assert flags <= set(re.findall(r"--[a-z-]+", place[0])), words


def test_the_reference_has_the_common_options(user):  # noqa: F811
    flags = set(re.findall(r"^  (?:-h, )?(--[a-z]+)", user.cli("--help").stdout, re.M))
    assert len(flags) > 5 and flags <= set(re.findall(r"--[a-z]+", REFERENCE.partition("\n### ")[0]))


def test_the_curl_page_runs(wisp, proxy):
    need(shutil.which("curl") and shutil.which("jq"), "curl and jq are not installed")
    proxy.script(call("fs_list"), "Recovered.", "A recap.", "Nothing is left.")
    script = "".join(blocks("curl.md", "sh"))
    done = finish(launch(wisp, command=["bash", "-euo", "pipefail", "-c", script], env={"no_proxy": "*"}))
    assert (done.returncode, done.stderr) == (0, "")
    for expected in (
        '"ready":true',
        '"text": "Recovered."',
        "Idempotent-Replayed: true",
        "A recap.\n",
        "event: run.completed",
        "completed\n204\n",
        "assistant: Nothing is left.\nSlow checkout\n",
        '{"name":"fs_write","sends":false,"decision":"allow","guarded":false}',
        '"tool": "fs_list"',
        "true\nscripted\noff\noff\n",
        "wisp_state",
    ):
        assert expected in done.stdout
    assert len(proxy.requests) == 4 and "for the night shift" in str(proxy.requests[2])
    assert wisp.get("/v1/sessions")["sessions"] == []


def test_the_adapter_rides_out_a_crash_and_repeats_nothing(start, proxy, tmp_path):
    wisp = start()
    (adapter := tmp_path / "adapter.py").write_text(blocks("adapters.md", "python")[0])
    messages = [{"thread": "ops", "id": number, "text": f"message {number}"} for number in (1, 2, 1, 3)]
    (inbox := tmp_path / "inbox").write_text("".join(f"{json.dumps(message)}\n" for message in messages))
    proxy.script(call("fs_list"), hold := Hold(), "first", "second", error(402))
    with inbox.open() as lines:
        running = launch(wisp.holder("lines", "run"), ".", command=[sys.executable, adapter], stdin=lines)
    hold.wait()
    wisp.kill()
    wisp.start()
    replies = [json.loads(line) for line in finish(running).stdout.splitlines()]
    assert [(reply["replyTo"], reply.get("text")) for reply in replies] == [
        (1, "first"),
        (2, "second"),
        (1, "first"),
        (3, None),
    ]
    assert "quota" in replies[3]["error"]
    assert len(wisp.get("/v1/audit")["entries"]) == 1 and len(wisp.get("/v1/sessions")["sessions"]) == 1


@pytest.fixture
def shell(user):  # noqa: F811
    """Runs a script as `user`, who has `wisp` on PATH."""
    (command := user.folder / "programs/wisp").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m wisp "$@"')
    command.chmod(0o755)

    def shell(script, env=user.env):
        done = subprocess.run(
            ["sh", "-ec", script], env=env, cwd=user.project, capture_output=True, text=True
        )
        assert done.returncode == 0, done
        return done.stdout

    return shell


def test_the_readmes_way_to_real_work_runs(shell, user, proxy, project):  # noqa: F811
    for name in ("pip", "npm"):  # the preset would have the real ones ask this machine's registries
        (user.folder / "programs" / name).symlink_to(shutil.which("false"))
    [work] = [block for block in blocks("../README.md", "sh") if "wisp permissions" in block]
    work = work.replace("--provider anthropic --model MODEL", f"--proxy {proxy.url} --model scripted")
    (project / "cart.py").write_text("total = 1\n")
    proxy.script("tried", call("fs_edit", path="cart.py", old="1", new="2"), "Fixed.")
    printed = shell(f"wisp up --port 0 || true\n{work}")
    assert "Fixed.\n" in printed
    assert "-total = 1\n+total = 2\n" in printed
    assert (project / "cart.py").read_text() == "total = 1\n"


def test_the_pages_on_pipelines_and_tokens_run(shell, user, proxy, project):  # noqa: F811
    need(shutil.which("git"), "git is not installed")
    shell("git init -q && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m Nothing")
    review, usage, prices = blocks("pipelines.md", "sh")
    proxy.script(call("submit_output", approved=True, problems=[]))
    shell(review, user.env | {"WISP_PROXY_URL": proxy.url})
    assert json.loads((project / "review.json").read_text()) == {"approved": True, "problems": []}
    printed = shell("\n".join([f"wisp up --port 0 --proxy {proxy.url}", *blocks("tokens.md", "sh"), usage]))
    assert "chat-bot  run  15 of 2000000 today" in printed
    shell(prices)
    assert json.loads(shell("wisp config get modelPrices"))["MODEL"]["cachedInput"] == 0.3


def test_the_deploying_page_runs(shell, user, proxy):  # noqa: F811
    setup, _lingering, agent, backups = blocks("deploying.md", "sh")
    schedule, reboot = (
        re.sub(r"^[^c~]*|@reboot|\\(?=%)", "", line) for line in blocks("deploying.md", "crontab")
    )
    proxy.script(call("ping"), call("fs_write", path="notes/a", content="b"), "Noted.", "Nothing is stuck.")

    cron = {"HOME": str(user.folder), "PATH": "/usr/bin:/bin"}
    shell(setup.replace("http://127.0.0.1:8080/v1", f"{proxy.url} --port 0"))
    shell(reboot, cron)
    assert shell(agent).endswith("Noted.\n")
    assert shell(schedule, cron) == "Nothing is stuck.\n"
    assert shell(backups).endswith(f"restored {user.folder}/restored\n")
    assert "You watch the job queue" in proxy.messages[0]["content"]


def follow(page, *numbers):
    """Those of a page's shell blocks, as one script."""
    return "".join(blocks(page, "sh")[number] for number in numbers)


def test_the_pages_on_working_in_a_folder_run(shell, proxy, project):
    need(shutil.which("jq"), "jq is not installed")
    shell(
        f"wisp up --port 0 --proxy {proxy.url}\nwisp permissions set fs_write allow\n"
        + follow("sub-agents.md", 0)
    )

    (skill := project / ".agents/skills/triage").mkdir(parents=True)
    (skill / "SKILL.md").write_text(*blocks("projects.md", "markdown"))
    shell(follow("projects.md", 0, 1, 2, 3) + follow("shell.md", 1))
    assert "Answer in French." in proxy.messages[0]["content"]
    assert "Read the thread for alert 4711," in str(proxy.messages[-1])

    proxy.script(call("fs_write", path="a.md", content="Hello\n"), "Written.")
    run = json.loads(shell("wisp run --json Write"))["runId"]
    assert "+Hello\n" in shell(follow("changes.md", 0, 1, 2).replace("RUN", run))
    assert (project / "a.md").read_text() == (project / "out/a.md").read_text() == "Hello\n"
    assert (project.parent / "copy.csv").read_text() == "month,total\n"

    shell(follow("apps.md", 0, 1))
    assert "Answer in Dutch." in str(proxy.messages)
    assert "limerick" in str(proxy.messages)
    assert "haiku" not in str(proxy.messages)


def test_the_pages_on_rules_and_watching_run(shell, proxy):
    shell(f"wisp up --port 0 --proxy {proxy.url}")
    proxy.script(call("fs_list"), "Summarised.")
    shell(follow("rules-and-audit.md", 0, 1, 2))
    newest_hash = shell("ROWS=1\n" + follow("rules-and-audit.md", 3)).split()[0]
    assert newest_hash in shell("wisp audit --verify")

    assert "run.completed" in shell(follow("watching.md", 0, 1))

    with Receiver() as receiver:
        add, test = follow("webhooks.md", 0).splitlines()
        for command in (add, "KEY=hush\n" + follow("webhooks.md", 1)):
            printed = shell(command.replace("https://bot.example.com", receiver.url))
            receiver.secret = re.search(r"whsec_\S+", printed)[0]
            shell(test.replace("ID", re.search(r"whk_\w+", printed)[0]))
        assert "Bearer hush" in str(receiver.wait(2))


@pytest.mark.parametrize(
    "page", sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]), ids=lambda page: page.stem
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
