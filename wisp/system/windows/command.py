"""Command lines on Windows, where a program gets one string and splits it itself. No I/O.

A batch file, such as `npx.cmd`, is run by cmd.exe, which reads its arguments as part of a command. Between
quotes it takes `&`, `|`, `<`, `>` and `^` as text. But it still expands `%` and `!` there, a line end still
ends the command, and nothing can escape a quote. So arguments are quoted, and those few are refused.

Other programs' lists of MCP servers often say `cmd /c npx ...`, and the words after `/c` are treated in the
same way. A single word after `/c` is a script, as after `sh -c`, and is left for cmd.exe to interpret.
"""

import errno
import ntpath
import re
import subprocess
from collections.abc import Sequence

PROGRAMS, BATCH_FILES = (".com", ".exe"), (".bat", ".cmd")

# /d skips the registry's AutoRun, and /s takes off the outer quotes and no others.
_SWITCHES = "/d /v:off /s"
_PLAIN = re.compile(r"[A-Za-z0-9_@+./:\\-]+")
_UNQUOTABLE = re.compile(r'["%!\x00-\x1f]')


def line(argv: Sequence[str], cmd_exe: str) -> str:
    """What to give CreateProcess. Raises OSError."""
    if ntpath.basename(argv[0]).lower() == "cmd.exe":
        switch = next((at for at, word in enumerate(argv) if word.lower() in ("/c", "/k")), len(argv))
        if len(words := argv[switch + 1 :]) > 1:
            _check_quotable(words, argv[0])
            # A plain name stays bare: in a batch file that is found on PATH by a quoted name, %~dp0 is wrong.
            command = " ".join(map(_quote, words))
            return f'{subprocess.list2cmdline(argv[:switch])} {_SWITCHES} {argv[switch]} "{command}"'
    if argv[0].lower().endswith(PROGRAMS):
        return subprocess.list2cmdline(argv)
    # Windows would also hand `x.cmd.` to cmd.exe, so an ending that is not known is not passed on.
    if not argv[0].lower().endswith(BATCH_FILES):
        raise OSError(errno.ENOEXEC, "its name must end in .exe, .com, .cmd or .bat", argv[0])
    _check_quotable(argv, argv[0])
    command = " ".join([f'"{argv[0]}"', *map(_quote, argv[1:])])
    return f'"{cmd_exe}" {_SWITCHES} /c "{command}"'


def _check_quotable(words: Sequence[str], program: str) -> None:
    if any(map(_UNQUOTABLE.search, words)):
        problem = 'a batch file or `cmd /c` cannot safely be given ", %, ! or a control character'
        raise OSError(errno.EINVAL, f"{problem}; pass that value in a variable", program)


def _quote(argument: str) -> str:
    if _PLAIN.fullmatch(argument):
        return argument
    # The program that the batch file starts would take a last backslash as escaping the quote.
    backslashes = argument[len(argument.rstrip("\\")) :]
    return f'"{argument}{backslashes}"'
