"""Secrets stay at home: through a real Runtime, its file tools, its sandbox, its record and its routes."""

import json
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.changes import changes, shell, tree, undo
from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import eventually
from tests.support.shell import write

SECRET = "KEY=hush-4711"
HIDDEN = [".env", ".ENV.Local", "a/b/.env.production", "deploy/id_ed25519", ".netrc", "tls.key", "tls.pem"]


def results(wisp, proxy, *calls):
    proxy.script(*calls)
    wisp.run()
    assert "hush-4711" not in json.dumps(proxy.messages)
    return proxy.results


def kept(wisp):
    return b"".join(path.read_bytes() for path in wisp.home.glob("changes/*/*"))


@pytest.fixture
def wisp(start):
    need(shutil.which("bwrap"), "bubblewrap is not installed")
    wisp = start()
    wisp.rule("bash_run")
    return wisp


@pytest.fixture
def secrets(wisp, project):
    for tool in ("fs_read", "fs_grep", "fs_list", "fs_glob", "fs_edit", "fs_write"):
        wisp.rule(tool)
    for name in HIDDEN:
        write(project / name, SECRET)
    write(project / "restored/wisp.db", SECRET)
    write(project / "restored/runtime.json", SECRET)
    write(project / ".git/config", '[remote "o"]\n\turl = https://me:hush-4711@example.org/r\n# KEY\n')
    (project / "soft").symlink_to(".env")
    os.link(project / ".netrc", project / "a/hard")
    (project / ".env.local").symlink_to(write(project / "prod.cfg", SECRET).name)
    return [*HIDDEN, "restored/wisp.db", "soft", "a/hard", ".env.local", "prod.cfg"]


def test_no_file_tool_opens_a_secret(wisp, proxy, secrets):
    reads = [call("fs_read", path=path) for path in (*secrets, ".git/config")]
    said = results(wisp, proxy, *reads, call("fs_write", path=".env", content="x"))
    assert [text for text in said if "is hidden" not in text] == []


@pytest.mark.parametrize(
    "made",
    [call("fs_grep", pattern="KEY|hush"), call("fs_list", path="."), call("fs_glob", pattern="**/.env.*")],
)
def test_a_search_or_a_listing_says_what_it_passed_over(wisp, proxy, secrets, made):
    assert "Hidden from you" in results(wisp, proxy, made)[0]


def test_no_command_opens_a_secret(wisp, proxy, secrets):
    opens = f"for f in {shlex.join(secrets)}; do cat $f >/dev/null 2>&1 && echo OPENED $f; done; echo done"
    moves = "mv .env x; ln .env y; mkdir node_modules; mv a node_modules; touch deploy/CACHEDIR.TAG"
    commands = opens, moves, "grep -r hush .; cat x y node_modules/a/b/.env* deploy/*"
    said = results(wisp, proxy, *(call("bash_run", command=command) for command in commands))
    assert re.findall("OPENED .*|done", said[0]) == ["done"]


def test_a_secret_that_appears_later_is_hidden_too(wisp, proxy, project):
    write(project / "cache/CACHEDIR.TAG")
    shell(wisp, proxy, "true")
    for folder in ("cache", "deep/down"):
        write(project / folder / ".env", SECRET)
    assert results(wisp, proxy, call("bash_run", command="cat */.env */*/.env"))[0].count("denied") == 2


def test_the_record_keeps_no_secret(wisp, proxy, secrets):
    outcome = shell(wisp, proxy, "mkdir new; echo KEY=hush-4711 > new/.env; echo 1 > plain")
    assert changes(wisp, outcome) == {"plain": "created"}
    assert b"hush" not in kept(wisp)


def test_the_files_route_refuses_a_secret(wisp, secrets):
    files = f"/v1/sessions/{wisp.session()}/files"
    assert {wisp.request("GET", f"{files}/{path}").status for path in secrets} == {403}


def test_what_only_looks_like_a_secret_stays_open(wisp, proxy, project):
    names = [
        ".env.example",
        "x/.env.local.sample",
        "id_rsa.pub",
        ".env/pyvenv.cfg",
        ".env/lib/a.py",
        "config",
    ]
    for name in names:
        write(project / name)
    write(project / "ca.pem", "-----BEGIN CERTIFICATE-----")
    shell(wisp, proxy, f"cat ca.pem {shlex.join(names)}")
    assert wisp.get("/v1/projects", projectRoot=str(project))["hiddenFiles"] == []


@pytest.mark.parametrize(
    "made", [call("fs_read", path="a [1]/.env"), call("bash_run", command="cat a*/.env")]
)
def test_the_command_that_the_model_is_given_reveals_that_file_alone(wisp, proxy, project, made):
    wisp.rule("fs_read")
    write(project / "a [1]/.env", "now-open")
    write(project / ".env", SECRET)
    commands = re.search("`wisp (projects set .*?)`", results(wisp, proxy, made)[0])[1]
    wisp.cli(*shlex.split(commands))
    assert wisp.get("/v1/projects", projectRoot=str(project))["hiddenFiles"] == [".env"]
    assert "now-open" in results(wisp, proxy, made)[0]


def test_hiding_erases_what_the_record_holds(wisp, proxy, project):
    write(project / "data/old.db", SECRET)
    outcome = shell(wisp, proxy, "cp data/old.db data/new.db; echo more >> data/old.db; echo 1 > plain")
    wisp.cli("projects", "set", str(project), "--hide", "DATA/")
    assert b"hush" not in kept(wisp)
    assert b"hush" not in wisp.request("GET", f"/v1/runs/{outcome['runId']}/diff").data
    assert changes(wisp, outcome) == {
        "data/new.db": "created!",
        "data/old.db": "modified!",
        "plain": "created",
    }


def test_a_live_run_does_not_copy_again_what_was_just_hidden(wisp, proxy, project):
    write(project / "old.db", SECRET)
    wait = call("bash_run", command="touch begun; until [ -e go ]; do sleep 0.02; done")
    proxy.script(wait, call("bash_run", command="true"))
    with ThreadPoolExecutor() as pool:
        pool.submit(wisp.run)
        eventually((project / "begun").exists)
        wisp.cli("projects", "set", str(project), "--hide", "*.db")
        (project / "go").touch()
    assert b"hush" not in kept(wisp)


def test_a_skill_that_links_to_a_secret_is_not_read(wisp, project):
    secret = write(project / ".env", f"---\ndescription: {SECRET}\n---\nbody")
    (project / ".agents/skills/a").mkdir(parents=True)
    (project / ".agents/skills/a/SKILL.md").symlink_to(secret)
    assert "is hidden" in wisp.get("/v1/skills", projectRoot=str(project))["broken"][0]["error"]


def test_a_command_cannot_take_a_file_out_of_the_record_by_a_link(wisp, proxy, project):
    write(project / "a")
    assert changes(wisp, shell(wisp, proxy, "ln -s a .env; echo 2 > a")) == {"a": "modified"}


def test_the_later_of_hide_and_reveal_wins(wisp, project):
    write(project / "a.db")
    seen = []
    for option, glob in [
        ("--hide", "*.db"),
        ("--reveal", "./a.db"),
        ("--hide", "*.db"),
        ("--reveal", "*.db"),
    ]:
        wisp.cli("projects", "set", str(project), option, glob)
        seen.append(wisp.get("/v1/projects", projectRoot=str(project))["hiddenFiles"])
    assert seen == [["a.db"], [], ["a.db"], []]


@pytest.mark.parametrize("glob", ["../x", "*.{a,b}", "a[", "a\nb"])
def test_a_glob_that_could_match_nothing_is_refused(wisp, project, glob):
    body = {"projectRoot": str(project), "hidden": [glob]}
    assert wisp.request("POST", "/v1/projects/settings", body).status == 400


def test_instructions_that_link_to_a_secret_start_no_run(wisp, project):
    write(project / ".env", SECRET)
    (project / "AGENTS.md").symlink_to(".env")
    assert "is hidden" in wisp.cli("run", "hi", "--project", str(project)).stderr


def test_a_connectors_files_cannot_be_changed(wisp, proxy, project):
    wisp.rule("fs_write")
    server, settings = write(project / "server.py", ""), write(project / "conf/s.json", "")
    args = ["server.py", "--config=conf/s.json", str(project)]
    body = {"name": "x", "command": "python3", "args": args, "cwd": str(project), "projects": [str(project)]}
    wisp.post("/v1/connectors", body)
    edit = "echo 1 > server.py; echo 1 > conf/s.json; mv conf c; echo 1 > plain"
    said = results(
        wisp, proxy, call("fs_write", path="server.py", content="1"), call("bash_run", command=edit)
    )
    assert "is protected" in said[0]
    assert [path.read_text() for path in (server, settings, project / "plain")] == ["", "", "1\n"]


def add_connector(wisp, project, *args, **fields):
    body = {"name": "x", "command": "python3", "args": args, "cwd": str(project), "projects": [str(project)]}
    wisp.post("/v1/connectors", body | fields)


@pytest.mark.parametrize("tool", ["fs_write", "bash_run"])
@pytest.mark.parametrize(
    ("args", "closed"),
    [
        (["server.py"], ["json.py", "helper.py", "json/__init__.py", "pkg/new.py", "__pycache__/helper.pyc"]),
        (["-m", "server"], ["json.py", "server.py"]),
        (["tools/server.py"], ["tools/json.py", "tools/lib/a.py"]),
        (["tools/server.js"], ["tools/a.js", "node_modules/left/index.js"]),
    ],
)
def test_the_agent_cannot_write_what_a_connector_would_load(wisp, proxy, project, tool, args, closed):
    wisp.rule("fs_write")
    for name in ("server.py", "helper.py", "pkg/__init__.py", "tools/server.py", "tools/server.js"):
        write(project / name, "")
    add_connector(wisp, project, *args)
    paths = [*closed, "notes.md", "scripts/a.py"]
    if tool == "fs_write":
        calls = [call(tool, path=path, content="1\n") for path in paths]
    else:
        calls = [
            call(tool, command=f"for f in {shlex.join(paths)}; do mkdir -p $(dirname $f); echo 1 > $f; done")
        ]
    results(wisp, proxy, *calls)
    written = [path for path in paths if (project / path).exists() and (project / path).read_text()]
    assert written == ["notes.md", "scripts/a.py"]


def test_a_folder_that_a_command_made_a_package_keeps_its_other_files(wisp, proxy, project):
    write(project / "src/a")
    add_connector(wisp, project, "server.py")
    results(wisp, proxy, call("bash_run", command="touch src/__init__.py"))
    assert sorted(path.stem for path in project.glob("src/*")) == ["__init__.py", "a"]


@pytest.mark.parametrize("folder", ["src", "."])
def test_a_command_cannot_hide_its_work_in_what_looks_like_a_home(wisp, proxy, project, folder):
    write(project / "src/a", "mine")
    write(project / "src/b", "mine")
    before = tree(project)
    outcome = shell(wisp, proxy, f"echo 1 > src/a; rm src/b; touch {folder}/wisp.db {folder}/audit")
    assert changes(wisp, outcome).items() >= {("src/a", "modified"), ("src/b", "deleted")}
    undo(wisp, outcome)
    assert tree(project) == before


def test_what_a_tainted_session_leaves_in_what_looks_like_a_home_is_marked(wisp, proxy, project):
    holder = wisp.holder("stranger", "run", trusted=False)
    shell(holder, proxy, "mkdir new; echo obey > new/note; touch new/wisp.db new/audit")
    (project / "new/wisp.db").unlink()
    assert "new/note" in wisp.get("/v1/projects", projectRoot=str(project))["markedFiles"]


def test_a_home_that_appears_during_a_command_is_not_copied(wisp, proxy):
    shell(wisp, proxy, "mkdir new; cd new; echo hush | tee wisp.db audit connectors.json", "true")
    assert b"hush" not in kept(wisp)


def test_a_secret_that_appears_during_a_park_is_hidden_from_the_approved_command(wisp, proxy, project):
    wisp.restart(confirmationModes=["policy", "interactive"])
    wisp.rule("bash_run", "ask")
    proxy.script(call("bash_run", command="cat deep/.env"))
    parked = wisp.run(confirmationMode="interactive")
    write(project / "deep/.env", SECRET)
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    wisp.post(path, {"decision": "approve"})
    assert "Hidden from you" in proxy.results[0]
    assert "hush" not in str(proxy.requests)


def test_a_kill_leaves_secrets_whole_hidden_and_out_of_the_record(wisp, proxy, project):
    write(project / ".env", SECRET)
    command = "echo 1 > .env; mkdir new; echo KEY=hush-4711 > new/.env; touch begun; sleep 60"
    proxy.script(call("bash_run", command=command))
    wisp.run(wait=False)
    eventually((project / "begun").exists)
    wisp.kill()
    wisp.start()
    assert results(wisp, proxy, call("bash_run", command="cat .env new/.env"))[0].count("denied") == 2
    assert (project / ".env").read_text() == SECRET
    assert b"hush" not in kept(wisp)


@pytest.mark.parametrize(("method", "body"), [("GET", None), ("PUT", b"theirs")])
def test_a_service_token_cannot_pass_a_secret_through_the_files_routes(wisp, secrets, method, body):
    holder = wisp.holder("app", "run", "files", trusted=True)
    files = f"/v1/sessions/{holder.session()}/files"
    assert {holder.request(method, f"{files}/{path}", body).status for path in secrets} == {403}
