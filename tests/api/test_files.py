"""Files into and out of a Project, over HTTP and from the command line."""

import hashlib
import json
import os
import random
import resource
from contextlib import closing, contextmanager
from http.client import IncompleteRead
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.proxy import call
from tests.support.runtime import eventually, in_background

MIB = 2**20
on_linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="uses Linux's prlimit and /proc")


def etag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


def tree(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def files_of(caller):
    return f"/v1/sessions/{caller.session()}/files"


@contextmanager
def begun(caller, path, length, **headers):
    """An upload that the Runtime has checked, and whose body it waits for."""
    with closing(caller.connect()) as connection:
        head = {"Authorization": f"Bearer {caller.token}", "Content-Length": length, "Expect": "100-continue"}
        connection.request("PUT", path, None, head | headers)
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        yield connection


@pytest.mark.parametrize("size", [0, 5, 33 * MIB + 1])
def test_a_file_comes_out_as_it_went_in(reused, size):
    data, path = random.Random(size).randbytes(size), f"{files_of(reused)}/new/{size}/caf%C3%A9%20%25.bin"
    put = reused.request("PUT", path, data)
    assert (put.status, put.headers["etag"]) == (201, etag(data))
    assert (reused.project / f"new/{size}/café %.bin").read_bytes() == data
    got = reused.request("GET", path)
    assert (got.headers["etag"], got.headers["content-length"]) == (etag(data), str(size))
    assert etag(got.data) == etag(data)
    assert reused.request("HEAD", path).headers["etag"] == etag(data)


def test_a_file_is_replaced_only_by_a_caller_that_knows_it(reused):
    path, file = f"{files_of(reused)}/known", reused.project / "known"
    assert reused.request("PUT", path, b"new", {"If-Match": "*"}).status == 412
    file.write_bytes(b"old")
    file.chmod(0o750)
    for headers in ({}, {"If-Match": etag(b"other")}, {"If-Match": ""}):
        assert reused.request("PUT", path, b"new", headers).status == 412
    assert file.read_bytes() == b"old"
    assert reused.request("PUT", path, b"new", {"If-Match": etag(b"old")}).status == 200
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o750)


@pytest.mark.parametrize("existed", [False, True])
def test_what_the_owner_saves_during_an_upload_is_kept(wisp, project, existed):
    if existed:
        (project / "a").write_bytes(b"old")
    with begun(wisp, f"{files_of(wisp)}/a", 3, **{"If-Match": etag(b"old")} if existed else {}) as upload:
        (project / "a").write_bytes(b"own")
        upload.send(b"new")
        assert upload.getresponse().status == 412
    assert tree(project) == {"a": b"own"}


def test_the_file_tools_bounds_hold(wisp, project, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("zanzibar")
    (project / "link").symlink_to(outside)
    (project / "folder").mkdir()
    (project / "file").touch()
    os.mkfifo(project / "pipe")
    files, before = files_of(wisp), (tree(project), tree(outside))
    unreadable = [
        "../outside/secret",
        "%2E%2E%2Foutside%2Fsecret",
        f"{outside}/secret",
        "link/secret",
        "folder",
        "pipe",
    ]
    for path in unreadable:
        assert wisp.request("GET", f"{files}/{path}").json["code"] == "file_refused", path
    unwritable = ["link/new", "AGENTS.md", ".git/config", ".agents/skills/a/SKILL.md", "new/", "file/a"]
    for path in [*unreadable, *unwritable, "new/deep/" + "n" * 300]:
        assert wisp.request("PUT", f"{files}/{path}", b"x").json["code"] == "file_refused", path
    for path in ("a%00b", "a%FFb"):
        assert wisp.request("PUT", f"{files}/{path}", b"x").status == 400
    assert wisp.request("PUT", f"{files}/part", b"x", {"Content-Range": "bytes 1-1/2"}).status == 400
    assert wisp.request("GET", f"{files}/missing").status == 404
    assert (tree(project), tree(outside)) == before


def test_what_is_over_the_limit_is_refused_before_it_is_read(reused):
    files = files_of(reused)
    assert reused.request("PUT", f"{files}/huge", None, {"Content-Length": 256 * MIB + 1}).status == 413
    with (reused.project / "huge").open("wb") as file:
        file.truncate(2**40)
    assert "256 MiB" in reused.request("GET", f"{files}/huge").json["error"]


@on_linux
@pytest.mark.parametrize("ending", ["hang-up", "kill"])
def test_an_upload_that_breaks_off_leaves_nothing(wisp, project, ending):
    def nameless():
        links = [os.path.realpath(each) for each in Path(f"/proc/{wisp.process.pid}/fd").iterdir()]
        return [link for link in links if link.startswith(str(wisp.home)) and link.endswith("(deleted)")]

    files, in_home = files_of(wisp), set(os.listdir(wisp.home))
    with begun(wisp, f"{files}/new/a", 4 * MIB) as upload:
        upload.send(bytes(2 * MIB))
        assert nameless()
        if ending == "kill":
            wisp.kill()
            wisp.start()
    eventually(lambda: not nameless())
    assert (tree(project), set(os.listdir(wisp.home))) == ({}, in_home)


@on_linux
def test_a_full_disk_changes_nothing(wisp, project):
    (project / "a").write_bytes(b"old")
    files = files_of(wisp)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    assert wisp.request("PUT", f"{files}/a", bytes(2 * MIB), {"If-Match": "*"}).status == 507
    assert wisp.request("PUT", f"{files}/new/b", bytes(MIB + 1)).status == 507
    assert tree(project) == {"a": b"old"}


def test_revoking_a_token_ends_its_upload(wisp, project):
    token = wisp.holder("bot", "run", "files")
    with begun(token, f"{files_of(token)}/new/a", 6) as upload:
        upload.send(b"abc")
        wisp.request("DELETE", "/v1/tokens/bot")
        assert upload.getresponse().status == 401
    assert tree(project) == {}


def test_deleting_the_session_refuses_its_upload(wisp, project):
    with begun(wisp, f"/v1/sessions/{(session := wisp.session())}/files/a", 3) as upload:
        wisp.request("DELETE", f"/v1/sessions/{session}")
        upload.send(b"abc")
        assert upload.getresponse().status == 404
    assert tree(project) == {}


@pytest.mark.parametrize("event", ["change", "cut", "revocation"])
def test_a_download_that_would_be_wrong_breaks_off(wisp, project, event):
    token = wisp.holder("bot", "run", "files")
    with (project / "a").open("wb", buffering=0) as file, closing(token.connect()) as connection:
        file.truncate(64 * MIB)
        connection.request("GET", f"{files_of(token)}/a", None, {"Authorization": f"Bearer {token.token}"})
        response = connection.getresponse()
        if event == "change":
            os.pwrite(file.fileno(), b"x", 60 * MIB)
        elif event == "cut":
            file.truncate(60 * MIB)
        else:
            wisp.request("DELETE", "/v1/tokens/bot")
        with pytest.raises(IncompleteRead):
            response.read()


def test_a_token_sends_a_file_and_fetches_what_the_run_made_of_it(wisp, proxy, tmp_path):
    wisp.rule("fs_write")
    token, desk = wisp.holder("bot", "run", "files"), tmp_path / "desk"
    desk.mkdir()
    (desk / "sales.csv").write_text("may,12")
    session = token.session()
    assert token.cli("files", "put", session, "sales.csv", "in/", cwd=desk).stdout == "in/sales.csv\n"
    proxy.script(call("fs_read", path="in/sales.csv"), call("fs_write", path="out/sum", content="12"), "ok")
    token.run("add up", session)
    assert "may,12" in str(wisp.history(session))
    assert token.cli("files", "get", session, "out/sum", cwd=desk).stdout == "sum\n"
    assert tree(desk) == {"sales.csv": b"may,12", "sum": b"12"}


def test_the_commands_replace_a_file_only_when_told_to(wisp, project, tmp_path):
    (desk := tmp_path / "desk").mkdir()
    (desk / "a").write_bytes(mine := bytes(20 * MIB))
    (project / "a").write_bytes(b"theirs")
    session = wisp.session()

    def files(action, *more):
        return wisp.cli("files", action, session, "a", *more, cwd=desk)

    for action in ("put", "get"):
        refused = files(action)
        assert (refused.returncode, "--force" in refused.stderr) == (1, True)
    assert "has changed" in files("put", "--if-match", etag(b"older")).stderr
    assert files("get", "-").stdout == "theirs"
    known = json.loads(files("get", "b", "--json").stdout)["etag"]
    assert files("put", "--if-match", known).returncode == 0
    assert files("get", "b", "--force").returncode == 0
    assert tree(desk) == {"a": mine, "b": mine}
    (desk / "a").write_bytes(b"last")
    assert files("put", "--force").returncode == 0
    assert tree(project) == {"a": b"last"}


def test_get_leaves_no_half_file(tmp_path, reused):
    class Half(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf")

    (tmp_path / "a").write_bytes(b"old")
    with HTTPServer(("127.0.0.1", 0), Half) as server:
        in_background(server.handle_request)
        address = "--url", f"http://127.0.0.1:{server.server_port}", "--token", "t"
        done = reused.cli("files", "get", "ses_0", "a", "--force", *address, cwd=tmp_path)
    assert (done.returncode, "broke off" in done.stderr) == (1, True)
    assert tree(tmp_path) == {"a": b"old"}
