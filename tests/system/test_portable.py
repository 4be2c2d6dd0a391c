"""What only some systems have is used by `wisp.system` alone."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.folders import plant
from tests.support.runtime import CHECKOUT

# The shell needs Linux. The embedded model and Telegram have been run nowhere else.
EXEMPT = ("system/", "tools/shell/", "proxy/local/", "connectors/telegram/")
NOT_PORTABLE = re.compile(
    r"""(fcntl|grp|pwd|pty|resource|select|signal|syslog|termios|tty|ctypes|msvcrt|winreg)(\.\w+)?
    |wisp\.system\.windows.*|sys\.platform|os\.name|platform\..*|time\.(tzset|clock_\w+)
    |socket\.(AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT|TCP_KEEP\w+)
    |os\.(O_(?!RDONLY|WRONLY|RDWR|CREAT|EXCL|TRUNC|APPEND)\w+|[gs]ete?(res)?[ugs]id|[gs]etpg\w+
        |fork\w*|kill\w*|wait\w*|posix_\w+|sched_\w+
        |[fl]?chown|[fl]?chmod|p(read|write)v?|(read|write)v|f(data)?sync|sync|f?statvfs|sysconf
        |uname|nice|ttyname|mkfifo|pipe2|lockf|fwalk|environb|[gs]et_blocking|getloadavg)
    |anyio\.(open_process|run_process|open_signal_receiver|connect_unix)
    |(\w*dir_fd|pass_fds|preexec_fn|start_new_session|process_group)=|os\.access:follow_symlinks=""",
    re.VERBOSE,
)


def not_portable(source):
    used = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                used += [alias.name for alias in node.names]
            case ast.ImportFrom():
                used += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute(value=ast.Name(id="os" | "sys" | "socket" | "time" | "anyio" | "platform")):
                used.append(f"{node.value.id}.{node.attr}")
            case ast.Call(keywords=[_, *_]):
                used += [f"{keyword.arg}=" for keyword in node.keywords]
                if isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Name):
                    used += [f"{node.func.value.id}.{node.func.attr}:{each.arg}=" for each in node.keywords]
    return [*filter(NOT_PORTABLE.fullmatch, used)]


def test_no_other_module_uses_a_name_that_some_system_lacks_or_asks_which_system_it_is():
    files = {str(file.relative_to(CHECKOUT / "wisp")): file for file in (CHECKOUT / "wisp").rglob("*.py")}
    checked = {
        name: not_portable(file.read_text()) for name, file in files.items() if not name.startswith(EXEMPT)
    }
    assert "runtime.py" in checked and not {name: found for name, found in checked.items() if found}


@pytest.mark.parametrize(
    "source",
    ["import pwd", "from os import getuid", "os.O_NOFOLLOW", "os.fsync(1)", "sys.platform", "f(dir_fd=1)"],
)
def test_the_check_sees_each_way_of_using_one(source):
    assert not_portable(source)


@pytest.mark.parametrize(
    ("system", "private"), [("win32", "AppData"), ("darwin", "Library"), ("linux", None)]
)
def test_the_folder_where_a_system_keeps_settings_is_private(tmp_path, system, private):
    plant(tmp_path, {"AppData/key": "text", "Library/key": "text"})
    program = f"""
import importlib, sys, types
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.system import user
sys.modules["wisp.system.windows"] = types.SimpleNamespace(account=None, files=None)
sys.platform = {system!r}; importlib.reload(user); sys.platform = "linux"
for path in ("AppData/key", "Library/key"):
    try: Folder({str(tmp_path)!r}, ()).read_bytes(path)
    except FolderError as error: print(error)
"""
    said = subprocess.check_output(
        [sys.executable, "-c", program], env={"HOME": tmp_path}, cwd=CHECKOUT, text=True
    )
    assert said == (f"{private}/key is private, and closed to the agent.\n" if private else "")
