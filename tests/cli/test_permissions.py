"""`--arg`, `--trusted-only` and trusted Connectors on the command line."""

import json
import shlex

import pytest

from tests.support.command import refused
from tests.support.mcp import scripted
from tests.support.proxy import call


def allow(wisp, tool, *words, decision="allow"):
    return wisp.cli("permissions", "set", tool, decision, *words)


def test_a_rule_is_narrowed_shown_and_removed(wisp):
    values = ["--arg", "chat=ops", "--arg", "chat=a=b", "--arg", "silent=true"]
    assert allow(wisp, "mcp__chat__send", *values, "--trusted-only").stderr == ""
    assert 'chat="a=b"|"ops" silent="true"|true trusted only\n' in wisp.cli("permissions", "get").stdout
    allow(wisp, "mcp__chat__send", *values, decision="default")
    assert "mcp__chat__send" not in wisp.cli("permissions", "get").stdout
    assert "wider Rule" in allow(wisp, "fs_read", "--arg", "path=2026").stderr


def test_a_wider_rule_that_taint_ends_is_described_as_such(wisp):
    for flags in (["--trusted-only"], []):
        allow(wisp, "mcp__web__fetch", *flags)
        assert "until the Session is tainted" in allow(wisp, "mcp__web__fetch", "--arg", "url=a").stderr
    allow(wisp, "mcp__web__fetch", "--even-if-tainted")
    assert "with any arguments: " in allow(wisp, "mcp__web__fetch", "--arg", "url=a").stderr


def test_a_number_matches_with_quotes_or_without_unless_its_type_is_given(wisp):
    texts = ["a=-100", "b=007", "c=1e3", "d=NaN", "e=null", "f=", 'g="x"', "h:=5", 'i:="5"', "j:=false"]
    rule = json.loads(allow(wisp, "mcp__a__b", "--json", *(f"--arg={text}" for text in texts)).stdout)
    assert json.dumps([*rule["args"].values()]) == json.dumps(
        [["-100", -100], ["007"], ["1e3"], ["NaN"], ["null"], [""], ['"x"'], [5], ["5"], [False]]
    )


@pytest.mark.parametrize(
    "line", ["allow --arg a", "allow --arg =a", "allow --arg a:=[]", "deny --arg a=b", "ask --trusted-only"]
)
def test_a_narrowing_that_means_nothing_is_exit_2(user, line):
    refused(user.cli("permissions", "set", "fs_write", *line.split()), 2, "--arg")


def test_a_connector_is_trusted_from_the_start_or_later(wisp, proxy, tmp_path):
    def taints():
        proxy.script(call("mcp__demo__echo"))
        return wisp.get(f"/v1/sessions/{wisp.run()['sessionId']}")["tainted"]

    server = scripted(tmp_path)
    line = shlex.join([server["command"], *server["args"]])
    added = wisp.cli("connectors", "add", "demo", "--stdio", line, "--project", ".", "--trusted")
    wisp.rule("mcp__demo__echo")
    assert added.stdout.endswith("  trusted\n") and not taints()
    assert not wisp.cli("connectors", "distrust", "demo").stdout.endswith("  trusted\n") and taints()
    assert wisp.cli("connectors", "trust", "demo").stdout.endswith("  trusted\n") and not taints()


def test_allow_connector_leaves_a_narrowed_rule_as_it_is(wisp, tmp_path):
    wisp.post("/v1/connectors", scripted(tmp_path))
    wisp.rule("mcp__demo__echo", trustedOnly=True)
    done = wisp.cli("permissions", "allow-connector", "demo", "--all", "--project", ".")
    assert "mcp__demo__echo " not in done.stdout and "narrowed Rule: mcp__demo__echo." in done.stderr
