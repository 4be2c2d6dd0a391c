"""The parts of Windows' support that need no Windows. `.ci/wine` runs the rest."""

import ntpath
import random
import re
import select
import selectors
import socket
from contextlib import ExitStack

import pytest

from wisp.project.bounds import normcase
from wisp.system.windows import command, names, selector

ROOT = r"C:\Users\me\project"
PIECES = [
    *("a", "B", "é", ".git", "AGENTS.md", "x.txt", "GIT~1", "~2", "nul", "Com1", "LPT²", "CONOUT$", "1"),
    *("/", "/", "\\", "\\", ".", "..", " ", ":", "::$DATA", "*", "?", '"', "<", "\0", "\n"),
    *("C:", "c:\\", "D:/", "\\\\?\\", "\\\\.\\", "\\??\\", "//host/share/", ROOT + "\\"),
]
DEVICES = {"CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"}
DEVICES |= {port + digit for port in ("COM", "LPT") for digit in "0123456789¹²³"}


def allowed_paths():
    rng, found = random.Random(1), []
    for _ in range(20_000):
        path = "".join(rng.choices(PIECES, k=rng.randint(0, 6)))
        try:
            found.append((path, names.join(ROOT, path)))
        except OSError as error:
            assert error.strerror
    assert len(found) > 2000
    return found


def test_an_allowed_path_is_what_windows_makes_of_it_and_holds_nothing_that_windows_reads_further():
    for path, full in allowed_paths():
        expected = ntpath.normpath(ntpath.join(ROOT, path))
        assert full == expected[0].upper() + expected[1:] and re.match(r"[A-Z]:\\", full), path
        assert names.join("E:\\other", full) == full == names.join(ROOT, full.replace("\\", "/"))
        for name in filter(None, full[3:].split("\\")):
            assert name == name.rstrip(". ") and not {*name} & {*':<>"|?*/\0\n'}, path
            assert name.partition(".")[0].rstrip().upper() not in DEVICES, path
            assert not re.fullmatch(r"[^.]{0,6}~[0-9](\.[^.]{1,3})?", name), path


def test_every_spelling_of_a_protected_file_is_refused_or_compares_equal():
    rng, outcomes = random.Random(2), set()

    def respell(name, short):
        name = "".join(rng.choice([char.lower(), char.upper()]) for char in rng.choice([name] * 5 + [short]))
        ending = rng.choice([""] * 8 + [".", " ", ". .", "::$DATA", ":$I30:$INDEX_ALLOCATION", ":x"])
        return rng.choice(["", "./", "x/../", "x\\.\\..\\"]) + name + ending + rng.choice(["/", "\\", "\\/"])

    starts = ["", "..\\project\\", "c:/users/ME/project/", "C:", ROOT[2:] + "\\", f"\\\\?\\{ROOT}\\"]
    starts += [f"\\\\.\\{ROOT}\\", f"\\\\localhost\\C${ROOT[2:]}\\", "C:\\Users\\me\\PROJEC~1\\"]
    for _ in range(5000):
        path = rng.choice(starts) + respell(".git", "GIT~1") + respell("config.worktree", "CONFIG~1.WOR")
        try:
            outcomes.add(normcase(names.join(ROOT, path)))
        except OSError:
            outcomes.add("refused")
    assert outcomes == {"refused", normcase(ROOT + r"\.git\config.worktree")}


def test_letters_that_are_one_in_upper_case_compare_equal():
    letters = [char for char in map(chr, range(0x10000)) if char.upper() != char or char.lower() != char]
    assert all(normcase(char) == normcase(char.upper()) == normcase(char.lower()) for char in letters)


@pytest.mark.parametrize(
    "name", ["console.log", "nullable", "COM10", "notes.txt~", "~$a.docx", "a-long-name~1"]
)
def test_names_that_only_look_special_are_allowed(name):
    assert names.join(ROOT, name) == f"{ROOT}\\{name}"


def test_the_literal_prefix_is_dropped_before_a_drive_letter_alone():
    for _, full in allowed_paths():
        assert names.plain(names.LITERAL + full) == names.plain(full) == full
    assert names.plain(share := names.LITERAL + r"UNC\host\share") == share


def test_a_project_on_a_network_is_refused():
    with pytest.raises(OSError, match="network"):
        names.join(r"\\localhost\C$\Users\me", ".wisp/login.json")


def test_links_are_told_from_other_reparse_points():
    symlink, junction, linux_symlink, one_drive, deduplicated = (
        0xA000000C,
        0xA0000003,
        0xA000001D,
        0x9000001A,
        0x80000013,
    )
    assert all(map(names.is_link, [symlink, junction, linux_symlink]))
    assert not any(map(names.is_link, [0, one_drive, deduplicated]))


def words_of(line):
    """As a C program splits a command line in which no quote is escaped."""
    found = re.findall(r'"((?:[^"]*[^"\\])?)(\\*)"|([^" ]+)', line)
    assert all(len(backslashes) % 2 == 0 for _, backslashes, _ in found), line
    return [bare or quoted + backslashes[::2] for quoted, backslashes, bare in found]


def test_a_batch_file_gets_its_arguments_whole_and_cmd_gets_no_command_from_them():
    rng, passed = random.Random(3), 0
    for _ in range(5000):
        arguments = [
            "".join(rng.choices('aaé  \\\\&|<>^(),;=@"%!\n\r', k=rng.randint(0, 4))) for _ in range(2)
        ]
        argv = [rng.choice([r"C:\a & b\npx.cmd", r"C:\x.BAT"]), *arguments]
        if {*"".join(arguments)} & {*'"%!\n\r'}:
            with pytest.raises(OSError, match="cannot safely"):
                command.line(argv, "cmd.exe")
            continue
        inner = re.fullmatch(r'"cmd.exe" /d /v:off /s /c "(.*)"', command.line(argv, "cmd.exe"))[1]
        assert not {*"".join(inner.split('"')[::2])} & {*"&|<>^(),;="} and words_of(inner) == argv
        passed += 1
    assert passed > 1000


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["/c", "npx", "-y", "a?b=1&c=2"], '/d /v:off /s /c "npx -y "a?b=1&c=2""'),
        (["/q", "/C", r"C:\a b\x.cmd", "/c", "|"], r'/q /d /v:off /s /C ""C:\a b\x.cmd" /c "|""'),
        (["/c", "cd %TEMP% && node x"], '/c "cd %TEMP% && node x"'),
    ],
)
def test_the_words_after_cmds_c_stay_text_unless_they_are_one_script(arguments, expected):
    assert command.line([r"C:\Windows\CMD.EXE", *arguments], "unused") == rf"C:\Windows\CMD.EXE {expected}"


@pytest.mark.parametrize("word", ['a"&b', "%PATH%", "!a!", "a\nb"])
def test_a_word_that_cmd_would_interpret_even_in_quotes_is_refused(word):
    with pytest.raises(OSError, match="cannot safely"):
        command.line([r"C:\Windows\cmd.exe", "/c", "npx", word], "unused")


@pytest.mark.parametrize("program", ["npx.cmd.", "npx.cmd ", "npx.cmd::$DATA", "npx", "x.ps1"])
def test_only_known_kinds_of_program_are_started(program):
    with pytest.raises(OSError, match="must end in"):
        command.line([program], "cmd.exe")


def test_the_selector_watches_more_sockets_than_select_takes(monkeypatch):
    def limited(readers, writers, others, timeout, real=select.select):
        assert max(len(readers), len(writers)) <= 4
        return real(readers, writers, others, timeout)

    monkeypatch.setattr(selector, "MAX_SOCKETS", 4)
    monkeypatch.setattr(select, "select", limited)
    monkeypatch.setattr(selector.Selector, "_select", staticmethod(limited))
    with ExitStack() as stack, selector.Selector() as watching:
        pairs = [[*map(stack.enter_context, socket.socketpair())] for _ in range(10)]
        keys = [watching.register(near, selectors.EVENT_READ) for near, _ in pairs]
        assert watching.select(None) == []
        for index in (0, 9):
            pairs[index][1].send(b"x")
        writer = watching.register(pairs[5][1], selectors.EVENT_WRITE)
        assert watching.select(0) == [(keys[0], 1), (keys[9], 1), (writer, 2)]
