"""`wisp connectors import`, on the files of Claude Desktop, Claude Code, Codex, Cursor and VS Code."""

import json
import random
import re
import shutil

import pytest

from tests.support.command import Terminal, refused
from wisp.cli.commands.connectors import importing, server_list
from wisp.cli.exits import Exit

SH = shutil.which("sh")
VS_CODE = """\
// Servers for this folder
{
  "inputs": [
    {"id": "key", "type": "promptString", "description": "The API key", "password": true},
    {"id": "zone", "type": "pickString", "options": ["eu", {"label": "US", "value": "us"}], "default": "eu"},
  ],
  "servers": {
    "localTools": { /* built here */
      "type": "stdio",
      "command": "${workspaceFolder}${/}serve",
      "args": ["--port", 8080, "${workspaceFolderBasename}", "a//b, ]",],
      "cwd": "${workspaceFolder}",
      "envFile": "${workspaceFolder}/.env",
      "env": {"KEY": "${input:key}", "RETRIES": 3, "DROPPED": null, "BOTH": "${env:MINE}"},
    },
    "docs": {
      "type": "http",
      "url": "https://${input:zone}.docs.invalid/mcp",
      "headers": {"Authorization": "Bearer ${input:key}", "Content-Type": "application/json"}
    },
  },
}
"""
CODEX = """\
model = "some-model"

[projects."/srv/app"]
trust_level = "trusted"

[mcp_servers.local]
command = "sh"
args = ["${MINE}", 8080, 1.50]
env = { A = "b" }
env_vars = ["MINE", "NOT_SET", { name = "ORG", source = "local" }]
disabled_tools = ["erase"]

[mcp_servers.docs]
url = "https://a.invalid/mcp"
bearer_token_env_var = "MINE"
http_headers = { X-Zone = "eu", authorization = "old" }
env_http_headers = { X-Org = "ORG" }

[mcp_servers.off]
command = "sh"
enabled = false

[mcp_servers.locked]
url = "https://a.invalid/mcp"
bearer_token_env_var = "NOT_SET"
"""


@pytest.fixture
def wisp(reused):
    yield reused
    for name in stored(reused):
        reused.request("DELETE", f"/v1/connectors/{name}")


def stored(wisp):
    """The Connectors on disk, where their secrets can be seen."""
    file = wisp.home / "connectors.json"
    return (
        {each["name"]: each for each in json.loads(file.read_text())["connectors"]} if file.exists() else {}
    )


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def bring(wisp, path, *flags, code=0, **env):
    """Import, and give the reason for each skip, and all that was printed with its rows joined."""
    done = wisp.cli("connectors", "import", path, "--yes", "--json", *flags, env=env)
    assert done.returncode == code, done.stderr
    skipped = {each["source"]: each["reason"] for each in json.loads(done.stdout)["skipped"]}
    return skipped, re.sub(r"\n(  \|)?>", "", done.stderr) + done.stdout


@pytest.fixture
def vs_code(project):
    write(project / "serve", "#!/bin/sh\n").chmod(0o755)
    write(project / ".env", "export FROM_FILE='a b' # why\nBOTH=file\nDROPPED=1\n")
    return write(project / ".vscode/mcp.json", VS_CODE)


def test_vs_codes_file_is_imported_with_its_variables_and_nothing_is_allowed(wisp, vs_code, project):
    rules = wisp.get("/v1/permissions")
    skipped, said = bring(wisp, vs_code, "--input", "key=s3=cret", MINE="private")
    local, docs = stored(wisp).values()
    assert local["env"].pop("PATH") and local == {
        "name": "localtools",
        "command": str(project / "serve"),
        "args": ["--port", "8080", "project", "a//b, ]"],
        "env": {"FROM_FILE": "a b", "BOTH": "private", "KEY": "s3=cret", "RETRIES": "3"},
        "cwd": str(project),
        "projects": [],
        "trusted": False,
    }
    assert (docs["url"], docs["headers"]) == (
        "https://eu.docs.invalid/mcp",
        {"Authorization": "Bearer s3=cret"},
    )
    assert "add localtools, renamed from localTools" in said and f"{project}/serve --port 8080" in said
    assert "copied from your environment: MINE" in said and not re.search("cret|private|a b", said)
    assert (skipped, wisp.get("/v1/permissions")) == ({}, rules)

    before = stored(wisp)
    skipped, _ = bring(wisp, vs_code)
    assert ["exists" in why for why in skipped.values()] == [True, True] and stored(wisp) == before


def test_a_person_types_inputs_unseen_and_nothing_is_added_without_a_yes(wisp, vs_code):
    done = wisp.cli("connectors", "import", vs_code, "--input", "key=k", input="y\n")
    assert (done.returncode, stored(wisp)) == (2, {}) and "pass --yes" in done.stderr
    for answer, code, names in (("", 1, []), ("y", 0, ["localtools", "docs"])):
        terminal = Terminal(wisp, "connectors", "import", str(vs_code), controlling=True, env={"MINE": ""})
        for times, value in enumerate(["hunter2", "us"], 1):
            terminal.expect("(not shown): ", times)
            terminal.type(f"{value}\n")
        assert "hunter2" not in terminal.expect("[y/N] ")
        terminal.type(f"{answer}\n")
        assert (terminal.finish().returncode, list(stored(wisp))) == (code, names)
    docs = stored(wisp)["docs"]
    assert (docs["url"], docs["headers"]) == (
        "https://us.docs.invalid/mcp",
        {"Authorization": "Bearer hunter2"},
    )


def test_claude_codes_own_file_gives_the_users_servers_and_this_projects(wisp, project):
    write(project / "server.js", "")
    servers = {
        "mine": {"command": "sh", "args": ["${A:-a}", "${B:-b}", "${B}", "$B"], "env": {"B": "${B}"}},
        "shadowed": {"command": "sh", "args": ["user"]},
        "off": {"command": "sh"},
    }
    here = {"mcpServers": {"shadowed": {"command": "sh ./server.js"}}, "disabledMcpServers": ["off"]}
    projects = {str(project): here, "/elsewhere": {"mcpServers": {"theirs": {"command": "sh"}}}, "/empty": {}}
    file = write(project / ".claude.json", {"numStartups": 4, "mcpServers": servers, "projects": projects})
    wisp.rule("mcp__mine__*")
    skipped, said = bring(wisp, file, "--project", project, A="", B="${A}")
    assert {name: (c["command"], c["args"], c["cwd"], c["projects"]) for name, c in stored(wisp).items()} == {
        "mine": (SH, ["a", "${A}", "${A}", "$B"], "/", [str(project)]),
        "shadowed": (SH, [str(project / "server.js")], "/", [str(project)]),
    }
    assert skipped == {
        "off": "it is disabled",
        "theirs": "it is for /elsewhere: import with that as --project",
    }
    assert "An earlier Rule allows mcp__mine__*" in said


@pytest.mark.parametrize(("file", "word"), [("claude_desktop_config.json", "${B}"), ("mcp.json", "b")])
def test_a_variable_that_the_server_fills_in_itself_is_left_to_it(wisp, tmp_path, file, word):
    remote = {"command": "sh", "args": ["--header", "Authorization:${AUTH}", "${B}"], "env": {"AUTH": "x"}}
    bring(wisp, write(tmp_path / file, {"mcpServers": {"remote": remote}}), B="b")
    assert stored(wisp)["remote"]["args"] == ["--header", "Authorization:${AUTH}", word]


def test_what_cannot_work_is_skipped_with_the_fix_and_the_rest_is_added(wisp, tmp_path):
    cases = [
        ({"command": "sh", "disabled": True}, "disabled"),
        ({"type": "sse", "url": "https://a.invalid/"}, "Streamable HTTP url"),
        ({"url": "https://a.invalid/sse"}, "Streamable HTTP url"),
        ({"type": "ws", "url": "wss://a.invalid/"}, "its type is neither"),
        ({"url": "unix:///a.sock"}, "must start with https://"),
        ({"url": "https://a.invalid/", "headersHelper": "sh"}, "put the values in headers"),
        ({"url": "https://a:b@a.invalid/"}, "put credentials in headers"),
        ({"command": "sh", "sandboxEnabled": True}, "no sandbox"),
        ({"command": "C:\\node.exe"}, "was not found"),
        ({"command": "sh", "cwd": "gone"}, "gone, is not a folder"),
        ({"command": "sh", "envFile": "gone"}, "No such file"),
        ({"command": "sh", "env": {"A": "${env:NOT_SET}"}}, "NOT_SET is not set"),
        ({"command": "sh", "args": ["${command:pick}"]}, "write its value"),
        ({"command": "sh", "args": ["${input:key}"]}, "--input key=VALUE"),
    ]
    servers = {str(number): entry for number, (entry, _) in enumerate(cases)}
    names = ["My_Café", "my-cafe", "MY CAFE", "検索", "x" * 30, "x" * 31, "a\x1b[2J\nadd b\u202e"]
    servers |= {name: {"command": "sh"} for name in names} | {"//": "a comment"}
    skipped, said = bring(wisp, write(tmp_path / "mcp.json", {"mcpServers": servers}), code=1)
    for number, (_, words) in enumerate(cases):
        assert words in skipped[str(number)]
    renamed = ["my-cafe-2", "my-cafe", "my-cafe-3", "server", "x" * 24, "x" * 22 + "-2", "a-2j-add-b"]
    assert list(stored(wisp)) == renamed
    assert "renamed from a<U+001B>[2J<U+000A>add b<U+202E>\n" in said


def test_secrets_written_into_a_command_or_an_address_are_stored_and_not_shown(wisp, tmp_path):
    plain = ["-y", "mcp-server-k8s-operator@1.2.3", "--no-auth", "/srv/data"]
    words = ["--api-key", "SECRET !", "--token=SECRET", "postgres://me:SECRET@db/x", "DB_PASSWORD=SECRET"]
    words += ["Authorization: Bearer SECRET", '{"apiKey": "a SECRET"}', "run --pat SECRET", "${env:MINE}"]
    url = "https://a.invalid/s/SECRET0123456789abc/123e4567-e89b-12d3-a456-426614174000?k=SECRET"
    servers = {
        "a": {"command": "sh", "args": plain + words},
        "b": {"url": url},
        "c": {"command": "KEY=SECRET x"},
    }
    _, said = bring(wisp, write(tmp_path / "mcp.json", {"mcpServers": servers}), MINE="SECRET")
    assert "SECRET" not in said and " ".join(plain) in said and "https://a.invalid/s/***/***?k=***" in said
    assert said.count("will show this line unmasked") == 2
    assert (stored(wisp)["a"]["args"], stored(wisp)["b"]["url"]) == ([*plain, *words[:-1], "SECRET"], url)


@pytest.mark.parametrize("flag", ["-c", "/c"], ids=["sh", "cmd"])
def test_a_mask_hides_no_command_in_a_shells_script(wisp, tmp_path, flag):
    scripts = ['key="$(one)" run', "run --token x;two", "run https://a.invalid/?a=`three`", "key=x|four"]
    servers = {str(n): {"command": "sh", "args": [flag, f"TOKEN=SECRET {s}"]} for n, s in enumerate(scripts)}
    _, said = bring(wisp, write(tmp_path / "mcp.json", {"mcpServers": servers}))
    assert "SECRET" not in said and [script for script in scripts if script not in said] == []


def test_add_takes_a_cwd_too(wisp, project):
    refused(wisp.cli("connectors", "add", "a", "--stdio", "sh", "--cwd", "gone"), 2, "gone is not a folder")
    wisp.cli("connectors", "add", "a", "--stdio", "sh", "--cwd", ".", cwd=project)
    assert wisp.get("/v1/connectors/a")["cwd"] == str(project)


def test_a_broken_entry_costs_only_itself(wisp, tmp_path):
    servers = {"a": {"command": ["SECRET"]}, "b": {"command": "sh"}, "c": ["SECRET"], "d": {}}
    skipped, said = bring(wisp, write(tmp_path / "mcp.json", {"mcpServers": servers}))
    assert list(stored(wisp)) == ["b"]
    assert list(skipped) == ["a", "c", "d"]
    assert "mcpServers.a.command must be text" in skipped["a"]
    assert "SECRET" not in said


def test_a_plugins_file_has_its_servers_at_the_top(wisp, tmp_path, project):
    local = {"command": "sh", "args": ["${CLAUDE_PLUGIN_ROOT}/serve", "${CLAUDE_PROJECT_DIR}"]}
    file = write(tmp_path / "plugin/.mcp.json", {"local": local, "docs": {"url": "https://a.invalid/mcp"}})
    bring(wisp, file, "--project", project)
    assert list(stored(wisp)) == ["local", "docs"]
    assert stored(wisp)["local"]["args"] == [f"{tmp_path}/plugin/serve", str(project)]


def test_codexs_file_is_imported_with_the_variables_that_it_names(wisp, tmp_path):
    skipped, said = bring(wisp, write(tmp_path / "CONFIG.TOML", CODEX), MINE="SECRET", ORG="acme")
    local, docs = stored(wisp).values()
    del local["env"]["PATH"]
    assert local["args"] == ["${MINE}", "8080", "1.50"]
    assert local["env"] == {"MINE": "SECRET", "ORG": "acme", "A": "b"}
    assert docs["headers"] == {"X-Zone": "eu", "X-Org": "acme", "Authorization": "Bearer SECRET"}
    assert skipped == {
        "off": "it is disabled",
        "locked": "the variable NOT_SET is not set: export it, and import again",
    }
    assert "not set, so left out: NOT_SET" in said
    assert "ignored: disabled_tools" in said
    assert "SECRET" not in said


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[a.SECRET]\n[a.SECRET]\n", "line 2, column 10: this is not valid TOML"),
        ('a = "SECRET', "its end: this is not valid TOML"),
        ('[otel]\nurl = "SECRET"', "[mcp_servers.NAME]"),
        ('[mcp_servers.a]\ncommand = "sh"\nargs = [2026-01-01]', "each of mcp_servers.a.args must be text"),
        pytest.param("a = " + "[" * 10**5, "nests too deeply", id="deep"),
    ],
)
def test_a_fault_in_toml_is_named_and_nothing_is_quoted(tmp_path, text, words):
    with pytest.raises(Exit, match=re.escape(words)) as error:
        server_list.read(str(write(tmp_path / "config.toml", text)), "/")
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('/* a\nb */ {"servers": {"a": "SECRET"\n "b": {}}}', "line 3, column 2: add a comma"),
        ('{"servers": {"a": {"command": "C:\\SECRET"}}}', "write each backslash twice"),
        ("{\u201cservers\u201d: {}}", "line 1, column 2: put a name in straight double quotes"),
        ("{}\n{}", "line 2, column 1: keep everything inside one pair of braces"),
        ("```json\n{}\n```", "must start with {"),
        ('{"mcpServers": {}, "mcpServers": {}}', "mcpServers is there twice"),
        ('{"servers": {"a b": {}, "a b": {}}}', "servers.'a b' is there twice"),
        ('{"mcp": {"servers": {"a": {"url": "x", "headers": ["SECRET"]}}}}', "mcp.servers.a.headers must be"),
        ('{"servers": {"a": {"command": "x", "args": "SECRET"}}}', "servers.a.args must be a list"),
        ('{"servers": {"a": {"command": "SECRET\\u0000"}}}', "holds a NUL"),
        ('{"servers": {"a": {"serverUrl": "SECRET"}}}', 'servers.a needs either a "command" or a "url"'),
        ('{"mcpservers": {}}', "lists no server"),
        ("", "line 1, column 1"),
        pytest.param("[" * 10**5, "nests too deeply", id="deep"),
    ],
)
def test_a_fault_is_named_by_its_place_and_no_value_is_quoted(tmp_path, text, words):
    with pytest.raises(Exit) as error:
        server_list.read(str(write(tmp_path / "mcp.json", text)), "/")
    assert words in str(error.value) and "SECRET" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_or_the_web_indented_reads_the_same(vs_code, encoding):
    clean = server_list.read(str(vs_code), "/")
    vs_code.write_bytes(VS_CODE.replace("\n ", "\r\n\xa0").encode(encoding))
    assert server_list.read(str(vs_code), "/") == clean


def test_an_env_file_is_read_as_people_write_it():
    text = '# note\n\nA = a b # note\nB="1\\n\\"2\\"\n3"\nexport C=\'#\\n\'\nD=\nE=a#b=c\nF=""\nG= # note'
    expected = {"A": "a b", "B": '1\n"2"\n3', "C": "#\\n", "D": "", "E": "a#b=c", "F": "", "G": ""}
    assert server_list.parse_env(text) == expected
    for broken in ("SECRET", 'B="SECRET'):
        with pytest.raises(ValueError, match=r"^line 2 is not NAME=VALUE"):
            server_list.parse_env(f"A=1\n{broken}")


def test_comments_and_commas_never_change_the_text_of_a_string(tmp_path):
    rng = random.Random(1)
    for _ in range(200):
        words = ["".join(rng.choices(['"', "\\", "//", "/*", "*/", ",", "]", "\xa0"], k=5)) for _ in range(3)]
        gaps = [" ", '// ",]\n', '/* "\n// */']
        items = "".join(
            f"{json.dumps(w, ensure_ascii=False)}{rng.choice(gaps)},{rng.choice(gaps)}" for w in words
        )
        file = write(tmp_path / "mcp.json", '{"servers": {"a": {"command": "x", "args": [' + items + "]}}}")
        assert server_list.read(str(file), "/").entries[0].fields["args"] == words


def test_any_json_gives_a_plan_or_a_message(tmp_path):
    rng = random.Random(2)
    keys = ["command", "args", "env", "url", "headers", "type", "cwd", "envFile", "disabled", "PATH"]
    leaves = ["sh", "", " ", "'", "~x", "http://a", "http", "${input:a}", "${}", "${:-}", None, 1, True]

    def value(depth):
        if not depth or rng.randrange(2):
            return rng.choice(leaves)
        return rng.choice([[value(depth - 1)], {rng.choice(keys): value(depth - 1)}])

    outcomes = set()
    for _ in range(1500):
        entry = rng.choice([{"command": "sh"}, {"url": "http://a"}]) | {
            rng.choice(keys): value(2) for _ in "ab"
        }
        file = write(
            tmp_path / "mcp.json", {"servers": {"a": entry}, "inputs": [{"id": "a", "default": value(1)}]}
        )
        try:
            [plan] = importing._plan(server_list.read(str(file), str(tmp_path)), set(), {})
            outcomes.add("skipped" if plan.skipped else "planned")
        except Exit:
            outcomes.add("broken")
    assert outcomes == {"planned", "skipped", "broken"}
