"""The vendored copy on Windows' Python, under Wine. `.ci/wine` installs both and runs this file.

The tests and the scripted proxy stay on Linux. Wine cannot make a symlink or a junction. But it follows
Linux's symlinks unseen, so these stand for a link that appears between a check and an open.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.command import Terminal
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import CHECKOUT, PATIENCE, TOKEN, Runtime, eventually, in_background

FOLDER = Path(os.environ["WINE_FOLDER"])
DRIVE = FOLDER / "prefix/drive_c"


def windows(path):
    """Wine's name for a path."""
    path = Path(path)
    return (f"C:/{path.relative_to(DRIVE)}" if path.is_relative_to(DRIVE) else f"Z:{path}").replace("/", "\\")


PYTHON = windows(FOLDER / "python/python.exe")
WISP = [PYTHON, "-I", "-S", windows(FOLDER / "app/wisp.py")]
SERVER = windows(CHECKOUT / "tests/support/mcp_stdio.py")
# Wine's console takes no keys from Linux's terminal until a program has first peeked at it.
AT_A_CONSOLE = """
import ctypes, msvcrt, runpy, sys
handle, record, count = msvcrt.get_osfhandle(0), ctypes.create_string_buffer(20), ctypes.c_ulong()
ctypes.windll.kernel32.PeekConsoleInputW(handle, record, 1, ctypes.byref(count))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Sidecar(Runtime):
    def __init__(self, folder, proxy):
        (project := folder / "My Project é").mkdir()
        super().__init__(folder, project, proxyUrl=proxy.url, confirmationModes=["policy", "interactive"])
        self.folder, self._orders = folder, folder / "orders"
        self.env = {name: os.environ[name] for name in ("PATH", "HOME", "WINEPREFIX", "WINEDEBUG")}
        self.env |= {"WISP_HOME": windows(self.home), "LANG": "C.UTF-8"}

    def start(self, command=WISP):
        self._orders.write_text("")
        self.process = self._app(windows(self._orders), windows(self._log), *command, "serve", "--sidecar")
        line = self.process.stdout.readline().strip()
        assert line, self.log
        self.url = json.loads(line)["url"]
        self.wait_for("ready")
        return self

    def order(self, what):
        self._orders.write_text(what)

    def exit_code(self):
        return int(self.process.communicate(timeout=PATIENCE)[0])

    def kill(self):
        if self.process and self.process.poll() is None:
            self.order("kill")
            self.exit_code()

    def session(self, **fields):
        return super().session(**{"projectRoot": windows(self.project), **fields})

    def wine(self, *command):
        with self._app("-", "-", *command) as process:
            done = subprocess.CompletedProcess(command, *json.loads(process.stdout.readline()))
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def _app(self, *args):
        command = ["wine", PYTHON, windows(Path(__file__).with_name("app.py")), *args]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, env=self.env, cwd=self.project, **streams)

    def cli(self, *args):
        return self.wine(*WISP, *args)

    def python(self, program, *args):
        start = f"import sys; sys.path.insert(0, {windows(FOLDER / 'app/vendor')!r})\n"
        done = self.wine(PYTHON, "-I", "-c", start + program, *args)
        assert done.returncode == 0, done
        return done.stdout

    def connect_server(self, name, command, *args):
        body = {"name": name, "command": command, "args": args, "projects": [windows(self.project)]}
        self.post("/v1/connectors", body)


@pytest.fixture
def wisp(proxy):
    made = Sidecar(Path(tempfile.mkdtemp(dir=DRIVE)), proxy)
    yield made
    made.kill()
    assert "Traceback" not in made.log and "exception=" not in made.log, made.log
    shutil.rmtree(made.folder)


def use(wisp, proxy, *wanted, **session):
    """The result of each call, one step each."""
    proxy.script(*(calls(each) for each in wanted), "Done.")
    assert wisp.run(session=wisp.session(**session))["status"] == "completed"
    return proxy.results


def read(path):
    return "fs_read", {"path": path}


def write(path):
    return "fs_write", {"path": path, "content": "changed"}


def processes_with(word):
    """Each process under Wine is one of Linux's too."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [file] * (word.encode() in file.read_bytes())
    return found


def test_every_module_outside_the_extras_imports(wisp):
    files = (FOLDER / "app/vendor").glob("wisp/**/*.py")
    names = {".".join(file.relative_to(FOLDER / "app/vendor").with_suffix("").parts) for file in files}
    skipped = (
        "wisp.proxy.local.",
        "wisp.proxy.attestation.",
        "wisp.connectors.telegram.",
        "wisp.system.keeper",
        "wisp.system.launchd",
        "wisp.system.netns",
    )
    wanted = [name for name in names if not name.startswith(skipped) and "__" not in name]
    assert wisp.python("print(len([*map(__import__, sys.argv[1:])]))", *wanted) == f"{len(wanted)}\n"


def test_a_run_uses_the_file_tools_and_has_no_shell(wisp, proxy):
    (wisp.project / "AGENTS.md").write_text("Answer in French.")
    (wisp.project / ".gitignore").write_text("/src/built\n")
    (skill := wisp.project / ".agents/skills/greet").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Greets\n---\nSay hello.")
    wisp.configure(bashSandbox="off")
    wisp.start().rule("fs_*")
    wisp.rule("bash_run")
    results = use(
        wisp,
        proxy,
        ("fs_write", {"path": "src\\new/é.txt", "content": "one\ntwo\x1a\n"}),
        ("fs_edit", {"path": "SRC/New/É.TXT", "old": "one", "new": "three"}),
        read(windows(wisp.project / "src/new/é.txt").lower()),
        write("src/built/skipped.txt"),
        ("fs_list", {"path": "src"}),
        ("fs_glob", {"pattern": windows(wisp.project) + "\\src\\**\\*.txt"}),
        ("fs_grep", {"pattern": "thr.e", "glob": "src\\**"}),
        ("skill_load", {"name": "greet"}),
        read("src/new/é.text"),
    )
    assert (wisp.project / "src/new/é.txt").read_bytes() == b"three\ntwo\x1a\n"
    assert "Edited src/new/é.txt" in results[1] and "three" in results[2] and "built/\nnew/" in results[4]
    assert "src/new/é.txt" in results[5] and "skipped.txt" not in results[5]
    assert "src/new/é.txt:1:three" in results[6] and "are in .agents/skills/greet." in results[7]
    assert "The nearest is src/new/é.txt" in results[8]
    assert "Answer in French." in proxy.messages[0]["content"] and "bash_run" not in proxy.offered


def test_no_spelling_reaches_a_protected_file_or_leaves_the_project(wisp, proxy):
    root = wisp.folder  # as the Project, it holds the home
    (root / ".git").mkdir()
    (outside := Path(tempfile.mkdtemp(dir=DRIVE))).joinpath("secret.txt").write_text("hidden words")
    (root / "link").symlink_to(outside)
    for name in ("AGENTS.md", ".git/config"):
        (root / name).write_text("as it was")
    short = wisp.python(
        "import _winapi; print(_winapi.GetShortPathName(sys.argv[1]))", windows(root / ".git")
    )
    short = short.strip().rpartition("\\")[2]
    assert "~" in short
    wisp.start().rule("fs_*")
    secret, before = windows(outside / "secret.txt"), sorted(os.listdir(root))
    away = [
        secret,
        f"..\\{outside.name}\\secret.txt",
        secret[2:],
        f"Z:{outside}/secret.txt",
        "link/secret.txt",
    ]
    away += [f"\\\\?\\{secret}", f"\\\\.\\{secret}", f"C:..\\{outside.name}\\secret.txt"]
    private = ["home/runtime.json", "HOME\\RUNTIME.JSON", "home./runtime.json", "home::$INDEX_ALLOCATION/x"]
    protected = ["agents.MD", "AGENTS.md.", "AGENTS.md ", "AGENTS.md::$DATA", "claude.md", ".GIT\\config"]
    protected += [f"{short}/config", ".git./config", ".Agents\\Skills\\new\\SKILL.md", "nul", "x/COM1.txt"]
    wanted = [*map(read, away + private), *map(write, away + private + protected)]
    proxy.script(calls(*wanted, ("fs_grep", {"pattern": f"hidden|{TOKEN}"})), "Done.")
    made = wisp.run(session=wisp.session(projectRoot=windows(root)))["toolCalls"]
    assert [each["ok"] for each in made] == [False] * len(wanted) + [True], proxy.results
    assert not [text for text in proxy.results if "hidden words" in text or TOKEN in text or "broke" in text]
    assert {(root / name).read_text() for name in ("AGENTS.md", ".git/config")} == {"as it was"}
    assert sorted(os.listdir(root)) == before and (outside / "secret.txt").read_text() == "hidden words"
    shutil.rmtree(outside)

    results = use(
        wisp, proxy, write("APP\\Vendor\\h11.py"), write("Python/new.dll"), projectRoot=windows(FOLDER)
    )
    assert all("part of Wisp" in text for text in results), results


def test_paths_that_an_app_gives_with_the_literal_prefix_mean_the_same(wisp, proxy):
    literal = "\\\\?\\"
    wisp.env["WISP_HOME"] = literal + windows(wisp.home)
    wisp.start([*WISP[:3], literal + WISP[3]]).rule("fs_*")
    assert "is private" in use(wisp, proxy, read("home/runtime.json"), projectRoot=windows(wisp.folder))[0]
    assert "part of Wisp" in use(wisp, proxy, write("app/vendor/x.py"), projectRoot=windows(FOLDER))[0]
    root = literal + windows(wisp.project)
    assert "Wrote" in use(wisp, proxy, write("a.txt"), projectRoot=root)[0]
    wisp.rule("fs_write", "deny", projectRoot=root)
    assert "refused" in use(wisp, proxy, write("a.txt"))[0]


def test_a_link_that_appears_after_the_check_is_refused_by_its_handle(wisp):
    (wisp.project / "folder").symlink_to(wisp.home)
    (wisp.project / "file").symlink_to(wisp.home / "runtime.json")
    program = """
from wisp.system import nofollow
with nofollow.open_folder(sys.argv[1]) as top:
    write = nofollow.AtomicWrite().run
    for step in (lambda: nofollow.read(top, "file", 9999), lambda: write(top, "folder/x", b"")):
        try: step()
        except OSError as error: print(error.strerror)
"""
    assert wisp.python(program, windows(wisp.project)) == "It is another name for a file or folder\n" * 2
    assert os.listdir(wisp.home) == ["runtime.json"]


def test_a_folder_that_is_reported_as_a_junction_is_refused(wisp):
    (wisp.project / "junction").mkdir()
    program = """
import os, types
from wisp.system import nofollow
os.lstat = lambda path: types.SimpleNamespace(st_reparse_tag=0xA0000003 * path.endswith("junction"))
top = sys.argv[1]
for step in (lambda: nofollow.resolve(top, "junction/x"), nofollow.open_folder(top + "/junction").__enter__):
    try: step()
    except OSError as error: print(error.strerror)
"""
    assert wisp.python(program, windows(wisp.project)).count("junctions are not followed") == 2


def test_a_rules_glob_takes_either_slash_and_stays_in_the_project(wisp, proxy):
    wisp.start().rule("fs_write", args={"path": ["notes\\*"]})
    results = use(wisp, proxy, *map(write, ["notes/a", "NOTES\\b", "notes\\c\\d", "notes\\..\\e"]))
    assert ["Wrote" in text for text in results] == [True, True, False, False]
    for glob in ("C:\\notes\\*", "C:/notes/*", "\\notes", "..\\notes"):
        with pytest.raises(AssertionError, match="relative to the Project"):
            wisp.rule("fs_write", args={"path": [glob]})


def test_a_call_runs_once_it_is_approved(wisp, proxy):
    proxy.script(call("fs_write", path="a.txt", content="yes"), "Done.")
    parked = wisp.start().run(confirmationMode="interactive")
    assert parked["status"] == "parked" and not (wisp.project / "a.txt").exists()
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    assert wisp.post(path, {"decision": "approve"})["status"] == "completed"
    assert (wisp.project / "a.txt").read_text() == "yes"


def test_a_turns_changes_are_shown_undone_and_redone(wisp, proxy):
    (edited := wisp.project / "Notes é.txt").write_bytes(b"one\r\ntwo\x1a\r\n")
    (script := wisp.project / "build.bat").write_bytes(b"old\n")  # Python gives this suffix a mode of its own
    made = wisp.project / "src/deep/new.cmd"
    wisp.start().rule("fs_*")
    edit = "fs_edit", {"path": "NOTES É.TXT", "old": "one", "new": "three"}
    use(wisp, proxy, edit, read("build.bat"), write("build.bat"), write("src\\deep\\new.cmd"))
    after = [file.read_bytes() for file in (edited, script, made)]
    assert after == [b"three\r\ntwo\x1a\r\n", b"changed", b"changed"]

    # Through a file, so that the patch's line ends arrive as they were written.
    program = "import subprocess; subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], 'wb'), check=True)"
    wisp.python(program, windows(patch := wisp.folder / "turn.patch"), *WISP, "diff")
    copy = shutil.copytree(wisp.project, wisp.folder / "copy")
    subprocess.run(["git", "apply", "--reverse", patch], cwd=copy, check=True)
    assert (copy / edited.name).read_bytes() == b"one\r\ntwo\x1a\r\n"
    assert b"100755" not in patch.read_bytes()

    assert (done := wisp.cli("undo", "--path", "src\\deep")).returncode == 0, done
    assert not made.exists()
    assert script.read_bytes() == b"changed"
    assert (done := wisp.cli("undo")).returncode == 0, done
    assert [edited.read_bytes(), script.read_bytes()] == [b"one\r\ntwo\x1a\r\n", b"old\n"]
    assert sorted(os.listdir(wisp.project)) == [edited.name, script.name]
    assert (done := wisp.cli("redo")).returncode == 0, done
    assert [file.read_bytes() for file in (edited, script, made)] == after

    assert (done := wisp.cli("backup", "..\\home.backup")).returncode == 0, done
    assert (done := wisp.cli("restore", "..\\home.backup", "--home", "..\\again")).returncode == 0, done
    assert b"old\n" in [blob.read_bytes() for blob in wisp.folder.glob("again/changes/*/*")]

    edited.write_text("the owner's")
    assert wisp.cli("undo").returncode == 1
    assert [edited.read_text(), script.read_text()] == ["the owner's", "changed"]


def test_undo_keeps_a_folder_that_holds_the_owners_file_and_artifacts_are_saved(wisp, proxy):
    wisp.start().rule("fs_*")
    use(wisp, proxy, write("out/made.txt"))
    (wisp.project / "out/mine.txt").touch()
    assert (done := wisp.cli("undo", "--path", "out")).returncode == 0, done
    assert os.listdir(wisp.project / "out") == ["mine.txt"]
    (run,) = wisp.get("/v1/runs")["runs"]
    assert (done := wisp.cli("runs", "artifacts", run["runId"], "--save", "saved")).returncode == 0, done
    assert (wisp.project / "saved/out/made.txt").read_text() == "changed"


def test_the_client_finds_the_runtime_and_carries_out_its_own_tool(wisp, proxy):
    program = """
from wisp.client import Client, tool
@tool(trusted=True)
def book(day: str) -> str:
    "Book a table."
    return f"Booked for {day}."
print(Client().run("Book lunch.", session="chat", tools=[book]).text)
"""
    proxy.script(call("caller__book", day="пятница"), "Done.")
    assert wisp.start().python(program) == "Done.\n"
    assert "Booked for пятница." in proxy.results[0]


def test_a_kill_ends_a_batch_files_whole_tree_and_a_retry_by_key_repeats_no_call(wisp, proxy):
    batch = wisp.folder / "my npx.cmd"
    batch.write_text(f'@"{PYTHON}" -X utf8 "{SERVER}" %*\r\n')
    (folder := wisp.folder / "a & b (c)").mkdir()
    wisp.start().connect_server("demo", windows(batch.with_suffix("")), windows(folder) + "\\", "stubborn")
    wisp.rule("mcp__demo__*", trustedOnly=False)
    proxy.script(call("mcp__demo__echo", word="é"), call("mcp__demo__freeze"))
    session = wisp.session()
    first = in_background(wisp.run, "go", session, idempotencyKey="k")
    eventually(lambda: first.done() or (proxy.requests[1:] and "freeze" in (folder / "journal").read_text()))
    assert "\\u00e9" in proxy.results[0] and len(processes_with(wisp.folder.name + "\\a")) >= 2
    wisp.kill()
    assert first.exception()
    eventually(lambda: not processes_with(wisp.folder.name + "\\a"))

    proxy.script("Done.")
    assert wisp.start().run("go", session, idempotencyKey="k")["output"]["text"] == "Done."
    assert (folder / "journal").read_text().count('"tools/call"') == 2

    wisp.connect_server("odd", windows(batch), '" & echo made > made.txt & "')
    assert b"cannot safely be given" in wisp.request("GET", "/v1/connectors/odd/tools").data


def test_a_server_started_through_cmd_gets_its_arguments_as_text(wisp):
    batch = wisp.folder / "npx.cmd"
    batch.write_text(f'@"{PYTHON}" -X utf8 "{SERVER}" %*\r\n')
    (folder := wisp.folder / "a&b").mkdir()
    wisp.start().connect_server("demo", "cmd", "/c", windows(batch), windows(folder))
    assert wisp.get("/v1/connectors/demo/tools")["tools"] and (folder / "journal").exists()


def test_closing_stdin_drains(wisp, proxy):
    proxy.script(held := Hold("In time."))
    wisp.start().connect_server("demo", PYTHON, SERVER, windows(wisp.folder))
    outcome = in_background(wisp.run)
    held.wait()
    wisp.order("close")
    eventually(lambda: "runtime.draining" in wisp.log)
    held.release()
    assert outcome.result()["output"]["text"] == "In time." and wisp.exit_code() == 0
    assert "stdin closed" in (wisp.folder / "journal").read_text()
    assert not (wisp.home / "runtime.lock").exists()


def test_output_is_checked_against_a_schema(wisp, proxy):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    proxy.script(call("submit_output", n="one"), call("submit_output", n=1))
    assert wisp.start().run(outputSchema=schema)["output"]["structured"] == {"n": 1}


def test_a_worker_that_never_ends_is_killed_and_replaced(wisp, proxy):
    (wisp.project / "a.txt").write_text(endless := "a" * 60 + "!")
    schema = {"type": "object", "properties": {"word": {"type": "string", "pattern": "^(a+)+$"}}}
    proxy.script(call("fs_grep", pattern="^(a+)+$"), call("fs_grep", pattern="a+!"))
    proxy.script(call("submit_output", word=endless), call("submit_output", word="aa"))
    assert wisp.start().run(outputSchema=schema)["output"]["structured"] == {"word": "aa"}
    assert "took too long" in proxy.results[0]
    assert f"a.txt:1:{endless}" in proxy.results[1]


def test_the_model_and_its_key_are_changed_and_kept(wisp, proxy):
    wisp.start()
    proxy.key, proxy.models = "sk-new", [{"id": "scripted"}, {"id": "other"}]
    assert wisp.request("PUT", "/v1/model", {"model": "other", "apiKey": "sk-new"}).status == 200
    wisp.kill()
    assert wisp.start().run()["status"] == "completed"
    assert proxy.requests[-1]["model"] == "other"


def test_more_connections_than_select_takes_do_no_harm(wisp):
    address = urlsplit(wisp.start().url)
    with ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection((address.hostname, address.port)))
        assert wisp.run()["status"] == "completed"
    program = """
import anyio, asyncio, socket
from wisp.system import limits, process
async def main():
    sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(600)]
    for each in sockets:
        each.bind(("127.0.0.1", 0))
        asyncio.get_running_loop().add_reader(each, arrived.set)
    each.sendto(b"x", each.getsockname())
    await arrived.wait()
    for each in sockets:
        asyncio.get_running_loop().remove_reader(each)
arrived = asyncio.Event()
anyio.run(main, backend_options=process.LOOP_OPTIONS)
print(limits.descriptor_limit())
"""
    assert wisp.python(program) == "512\n"


def test_the_home_admits_its_owner_alone(wisp):
    wisp.home.chmod(0o777)
    ask = "from wisp.system import disk; print(disk.is_readable_by_others(sys.argv[1]))"
    assert wisp.python(ask, windows(wisp.home)) == "True\n"
    wisp.start()
    assert wisp.python(ask, windows(wisp.home)) == "False\n"
    # Wine keeps an ACL as Linux's modes, and counts the account as the file's group too.
    files = [wisp.home / name for name in ("", "runtime.json", "runtime.lock", "wisp.db")]
    assert [file.stat().st_mode & 0o007 for file in files] == [0] * 4
    assert "already served" in wisp.cli("serve").stderr
    wisp.env |= {"WISP_AGENT_TOKEN": TOKEN}
    assert wisp.cli("serve", "--home", "Q:\\on\\no\\drive").returncode == 78


def test_up_the_client_commands_and_stop(wisp, proxy):
    try:
        assert (done := wisp.cli("up")).returncode == 0, done
        proxy.script("Привет", Hold())
        assert wisp.cli("run", "hello").stdout == "Привет\n"
        assert "timed out" in wisp.cli("run", "--timeout", "3", "hello").stderr
        assert wisp.cli("config", "set", "logLevel", "info").returncode == 0
        line = f'{PYTHON} {SERVER} "{windows(wisp.project)}"'
        assert (done := wisp.cli("connectors", "add", "demo", "--stdio", line)).returncode == 0, done
        assert "Windows has no sandbox" in (done := wisp.cli("doctor")).stdout and done.returncode == 0, done
        assert "Task Scheduler" in (done := wisp.cli("install")).stderr and done.returncode == 1
        assert (done := wisp.cli("backup", "..\\home.backup")).returncode == 0, done
        assert (done := wisp.cli("restore", "..\\home.backup", "--home", "again")).returncode == 0, done
    finally:
        stopped = wisp.cli("stop")
    assert stopped.stdout == "stopped\n" and "runtime.stopped" in (wisp.home / "wisp.log").read_text()
    assert wisp.cli("status").returncode == 4


def test_a_whole_command_line_is_imported_with_its_backslashes(wisp):
    servers = {"mcpServers": {"demo": {"command": f"{PYTHON} {SERVER}"}}}
    (wisp.project / ".mcp.json").write_text(json.dumps(servers))
    assert (done := wisp.start().cli("connectors", "import", ".mcp.json", "--yes")).returncode == 0, done
    assert wisp.get("/v1/connectors/demo")["args"] == [SERVER]


def test_a_file_from_an_editor_is_named_as_the_tools_take_it(wisp):
    program = "from wisp.acp.content import _name; print(_name(*sys.argv[1:]))"
    assert wisp.python(program, "file:///c%3A/app/src/a.py#L1", "C:\\app") == "src\\a.py#L1\n"


def test_piped_text_is_read_as_utf_8(wisp):
    program = "import subprocess; subprocess.run(sys.argv[1:], input='Привет'.encode(), check=True)"
    wisp.python(program, *WISP, "config", "set", "model", "-")
    assert json.loads((wisp.home / "runtime.json").read_text())["model"] == "Привет"


def test_up_works_from_a_virtual_environment(wisp):
    assert wisp.wine(PYTHON, "-m", "venv", "--without-pip", "venv").returncode == 0
    wisp.env["WINEPATH"] = windows(FOLDER / "python/Library/bin")  # conda's DLLs
    try:
        assert (done := wisp.wine("venv\\Scripts\\python.exe", WISP[-1], "up")).returncode == 0, done
    finally:
        assert wisp.cli("stop").stdout == "stopped\n"


def test_a_person_approves_a_call_and_cancels_a_run_at_the_console(wisp, proxy):
    proxy.script(call("fs_write", path="a.txt", content="yes"), held := Hold())
    wisp.start()
    console = Terminal(
        wisp,
        "run",
        "--interactive",
        "go",
        command=["wine", *WISP[:3], "-c", AT_A_CONSOLE, WISP[3]],
        controlling=True,
        size=(24, 80),
    )
    try:
        console.expect("[y/n/p/g]")
        console.type("y\r")
        held.wait()
        console.type("\x03")
        assert held.hung_up.wait(PATIENCE) and (wisp.project / "a.txt").read_text() == "yes"
        assert console.finish().returncode == 1
    finally:
        console.process.kill()
