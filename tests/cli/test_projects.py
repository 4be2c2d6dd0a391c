"""`wisp projects`. The programs here are files that would leave a mark if they were run."""

import json
import os

import pytest

from tests.support.command import Terminal, refused
from tests.support.proxy import call
from tests.support.shell import write
from wisp.cli.commands.toolchain import Toolchain


def view(wisp):
    return wisp.get("/v1/projects", projectRoot=str(wisp.project))


def program(path, first_line="#!/bin/sh"):
    write(path, f'{first_line}\n: >"$0.ran"\n').chmod(0o755)
    return path


def python(prefix):
    (prefix / "lib").mkdir(parents=True)
    return program(prefix / "bin/python3")


def venv(prefix, base, copies=False):
    write(prefix / "pyvenv.cfg", f"home = {base.parent}\n")
    pytest = program(prefix / "bin/pytest", f"#!{prefix}/bin/python")
    program(prefix / "bin/python") if copies else (prefix / "bin/python").symlink_to(base)
    return pytest


@pytest.fixture
def needs(tmp_path, project, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("PYENV_VERSION", raising=False)

    def needs(file, *search_path):
        """What is added, what is suggested, and the PATH entries."""
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, (file.parent, *search_path))))
        (found := Toolchain([project])).add(file.name)
        assert not [*tmp_path.rglob("*.ran")]
        lists = (found.read, found.suggested, found.search_path)
        return tuple(" ".join(sorted(str(path.relative_to(tmp_path)) for path in paths)) for paths in lists)

    return needs


@pytest.mark.parametrize("copies", [False, True])
def test_a_venv_needs_its_base_python_which_one_in_the_project_only_suggests(
    needs, tmp_path, project, copies
):
    base = python(tmp_path / "base")
    assert needs(venv(tmp_path / "venv", base, copies)) == ("base venv", "", "venv/bin")
    assert needs(venv(project / ".venv", base, copies)) == ("", "base", "project/.venv/bin")


def test_a_link_or_a_script_in_the_project_only_suggests(needs, tmp_path, project):
    base = python(tmp_path / "base")
    (project / "env").symlink_to(venv(tmp_path / "venv", base).parent.parent)
    assert needs(project / "env/bin/pytest")[:2] == ("", "base venv")
    assert needs(program(project / "run", "#!/usr/bin/env python3"), base.parent)[:2] == ("", "base")
    (project / "inner").symlink_to(base)
    (tmp_path / "outer").symlink_to(project / "inner")
    assert needs(tmp_path / "outer")[:2] == ("", "base")


def test_a_pyenv_shim_stands_for_the_chosen_version(needs, tmp_path, project):
    for version in ("3.1.0", "3.12.9", "3.12.10"):
        python(tmp_path / "pyenv/versions" / version)
    shim = program(tmp_path / "pyenv/shims/python3")
    write(tmp_path / "pyenv/version", "3.1\n")
    assert needs(shim) == ("pyenv/versions/3.1.0", "", "pyenv/versions/3.1.0/bin")
    write(project / ".python-version", "3.12\n")
    assert needs(shim)[:2] == ("", "pyenv/versions/3.12.10")


def test_nvm_and_conda_are_taken_whole_but_not_a_prefix_that_holds_much_else(needs, tmp_path):
    node = program(tmp_path / "nvm/v22/bin/node")
    program(tmp_path / "nvm/v22/lib/node_modules/npm/bin/cli.js", "#!/usr/bin/env node")
    (npm := node.with_name("npm")).symlink_to("../lib/node_modules/npm/bin/cli.js")
    assert needs(npm) == ("nvm/v22", "", "nvm/v22/bin")
    write(tmp_path / "conda/envs/a/conda-meta/history")
    assert needs(program(tmp_path / "conda/envs/a/bin/R"))[0] == "conda/envs/a"
    write(tmp_path / "user/.local/lib/python3.11/site-packages/black.py")
    black = program(tmp_path / "user/.local/bin/black", "#!/usr/bin/python3")
    assert needs(black)[0] == "user/.local/bin/black user/.local/lib/python3.11"


def test_settings_are_set_shown_and_taken_back(wisp, project, tmp_path):
    data, repository = write(tmp_path / "data/file").parent, write(tmp_path / "repo/HEAD").parent
    (repository / "objects").mkdir()
    before = view(wisp)
    wisp.cli(
        "projects", "set", "--network", "on", "--shell", "read-only", "--memory", "on", "--read", "../data"
    )
    wisp.cli("projects", "set", str(project), "--repository", "../repo")
    switched = before | {"bashNetwork": True, "bashReadOnly": True, "memory": True}
    shown = json.loads(wisp.cli("projects", "show", "--json").stdout)
    assert shown == switched | {"bashReadPaths": [str(data)], "bashRepository": str(repository)}
    assert f"read        {data}\n" in wisp.cli("projects", "show").stdout
    wisp.cli("projects", "set", "--remove", "../data", "--remove", "../repo")
    assert view(wisp) == switched

    (project / "link").symlink_to(repository)
    refused(wisp.cli("projects", "set", "--repository", "link"), 1, "the agent can change")
    refused(wisp.cli("projects", "set", "--read", "../typo"), 1, "does not exist")
    refused(wisp.cli("projects", "set", "--remove", "../data"), 1, "is not among")
    refused(wisp.cli("projects", "set"), 2, "name a setting")


def test_expose_adds_only_what_the_owner_accepts(wisp, project, tmp_path):
    base = python(tmp_path / "base")
    inner, outer = str(venv(project / ".venv", base)), str(venv(tmp_path / "venv", base))
    refused(wisp.cli("projects", "expose", "no-such-program"), 1, "not a program on your PATH")
    assert wisp.cli("projects", "expose", outer, input="y\n").returncode == 1 and not view(wisp)["bashPath"]
    assert f"set {project} --read {tmp_path}/base\n" in wisp.cli("projects", "expose", inner, "--yes").stderr
    for answer, read in (("\n", []), ("y\n", [f"{tmp_path}/venv", f"{tmp_path}/base"])):
        terminal = Terminal(wisp, "projects", "expose", outer)
        terminal.type("y\n")  # before the question, so it is no answer
        terminal.expect("[y/N]")
        terminal.type(answer)
        terminal.finish()
        assert view(wisp)["bashReadPaths"] == read
    wisp.cli("projects", "set", "--remove", "../venv")
    assert view(wisp)["bashPath"] == [f"{project}/.venv/bin"]


def test_trust_shows_every_character_and_accepts_only_what_it_showed(start, proxy, project):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    text = r"a\033[2K\rb\u202e\U000e0041\ufe01\nTrusted.\n%0200d"
    skill = r"$'.claude/skills/a\n+forged'"
    command = f"printf '{text}' >AGENTS.md; mkdir -p {skill}; echo a >{skill}/SKILL.md"
    proxy.script(call("bash_run", command=command), "done")
    wisp.run()
    done = wisp.cli("projects", "trust", input="y\n")
    *lines, _refusal = done.stderr.splitlines()
    assert r"| +a\x1b[2K\rb\u202e\U000e0041\ufe01" in lines and "| +forged" not in done.stderr
    assert [line for line in lines if line[0] not in "|:" or len(line) > 80] == [
        "These changes are not trusted:"
    ]
    assert done.returncode == 1 and done.stderr.startswith(
        wisp.cli("projects", "show").stdout.split("\n\n")[1][:99]
    )

    terminal = Terminal(wisp, "projects", "trust")
    terminal.expect("[y/N]")
    write(project / "AGENTS.md", "changed meanwhile")
    terminal.type("y\n")
    assert terminal.finish().returncode == 1 and view(wisp)["untrusted"]
    assert wisp.cli("projects", "trust", "--yes").stdout == "Trusted.\n" and not view(wisp)["untrusted"]
