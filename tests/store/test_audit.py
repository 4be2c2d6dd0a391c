import hashlib
import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.proxy import calls
from wisp.store.audit import files as audit_files
from wisp.store.audit.files import AuditFiles, Line


def make_calls(wisp, proxy, number):
    proxy.script(calls(*[("fs_list", {"path": "."})] * number))
    return wisp.run()


@pytest.fixture
def file(wisp, proxy):
    make_calls(wisp, proxy, 5)
    return wisp.home / "audit/000001.jsonl"


def first_bad(wisp):
    bad = wisp.get("/v1/audit/verify")["firstBad"]
    return bad and (bad["seq"], bad["problem"])


def test_each_line_holds_the_hash_of_the_one_before(wisp, file):
    lines = file.read_bytes().splitlines()
    hashes = ["0" * 64, *(hashlib.sha256(line).hexdigest() for line in lines)]
    assert [json.loads(line)["prevHash"] for line in lines] == hashes[:-1]
    assert wisp.get("/v1/audit/verify") == {"ok": True, "rows": 5, "newestHash": hashes[-1], "firstBad": None}
    assert wisp.get("/v1/audit")["entries"] == [json.loads(line) for line in reversed(lines)]
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_pages_neither_skip_nor_repeat_while_rows_are_added(wisp, proxy, file):
    page = wisp.get("/v1/audit", limit=2)
    later = make_calls(wisp, proxy, 3)
    rest = wisp.everything("/v1/audit", "entries", limit=2, cursor=page["nextCursor"])
    assert [row["seq"] for row in page["entries"] + rest] == [5, 4, 3, 2, 1]
    assert [row["seq"] for row in wisp.everything("/v1/audit", "entries", sessionId=later["sessionId"])] == [
        8,
        7,
        6,
    ]


def test_verification_names_the_first_row_that_was_changed_or_removed(wisp, file):
    lines = file.read_bytes().splitlines(keepends=True)
    for index in range(5):
        before, after = lines[:index], lines[index + 1 :]
        for middle, problem in (
            ([lines[index].replace(b"true", b"false")], "changed"),
            ([b"\xff\n"], "changed"),
            ([], "removed"),
        ):
            file.write_bytes(b"".join(before + middle + after))
            assert first_bad(wisp) == (index + 1, problem)
    file.write_bytes(b"".join([*lines, lines[0]]))
    assert first_bad(wisp) == (6, "added")
    file.unlink()
    result = wisp.cli("audit", "--verify")
    assert result.returncode == 1
    assert "row 1 " in result.stdout


def test_a_cut_tail_still_shows_after_a_restart_and_more_rows(wisp, proxy, file):
    wisp.stop()
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:3]))
    make_calls(wisp.restart(), proxy, 1)
    assert first_bad(wisp) == (4, "removed")


@pytest.mark.parametrize(
    "damage", [lambda data: data + b'{"seq":6,"at', bytes.rstrip], ids=["torn", "unended"]
)
def test_a_torn_last_line_is_not_tampering(wisp, proxy, file, damage):
    wisp.kill()
    file.write_bytes(damage(file.read_bytes()))
    assert first_bad(wisp.restart()) is None
    make_calls(wisp, proxy, 1)
    assert first_bad(wisp) is None
    assert len(file.read_bytes().splitlines()) == 6


@pytest.mark.parametrize("kept", [2, 3.5, 5])
def test_rows_that_a_crash_kept_from_the_files_are_written_once(wisp, file, kept):
    wisp.stop()
    whole = file.read_bytes()
    file.write_bytes(whole[: int(len(whole) * kept / 5)])
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:
        database.execute("UPDATE audit_written SET seq = 1")
    wisp.restart()
    assert file.read_bytes() == whole


@pytest.mark.parametrize("edited", [False, True])
def test_the_index_is_rebuilt_from_the_files(wisp, proxy, file, edited):
    wisp.stop()
    (wisp.home / "wisp.db").unlink()
    if edited:
        file.write_bytes(file.read_bytes().replace(b'{"seq":3,', b'{"seq":3, '))
    assert wisp.cli("serve", "--check", "--accept-loss").returncode == 0
    make_calls(wisp.restart(), proxy, 1)
    assert [row["seq"] for row in wisp.get("/v1/audit")["entries"]] == [6, 5, 4, 3, 2, 1]
    assert first_bad(wisp) == ((3, "changed") if edited else None)


def test_a_loss_is_accepted_once_though_the_oldest_rows_have_gone_from_the_files(wisp, proxy, file):
    wisp.stop()
    (wisp.home / "wisp.db").unlink()
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[3:]))
    assert wisp.cli("serve", "--check", "--accept-loss").returncode == 0
    make_calls(wisp.restart(), proxy, 1)
    assert [row["seq"] for row in wisp.get("/v1/audit")["entries"]] == [6, 5, 4]
    assert first_bad(wisp) == (1, "removed")


def test_the_chain_runs_on_from_file_to_file(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_files, "ROWS_PER_FILE", 2)
    files, lines, previous = AuditFiles(str(tmp_path)), [], "0" * 64
    for seq in range(1, 6):
        lines.append(
            json.dumps(dict.fromkeys(audit_files._FIELDS) | {"seq": seq, "prevHash": previous}).encode()
        )
        previous = hashlib.sha256(lines[-1]).hexdigest()
    rows = [Line(seq, data) for seq, data in enumerate(lines, 1)]
    files.append(rows[:3])
    files.append(rows[1:])
    assert len(list(tmp_path.iterdir())) == 3
    assert list(files.lines()) == lines
    (tmp_path / "._000001.jsonl").write_text("left by macOS's tar\n")
    (tmp_path / "copy.jsonl").write_bytes(lines[0] + b"\n")
    assert files.newest_seq() == 5
    assert files.first_bad_row(lines) is None
    (tmp_path / "000002.jsonl").unlink()
    assert files.first_bad_row(lines) == (3, "removed")
