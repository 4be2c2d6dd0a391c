import json
import re
import socket
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.command import finish, launch, refused
from tests.support.runtime import eventually
from wisp.system import lock

ODD = """a b 'c' "d" 100%h $HOME ${x} \\n é;"""


def exec_start(unit):
    """The arguments of ExecStart, read by the rules of systemd.service(5). An expansion is an error."""
    line = re.search(r"^ExecStart=(.*)$", unit, re.MULTILINE)[1]
    assert not re.search("[%$]", re.sub(r"%%|\$\$", "", line))
    words = [quoted or bare for quoted, bare in re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', line)]
    plain = (word.replace("%%", "%").replace("$$", "$") for word in words)
    return [word.encode().decode("unicode_escape").encode("latin-1").decode() for word in plain]


def bare(user, *command, **env):
    """Start a command as cron and systemd do, without the user's environment."""
    return launch(SimpleNamespace(env=env, project=user.project), command=command)


@pytest.mark.parametrize("name", [ODD, "line\nbreak"], ids=["odd", "newline"])
def test_the_unit_and_the_shim_work_with_any_path_and_import_nothing_from_the_folder(user, proxy, name):
    folder, file = user.folder / name, user.folder / f"{name}.json"
    flags = "--home", folder, "--config", file
    user.cli("init", *flags, "--proxy", proxy.url, "--port", "0")
    assert user.cli("install", *flags).returncode == 0
    for module in ("json", "runpy", "sitecustomize", "wisp", "anyio"):
        (user.project / f"{module}.py").write_text("import os; os._exit(99)")

    service = bare(user, *exec_start(user.unit.read_text()), PYTHONPATH=".")
    assert eventually(lambda: lock.address(str(folder)))["pid"] == service.pid
    shim = folder / "bin/wisp"
    assert finish(bare(user, shim, "run", ODD)).stdout == "ok\n" and ODD in proxy.messages[-1]["content"]
    assert finish(bare(user, shim, "status", WISP_HOME="other")).returncode == 4
    assert finish(bare(user, shim, "stop")).returncode == finish(service).returncode == 0
    assert finish(bare(user, shim, "up", PYTHONPATH=str(user.project))).returncode == 0


def test_the_cron_line_runs_as_written_and_a_second_fire_meets_the_first_run(user, proxy):
    user.cli("up", "--proxy", proxy.url, "--port", "0")
    user.cli("install")
    (date := user.folder / "programs/date").write_text('#!/bin/sh\nexec /bin/date -d @0 "$@"')
    date.chmod(0o755)
    line = r"""~/.wisp/bin/wisp run "Which jobs are stuck?" --key "stuck-jobs:$(date -u +\%Y-\%m-\%dT\%H:\%M)" """  # noqa: E501
    for _ in range(2):
        fire = bare(
            user, "/bin/sh", "-c", line.replace(r"\%", "%"), HOME=str(user.folder), PATH=str(date.parent)
        )
        done = finish(fire)
        assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
    assert len(proxy.requests) == 1


def test_without_systemd_the_files_are_written_and_the_remaining_steps_are_listed(user):
    user.cli("init")
    user.configure(shutdownDrainTimeoutMs=600_500)
    env = {"PATH": "", "WISP_API_KEY": "secret-key", "OTEL_EXPORTER_OTLP_HEADERS": "key=secret-key"}
    done = user.cli("install", env=env)
    assert (done.returncode, done.stdout) == (0, f"{user.home}/bin/wisp\n{user.unit}\n")
    for words in (
        "systemctl --user enable wisp",
        "systemctl --user start wisp",
        "enable-linger",
        "WISP_API_KEY",
        "OTEL_EXPORTER_OTLP_HEADERS",
    ):
        assert words in done.stderr
    unit = user.unit.read_text()
    assert "StartLimitIntervalSec=0" in unit.partition("[Service]")[0]
    assert {"RestartPreventExitStatus=78", "KillMode=mixed", "TimeoutStopSec=615"} <= {*unit.splitlines()}
    written = unit + (user.home / "bin/wisp").read_text() + done.stderr
    assert "secret-key" not in written and user.config["agentToken"] not in written


def test_the_service_is_started_only_if_it_can_start(user, proxy):
    user.systemd_refuses()
    assert "wisp init" in user.cli("install").stderr
    user.cli("up", "--proxy", proxy.url, "--port", "0")
    assert "wisp stop" in user.cli("install").stderr
    assert user.systemctl_calls == ["daemon-reload", "enable wisp.service"] * 2
    user.cli("stop")
    assert json.loads(user.cli("install", "--json").stdout)["started"]
    assert user.systemctl_calls[-1] == "start wisp.service"


def test_uninstall_removes_this_homes_files_and_keeps_its_data(user):
    user.systemd_refuses()
    user.cli("init", "--port", "0")
    user.cli("install")
    unit = user.unit.read_text()
    refused(user.cli("install", "--home", "other"), 1, "not this home's")
    assert "stays" in user.cli("uninstall", "--home", "other").stderr
    assert user.unit.read_text() == unit

    data = set(user.home.iterdir()) - {user.home / "bin"}
    removed = json.loads(user.cli("uninstall", "--json").stdout)["removed"]
    assert removed == [str(user.unit), str(user.home / "bin/wisp")]
    assert user.systemctl_calls[-2:] == ["disable --now wisp.service", "daemon-reload"]
    assert not user.unit.exists() and set(user.home.iterdir()) == data > {user.home / "runtime.json"}
    again = user.cli("uninstall")
    assert (again.returncode, again.stderr) == (0, "Nothing was installed.\n")


def test_the_shim_serves_a_home_that_the_config_names(user, proxy):
    user.cli("init", "--proxy", proxy.url, "--port", "0")
    user.configure(wispHome=str(user.home))
    user.cli("install")
    subprocess.run([user.home / "bin/wisp", "up"], env={}, check=True, capture_output=True)


def test_a_service_that_could_not_start_is_not_started_and_the_cause_is_given(user):
    user.systemd_refuses()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        user.cli("init", "--port", str(taken.getsockname()[1]))
        refused(user.cli("install", env={"WISP_PORT": "0"}), 78, "cannot start", "in use")
    assert "start wisp.service" not in user.systemctl_calls
