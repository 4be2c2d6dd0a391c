import shutil
import subprocess

import pytest

from tests.support.command import user  # noqa: F401
from tests.support.counterparts import need


@pytest.mark.parametrize("name", ["plain", """a b 'c' "d" 100%z $HOME \\q é\t;"""], ids=["plain", "odd"])
def test_systemd_accepts_the_unit_and_reads_its_paths_as_they_are(user, tmp_path, name):  # noqa: F811
    need(shutil.which("systemd-analyze"), "systemd-analyze is not installed")
    assert user.cli("install", "--home", tmp_path / name).returncode == 0

    def verify(**env):
        command = ["systemd-analyze", "verify", "--recursive-errors=no", user.unit]
        return subprocess.run(command, env=user.env | env, capture_output=True, text=True)

    done = verify()
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    # At this level it prints the command as it has parsed it, shell-quoted, with `$$` not yet halved.
    parsed = verify(SYSTEMD_LOG_LEVEL="debug").stdout.partition("Command Line: ")[2].partition("\n")[0]
    assert parsed.replace("\\", "").count(name.replace("$", "$$").replace("\\", "").replace("\t", "t")) == 2
