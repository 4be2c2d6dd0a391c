"""An agent cannot change the code that runs outside its confinement."""

import shutil
import subprocess
import sys

import pytest

from tests.support.counterparts import need
from tests.support.folders import plant
from tests.support.proxy import call
from tests.support.runtime import CHECKOUT, environment
from wisp.project.errors import FolderError


def copy_wisp(folder, schemas):
    shutil.copytree(CHECKOUT / "wisp", folder / "wisp")
    shutil.copytree(CHECKOUT / "schemas", folder / schemas)


@pytest.mark.parametrize("tool", ["fs_write", "bash_run"])
@pytest.mark.parametrize(
    ("site", "schemas", "others"),
    [
        ("app/vendor", "wisp/schemas", ["app/vendor/h11.py", "app/wisp.py"]),
        (".", "schemas", ["schemas/new.json", "wisp.py"]),
    ],
    ids=["vendored", "checkout"],
)
def test_a_copy_in_the_project_cannot_be_written(prepare, project, proxy, tool, site, schemas, others):
    need(tool != "bash_run" or shutil.which("bwrap"), "bubblewrap is not installed")
    copy_wisp(project / site, schemas)
    wisp = prepare(env={"PYTHONPATH": project / site}).start(cwd="/")
    wisp.rule(tool)
    code = [f"{site}/wisp/system/keeper.py", f"{site}/wisp/tools/grep.py", *others]
    for path in [*code, "app/notes"]:
        arguments = {"path": path, "content": "x"} if tool == "fs_write" else {"command": f"printf x >{path}"}
        (project / "app").mkdir(exist_ok=True)
        proxy.script(call(tool, **arguments), "Done.")
        assert [made["ok"] for made in wisp.run()["toolCalls"]] == [path not in code]
        assert ((project / path).exists() and (project / path).read_text() == "x") == (path not in code)


def test_the_interpreter_and_the_import_path_are_protected_but_not_what_lies_beside(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "project/.venv"))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project/plugins")
    monkeypatch.syspath_prepend("/")
    folder = plant(tmp_path / "project", {})
    for path in (".venv/pyvenv.cfg", ".venv/etc/x", "lib/python3/os.py", "bin/python3", "plugins/h11.py"):
        with pytest.raises(FolderError, match="part of Wisp"):
            folder.write(path, b"x")
    assert folder.write("src/main.py", b"x") == "src/main.py"


def test_a_child_imports_nothing_that_was_dropped_into_a_checkout(tmp_path):
    copy_wisp(tmp_path, "schemas")
    plant(
        tmp_path, {"wisp/probe.py": "import json, h11\ntry: import absent\nexcept ImportError: print('ok')"}
    )
    ask = "import sys; from wisp.system import process; print(*process.python('wisp.probe'), sep='\\n')"
    command = subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path, env=environment(), text=True)
    plant(tmp_path, {f"{name}.py": "print('planted')" for name in ("json", "h11", "absent", "pkgutil")})
    assert subprocess.check_output(command.splitlines(), env={}, text=True) == "ok\n"


def test_a_shim_names_no_module_and_imports_nothing_that_was_dropped_into_a_checkout(tmp_path):
    copy_wisp(tmp_path, "schemas")
    ask = "from wisp.system import process; print(process.shim_script('/home', None))"
    shim = subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path, env=environment(), text=True)
    assert "wisp." not in shim
    plant(tmp_path, {f"{name}.py": "print('planted')" for name in ("argparse", "runpy", "pkgutil", "typing")})
    version = subprocess.check_output(["/bin/sh", "-c", shim, "wisp", "--version"], env={}, text=True)
    assert version.startswith("wisp ")
