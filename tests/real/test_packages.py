"""Each way of shipping Wisp, installed away from the checkout. These tests need the package index."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.command import Terminal, refused, user  # noqa: F401
from tests.support.counterparts import need
from tests.support.dialect import THINK
from tests.support.proxy import Hold, call, reply, say
from tests.support.runtime import CHECKOUT, eventually
from wisp import __version__
from wisp.system import lock

UV = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
SOURCES = ("wisp", "schemas", "wisp.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "LICENSE")
SOURCES += ("README.md", "CHANGELOG.md")

pytestmark = pytest.mark.timeout(300)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def pythons():
    """The oldest and the newest interpreter that Wisp supports, among those on PATH and pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {}
    for folder in [os.path.dirname(sys.executable), *pyenv.glob("versions/*/bin"), *os.get_exec_path()]:
        for path in Path(folder).glob("python3.*"):
            minor = int(name[1]) if (name := re.fullmatch(r"python3\.(\d+)", path.name)) else 0
            if (
                minor >= 11
                and minor not in found
                and not subprocess.run([path, "-V"], capture_output=True).returncode
            ):
                found[minor] = path
    return {"oldest": found[min(found)], "newest": found[max(found)]}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Built from a copy, since a build leaves files in its tree."""
    need(UV and shutil.which("git"), "uv and git are not installed")
    source, built = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("built")
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(CHECKOUT / name, source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *words, cwd=source, env={"PATH": os.environ["PATH"]})
    run(
        UV, "build", "--python", sys.executable, "--out-dir", built, source
    )  # the wheel is built from the sdist
    return {
        "sdist": next(built.glob("*.tar.gz")),
        "wheel": next(built.glob("*.whl")),
        "git": f"git+{source.as_uri()}",
    }


@pytest.fixture
def stranger(user):  # noqa: F811
    """An account that cannot import from the checkout."""
    del user.env["PYTHONPATH"]
    return user


def do_the_main_job(account, proxy, command):
    (account.project / "queue.txt").write_text("two jobs are stuck")
    up = account.cli("up", "--proxy", proxy.url, "--port", "0", command=command)
    assert up.stdout == f"ready (wisp {__version__}, serve)\n", up.stderr
    assert account.cli("install", command=command).returncode == 0
    # This pattern is matched in a Python child, which has to find the same copy.
    proxy.script(call("fs_grep", pattern="t.o jobs"), "Two are stuck.")
    cron = {"env": {}, "cwd": account.project}
    assert run(account.home / "bin/wisp", "run", "Check the queue.", **cron) == "Two are stuck.\n"
    assert "two jobs are stuck" in proxy.results[0]
    assert run(account.home / "bin/wisp", "stop", **cron) == "stopped\n"
    assert not re.search("library.message|exception=", (account.home / "wisp.log").read_text())


def test_the_sdist_holds_the_changelog(packages):
    with tarfile.open(packages["sdist"]) as sdist:
        assert f"wisp_runtime-{__version__}/CHANGELOG.md" in sdist.getnames()


def test_the_wheel_holds_every_module_and_the_schemas_and_nothing_else(packages):
    names = {name for name in zipfile.ZipFile(packages["wheel"]).namelist() if ".dist-info/" not in name}
    modules = {str(path.relative_to(CHECKOUT)) for path in (CHECKOUT / "wisp").rglob("*.py")}
    data = {"wisp/VERSION", "wisp/py.typed", "wisp/schemas/openapi.json", "wisp/schemas/config.schema.json"}
    assert names == modules | data


@pytest.mark.parametrize("python", ["oldest", "newest"])
@pytest.mark.parametrize("package", ["sdist", "wheel", "git"])
def test_a_package_installs_into_a_clean_environment_and_works(
    packages, pythons, stranger, proxy, package, python
):
    venv = stranger.folder / "venv"
    run(UV, "venv", "--python", pythons[python], venv)
    run(UV, "pip", "install", "--python", venv, packages[package])
    do_the_main_job(stranger, proxy, [venv / "bin/wisp"])


def test_a_missing_extra_is_named(packages, stranger):
    run(UV, "venv", "--python", sys.executable, venv := stranger.folder / "venv")
    run(UV, "pip", "install", "--python", venv, packages["wheel"])
    refused(stranger.cli("up", "--local", "tiny", command=[venv / "bin/python", "-m", "wisp"]), 78, "`local`")
    assert not stranger.home.exists()


@pytest.fixture(scope="module")
def app(packages, tmp_path_factory):
    """A desktop app's folder, read-only. Since that does not stop root, the tests also leave it unchanged."""
    folder = tmp_path_factory.mktemp("app") / "My App's 100% $files"
    run(UV, "pip", "install", "--python", sys.executable, "--target", folder / "vendor", packages["sdist"])
    for name in ("wisp.py", "docs/sidecar.mjs"):
        shutil.copy(CHECKOUT / name, folder)
    folders = [folder, *(path for path in folder.rglob("*") if path.is_dir())]
    for path in folders:
        path.chmod(0o555)
    before = shipped(folder)
    yield folder
    for path in folders:
        path.chmod(0o755)
    assert shipped(folder) == before


def shipped(folder):
    return {
        path: path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"
    }


def test_the_vendored_copy_is_under_7_mb_and_works_without_site_packages(app, stranger, proxy):
    assert sum(shipped(app).values()) < 7_000_000
    do_the_main_job(stranger, proxy, [sys.executable, "-I", "-S", app / "wisp.py"])


def test_the_launcher_says_what_its_vendor_folder_lacks(stranger):
    launcher = shutil.copy(CHECKOUT / "wisp.py", stranger.folder)
    refused(stranger.cli("status", command=[sys.executable, launcher]), 1, "no copy of Wisp in")
    shutil.copytree(CHECKOUT / "wisp", stranger.folder / "vendor/wisp")
    refused(stranger.cli("serve", command=[sys.executable, "-I", "-S", launcher]), 1, "anyio is missing")


@pytest.fixture
def example(app, stranger):
    """Starts the Node example on a terminal."""
    need(shutil.which("node"), "node is not installed")
    started = []

    def start(**env):
        env |= {"PYTHON": sys.executable, "WISP_HOME": str(stranger.home)}
        started.append(Terminal(stranger, ".", command=["node", app / "sidecar.mjs"], env=env))
        return started[-1]

    yield start
    for terminal in started:
        terminal.process.kill()


def answer(terminal, prompt, line, times=1):
    terminal.expect(prompt, times)
    terminal.type(f"{line}\r")


def count_runs(app, account):
    return len(
        json.loads(run(sys.executable, app / "wisp.py", "runs", "list", "--json", env=account.env))["runs"]
    )


def test_the_node_example_is_a_whole_app(example, app, stranger, proxy):
    (notes := stranger.project / "notes.txt").write_text("We recieve it.\n")
    proxy.key, proxy.models = "sk-right", [{"id": f"model-{number}"} for number in range(60)]
    chat = example()

    chat.expect("providers| anthropic, deepseek")
    answer(chat, "or a URL: ", "opnai")
    chat.expect("error| provider must be one of")
    answer(chat, "> ", "/model")
    answer(chat, "or a URL: ", proxy.url, times=2)
    answer(chat, "API key: ", "sk-wrong")
    answer(chat, "API key: ", "sk-right", times=2)
    chat.expect("model-9")  # the last by name, and so on the second page
    answer(chat, "Model: ", "model-7")
    chat.expect("> ", times=2)
    assert [request["model"] for request in proxy.requests] == ["model-7"]

    proxy.script(
        reply(THINK, ("caller__local_time", {"timeZone": "UTC"}), ("caller__local_time", {"timeZone": "?"})),
        call("caller__ask_user", question="Which file?"),
        call("fs_edit", path="notes.txt", old="recieve", new="receive"),
        call("fs_write", path="more.txt", content="Unwanted."),
        working := Hold(call("fs_list"), first="Looking."),
        say("Fixed", "\u2028é.\x1b[2J\nAllow it?"),
    )
    chat.type("Fix the typo.\r")
    chat.expect("thinks| Thought")
    chat.expect("question| Which file?")
    answer(chat, "Your answer: ", "The notes.")
    chat.expect("fs_edit| -We recieve it.\r\nfs_edit| +We receive it.")
    assert notes.read_text() == "We recieve it.\n"
    answer(chat, "[y/N] ", "y")
    answer(chat, "[y/N] ", "", times=2)
    answer(chat, "wisp| Looking.", "Be brief.")
    eventually(lambda: count_runs(app, stranger) == 2)
    working.release()
    chat.expect("calls| fs_list {}")
    chat.expect("note| Your message was taken in.")
    chat.expect("wisp| Fixed\u2028é.<U+1b>[2J\r\nwisp| Allow it?")
    assert " UTC" in proxy.results[0]
    assert "Error: Invalid time zone" in proxy.results[1]
    assert "The notes." in proxy.results[2]
    assert "Be brief." in proxy.messages[-1]["content"]
    assert os.listdir(stranger.project) == ["notes.txt"]
    assert notes.read_text() == "We receive it.\n"

    # A message during the last request is too late to steer, and is answered next.
    proxy.script(last := Hold(" there.", first="Nearly"), "Welcome.", "Bitte.")
    answer(chat, "> ", "Go on.", times=3)
    answer(chat, "wisp| Nearly", "Thanks.")
    eventually(lambda: count_runs(app, stranger) == 4)
    last.release()
    chat.expect("wisp| Welcome.")

    answer(chat, "> ", "/edit", times=4)
    chat.expect("1| Fix the typo.\r\n2| Go on.\r\n3| Thanks.\r\n")
    answer(chat, "Which message? ", "2")
    answer(chat, "In its place: ", "Danke.")
    chat.expect("wisp| Bitte.")
    said = re.findall("Fix the typo|Be brief|Go on|Thanks|Danke", json.dumps(proxy.messages))
    assert said == ["Fix the typo", "Be brief", "Danke"]

    chat.expect("> ", times=5)
    chat.type("\x04")
    done = chat.finish()
    assert done.returncode == 0
    assert "sk-" not in "".join(done.screen)
    assert not (stranger.home / "runtime.lock").exists()


def test_the_node_example_passes_on_a_failed_start(example):
    done = example(WISP_LOG_LEVEL="loud").finish()
    assert done.returncode == 78
    assert "WISP_LOG_LEVEL" in done.screen[0]


def test_the_sidecar_ends_when_its_app_is_killed(example, stranger, proxy):
    proxy.script(hold := Hold())
    settings = {"WISP_PROXY_URL": proxy.url, "WISP_MODEL": "scripted", "WISP_LOG_LEVEL": "info"}
    chat = example(WISP_SHUTDOWN_DRAIN_TIMEOUT_MS="0", **settings)
    answer(chat, "> ", "Look.")
    hold.wait()
    assert json.loads((stranger.home / "runtime.lock").read_text())["kind"] == "desktop"
    chat.process.send_signal(signal.SIGKILL)
    eventually(lambda: not lock.owner(str(stranger.home)))
    chat.expect("runtime.stopped")
    chat.finish()
