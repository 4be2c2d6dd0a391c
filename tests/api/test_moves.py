"""`wisp projects move`: all that is stored under a path follows its folder."""

import json
import random
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.mcp import scripted
from tests.support.proxy import Hold, call
from tests.support.runtime import eventually, in_background
from wisp.records.moves import Move


def database(wisp):
    return closing(sqlite3.connect(wisp.home / "wisp.db", isolation_level=None))


def move(wisp, old, new):
    return wisp.request("POST", "/v1/projects/move", {"from": str(old), "to": str(new)})


def furnish(wisp, root, name):
    """Store one of everything under `root`, and give a token's holder."""
    (root / "bin").mkdir(parents=True)
    wisp.run(session=wisp.session(projectRoot=str(root)))
    wisp.rule("fs_read", "deny", projectRoot=str(root))
    wisp.post("/v1/projects/settings", {"projectRoot": str(root), "bashPath": [str(root / "bin")]})
    wisp.post("/v1/webhooks", {"url": wisp.url, "events": ["run.cancelled"], "projectRoot": str(root)})
    wisp.post(
        "/v1/connectors",
        {
            "name": name,
            "command": "cat",
            "args": [str(root / "bin")],
            "cwd": str(root),
            "projects": [str(root)],
        },
    )
    return wisp.holder(name, "run", projects=[str(root)])


def views(wisp, roots):
    paths = ("sessions", "tokens", "webhooks", "connectors")
    found = [wisp.get(f"/v1/{path}") for path in paths] + [wisp.get("/v1/usage", groupBy="project")]
    found += [wisp.get("/v1/projects", projectRoot=root) for root in roots]
    text = json.dumps([*found, wisp.get("/v1/permissions")["rules"]])
    return re.sub(r'"status": "\w+", "error": [^}]*', "", text)  # a Connector's, which a restart resets


def test_everything_follows_in_memory_and_on_disk(wisp, tmp_path):
    old, new, neighbour = tmp_path / "m%_a", tmp_path / "m%_b", tmp_path / "m%_c"
    token = furnish(wisp, old, "outer")
    furnish(wisp, old / "inner", "inner")
    furnish(wisp, neighbour, "neighbour")
    expected = views(wisp, [old, old / "inner", neighbour]).replace(str(old), str(new))
    old.rename(new)
    assert wisp.cli("projects", "move", old, new).stdout == f"{new}\n"
    assert views(wisp, [new, new / "inner", neighbour]) == expected
    with database(wisp) as db:
        left = [
            line for line in db.iterdump() if str(old) in line and not line.startswith('INSERT INTO "moves"')
        ]
    assert left == []
    assert str(old) not in (wisp.home / "connectors.json").read_text()
    assert views(wisp.restart(), [new, new / "inner", neighbour]) == expected
    assert (
        wisp.seen_with(token.token).request("POST", "/v1/sessions", {"projectRoot": str(new)}).status == 201
    )


def test_a_path_that_only_begins_alike_stays(wisp, project, tmp_path):
    (alike := tmp_path / "project2").mkdir()
    session = wisp.session(projectRoot=str(alike))
    wisp.session()
    assert move(wisp, project, project.rename(tmp_path / "new")).status == 200
    assert wisp.get(f"/v1/sessions/{session}")["projectRoot"] == str(alike)


def test_any_table_with_a_project_root_is_moved(wisp, project, tmp_path):
    with database(wisp) as db:
        db.execute("CREATE TABLE later (project_root TEXT)")
        db.execute("INSERT INTO later VALUES (?)", (str(project),))
        assert move(wisp, project, new := project.rename(tmp_path / "new")).status == 200
        assert db.execute("SELECT * FROM later").fetchall() == [(str(new),)]


def test_no_table_names_a_project_in_a_column_that_a_move_would_miss(reused):
    with database(reused) as db:
        sql = "SELECT c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        names = {name for (name,) in db.execute(sql)}
    assert {name for name in names if "root" in name or "project" in name} == {"project_root"}


def test_untrusted_instructions_stay_untrusted(wisp, project, tmp_path):
    wisp.stop()
    with database(wisp) as db:
        baseline = json.dumps({"instructions": "", "skills": [], "files": {}})
        db.execute("INSERT INTO baselines VALUES (?, ?)", (str(project), baseline))
    (project / "AGENTS.md").write_text("What the shell wrote.")
    move(wisp.start(), project, new := project.rename(tmp_path / "new"))
    assert wisp.get("/v1/projects", projectRoot=new)["untrusted"]["paths"] == ["AGENTS.md"]


@pytest.mark.parametrize("as_token", [False, True])
def test_the_clis_keys_meet_their_sessions_and_never_run_twice(wisp, proxy, project, tmp_path, as_token):
    caller = wisp.holder("cron", "run") if as_token else wisp

    def run(folder, *flags):
        return json.loads(caller.cli("run", "hi", "--json", *flags, cwd=folder).stdout)

    continued, keyed = run(project, "--continue"), run(project, "--key", "kept")
    wisp.request("DELETE", f"/v1/sessions/{run(project, '--key', 'deleted')['sessionId']}")
    move(wisp, project, middle := project.rename(tmp_path / "middle"))
    move(wisp, middle, new := middle.rename(tmp_path / "new"))
    assert run(new, "--key", "kept") == keyed
    assert run(new, "--key", "deleted")["code"] == "session_deleted"
    assert len(proxy.requests) == 3
    assert run(new, "--continue")["sessionId"] == continued["sessionId"]


def test_a_new_project_at_the_old_path_meets_none_of_the_moved_ones_sessions(wisp, project, tmp_path):
    def continued():
        return json.loads(wisp.cli("run", "hi", "--json", "--continue").stdout)["sessionId"]

    first = continued()
    move(wisp, project, project.rename(tmp_path / "new"))
    project.mkdir()
    assert continued() != first


def test_no_two_folders_ever_share_a_key_root():
    rng = random.Random(1)
    folders = [f"/{top}{below}" for top in ("a", "ab", "c") for below in ("", "/x", "/y", "/x/y")]
    names = folders
    for _ in range(200):
        old, new = rng.sample(folders, 2)
        if old.split("/")[1] != new.split("/")[1]:
            names = list(map(Move(old, new).swap, names))
            assert len(set(names)) == len(folders)


def test_it_is_refused_while_a_run_is_live_or_parked(start, proxy, project, tmp_path):
    wisp = start(confirmationModes=["policy", "interactive"])
    (new := tmp_path / "new").mkdir()
    proxy.script(hold := Hold(call("fs_write", path="a", content="b")))
    session = wisp.session()
    live = in_background(wisp.run, "hi", session, confirmationMode="interactive")
    eventually(lambda: proxy.requests)
    assert move(wisp, project, new).json["code"] == "project_busy"
    hold.release()
    assert live.result()["status"] == "parked"
    wisp.kill()
    assert move(wisp.start(), project, new).json["code"] == "project_busy"
    wisp.post(f"/v1/sessions/{session}/cancel")
    wisp.outcome(live.result()["runId"])
    assert move(wisp, project, new).status == 200


def test_no_run_starts_during_a_move(wisp, project, tmp_path):
    session, new = wisp.session(), shutil.copytree(project, tmp_path / "new")
    with database(wisp) as db:
        db.execute("BEGIN IMMEDIATE")  # which holds up the move's commit
        moving = in_background(move, wisp, project, new)
        body = {"input": "hi", "confirmationMode": "webhook"}  # which starts no Run, whenever it comes
        eventually(
            lambda: (
                wisp.request("POST", f"/v1/sessions/{session}/runs", body).json["code"] == "project_moved"
            ),
            4,
        )
    assert moving.result().status == 200


def test_bad_moves_change_nothing_and_usage_is_added_up(wisp, project, tmp_path):
    (new := tmp_path / "new").mkdir()
    (project / "inner").mkdir()
    wisp.run()
    wisp.run(session=(there := wisp.session(projectRoot=str(new))))
    before = views(wisp, [project, new])
    for old, to, code in [
        (project, new, "project_exists"),
        (tmp_path / "unknown", project / "inner", "not_found"),
        (project, tmp_path / "typo", "invalid_request"),
        (project, project, "invalid_request"),
        (project, project / "inner", "invalid_request"),
        ("relative", new, "invalid_request"),
    ]:
        assert move(wisp, old, to).json["code"] == code
    assert views(wisp, [project, new]) == before
    wisp.request("DELETE", f"/v1/sessions/{there}")
    assert move(wisp, project, new).status == 200
    assert [(row["key"], row["runs"]) for row in wisp.get("/v1/usage", groupBy="project")["usage"]] == [
        (str(new), 2)
    ]


def test_a_turn_is_undone_in_the_new_folder_though_another_once_wrote_there(wisp, proxy, project, tmp_path):
    (new := tmp_path / "new").mkdir()
    wisp.rule("fs_write")
    proxy.script(*[call("fs_write", path="a", content="b"), "done"] * 2)
    wisp.run(session=(there := wisp.session(projectRoot=str(new))))
    wisp.request("DELETE", f"/v1/sessions/{there}")
    shutil.rmtree(new)
    run = wisp.run()
    assert move(wisp, project, project.rename(new)).status == 200
    assert wisp.restart().post(f"/v1/runs/{run['runId']}/undo")["restored"] == ["a"]
    assert not (new / "a").exists()


def test_a_move_that_was_killed_before_the_connectors_is_ended_by_repeating_it(wisp, project, tmp_path):
    wisp.post("/v1/connectors", {"name": "demo", **scripted(tmp_path), "projects": [str(project)]})
    wisp.session()
    new = project.rename(tmp_path / "new")
    project.symlink_to(new)
    (blocker := wisp.home / "connectors.json.new").mkdir()
    assert "Repeat the move" in move(wisp, project, new).json["error"]
    wisp.kill()
    blocker.rmdir()
    assert move(wisp.start(), project, new).status == 200
    assert wisp.get("/v1/connectors/demo")["projects"] == [str(new)]
    assert wisp.get("/v1/projects/key-root", projectRoot=new) == {"keyRoot": str(project)}


def test_a_restore_on_a_machine_where_the_project_has_another_path(wisp, prepare, proxy, project, tmp_path):
    wisp.rule("fs_write", projectRoot=str(project))
    session = json.loads(wisp.cli("run", "zanzibar", "--continue", "--json").stdout)["sessionId"]
    wisp.cli("backup", archive := tmp_path / "wisp.tar")
    wisp.stop()
    other = prepare()
    other.project = project.rename(tmp_path / "elsewhere")
    assert other.cli("restore", archive).returncode == 0
    assert "wisp projects move" in other.start().cli("run", session, "hi").stderr
    assert f"wisp projects move {project} NEW" in other.cli("doctor").stdout
    assert other.cli("projects", "move", project, ".").returncode == 0
    proxy.script(call("fs_write", path="a", content="b"), "done")
    assert json.loads(other.cli("run", "go on", "--continue", "--json").stdout)["sessionId"] == session
    assert (other.project / "a").read_text() == "b"
