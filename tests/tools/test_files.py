import os
import random
from pathlib import Path

import anyio
import pytest

from tests.support.folders import SKILL, plant
from tests.support.workspace import workspace_for
from tests.tools.conftest import TOOLS
from wisp.failures import ToolError
from wisp.project.instructions import read_project
from wisp.text.sanitize import defuse
from wisp.tools.files import edit, grep, search


@pytest.mark.parametrize(
    ("content", "arguments", "text"),
    [
        ("a\r\nb\n", {}, "a\r\nb\n"),
        ("\ufeffa", {"offset": 0, "limit": 10**30}, "a"),
        (
            "a\nb\x0cc\nd\n",
            {"offset": 2.0, "limit": 1.0},
            "b\x0cc\n[Lines 2 to 2 of 3. Go on with offset 3.]",
        ),
        ("a\nb\nc", {"offset": 2}, "b\nc\n[Lines 2 to 3 of 3.]"),
        ("", {}, "[The file is empty.]"),
        ("\ufffd", {}, "\ufffd"),
    ],
)
def test_read_gives_the_lines_asked_for(call, content, arguments, text):
    assert call("fs_read", {"f": content}, path="f", **arguments).text == text


def test_read_says_what_it_cannot_show(call):
    assert call("fs_read", {"f": b"caf\xe9"}, path="f").text.startswith("caf\\xe9\n[The file is not UTF-8")
    with pytest.raises(ToolError, match="last line is 1"):
        call("fs_read", path="f", offset=1e300)
    with pytest.raises(ToolError, match="binary"):
        call("fs_read", {"f": b"\x89PNG\0"}, path="f")


def test_what_is_written_is_read_back_exactly(call, tmp_path):
    content = "می\u200cشنید 👩\u200d🔬\r\n"
    assert call("fs_write", path=str(tmp_path / "a/b/../c.md"), content=content).text.endswith(" a/c.md.")
    assert (tmp_path / "a/c.md").read_bytes() == content.encode()
    assert call("fs_read", path="a/c.md").text == content


def test_half_a_surrogate_pair_is_written_as_a_replacement_character(call, tmp_path):
    call("fs_write", path="f", content="\ud83d")
    assert (tmp_path / "f").read_bytes() == "\ufffd".encode()


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\n", "a\nb", "A\nb", b"A\r\nb\r\n"),
        (b"a\r\nb\r\n", "a", "a\nx", b"a\r\nx\r\nb\r\n"),
        (b"a\nb\n", "a\r\nb", "A\r\nb", b"A\nb\n"),
        (b"a\r\nb\nc\r\nd", "a\nb\nc", "A\nB\nC", b"A\r\nB\nC\r\nd"),
        (b"a\nb\r\nc\n", "b\n", "b\nx\n", b"a\nb\r\nx\r\nc\n"),
        (b"a\nb\r\nc\n", "b\n", "", b"a\nc\n"),
        (b"\xef\xbb\xbfa caf\xe9\r", "a c", r"\1 c", b"\xef\xbb\xbf\\1 caf\xe9\r"),
    ],
)
def test_an_edit_keeps_line_ends_and_every_other_byte(call, tmp_path, before, old, new, after):
    assert call("fs_edit", {"f": before}, path="f", old=old, new=new).text == "Edited f."
    assert (tmp_path / "f").read_bytes() == after


@pytest.mark.parametrize("token", ["<eos>", "</think>", "[INST]", "]~b]", "\u2039a\u203a <|im_end|>"])
def test_a_line_copied_with_look_alikes_is_edited_and_keeps_its_own_characters(call, tmp_path, token):
    shown = defuse(line := f"x = '{token}'  # old")
    assert shown != line
    call("fs_edit", {"f": line}, path="f", old=shown, new=shown.replace("old", "new"))
    assert (tmp_path / "f").read_text() == line.replace("old", "new")
    call("fs_edit", {"f": shown}, path="f", old=shown, new=shown + "!")
    assert (tmp_path / "f").read_text() == shown + "!"


def test_long_arguments_are_refused_by_the_tools_and_not_by_their_schemas(call):
    assert not any("maxLength" in str(tool.parameters) for tool in TOOLS.values())
    for tool, name in [("fs_read", "path"), ("fs_glob", "pattern"), ("fs_grep", "pattern")]:
        with pytest.raises(ToolError, match=f"A {name} has at most"):
            call(tool, **{name: "a" * 5000})


def test_any_edit_changes_the_text_asked_for_and_nothing_around_it():
    rng = random.Random(0)

    def text(size, pieces=(b"a", b"b", b"\n")):
        return b"".join(rng.choices(pieces, k=rng.randrange(size)))

    for _ in range(4000):
        head, tail = (text(8, (b"x", b"\n", b"\r\n")) for _ in range(2))
        old, new = rng.choice([b"a", b"\na", b"a\n"]) + text(2), text(5)
        middle = text(10, (b"a", b"b", b"\n", b"\r\n", old))
        data = head + b"[" + middle + b"]" + tail
        plain = data.replace(b"\r\n", b"\n")
        if old in plain and old != new:
            result = edit.replace(data, old, new, replace_all=True, limit=1000)
            assert result.replace(b"\r\n", b"\n") == plain.replace(old, new)
            assert result.startswith(head + b"[") and result.endswith(b"]" + tail)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"old": "b", "new": "c"}, "not in the file"),
        ({"old": "aa", "new": "c"}, "more than once"),
        ({"old": "a", "new": "a"}, "the same"),
        ({"old": "a", "new": "c" * 2**23, "replaceAll": True}, "16 MiB"),
    ],
)
def test_an_edit_that_cannot_be_done_changes_nothing(call, tmp_path, arguments, cause):
    with pytest.raises(ToolError, match=cause):
        call("fs_edit", {"f": "aaa"}, path="f", **arguments)
    assert (tmp_path / "f").read_text() == "aaa"


def test_runs_that_edit_one_file_at_once_lose_no_edit(tmp_path):
    outer = read_project(plant(tmp_path, {"sub/f": "".join(f"<{n}>" for n in range(30))}))
    inner = read_project(plant(tmp_path / "sub", {}))

    async def race():
        async with anyio.create_task_group() as group:
            for n in range(30):
                project, path = (outer, "sub/f") if n % 2 else (inner, "f")
                group.start_soon(
                    TOOLS["fs_edit"].run, workspace_for(project), {"path": path, "old": f"<{n}>", "new": "."}
                )

    anyio.run(race)
    assert (tmp_path / "sub/f").read_text() == "." * 30


def test_list_marks_folders_and_links(call):
    assert call("fs_list").text == "The folder is empty."
    assert call("fs_list", {"b/c": "", "a": "", ".d": Path("b")}).text == ".d@\na\nb/"
    assert call("fs_list", path=".d").text == "c"


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("*.py", "a.py"),
        ("**/*.py", ".ci/e.py a.py src/b.py src/deep/c.py"),
        ("./src/**", "src/[id].md src/b.py src/deep/ src/deep/c.py"),
        ("{src,.ci}/?.{py,{md,txt}}", ".ci/e.py src/b.py"),
        ("*/", ".ci/ src/"),
        ("src/[id].md", "src/[id].md"),
        ("src/[a-b].py", "src/b.py"),
        ("node_modules/*.py", "node_modules/d.py"),
        ("link/*.py", "src/b.py"),
        ("{root}/src/*/*", "src/deep/c.py"),
        ("missing/*", "No matches."),
        ("**/" * 300 + "*a" * 50, "No matches."),
    ],
    ids=lambda value: value[:20],
)
def test_glob_finds_what_the_pattern_names(call, tmp_path, pattern, paths):
    names = ["a.py", "src/b.py", "src/[id].md", "src/deep/c.py", "node_modules/d.py", ".ci/e.py", "a" * 49]
    tree = dict.fromkeys(names, "") | {"link": Path("src")}
    found = call("fs_glob", tree, pattern=pattern.replace("{root}", str(tmp_path))).text
    assert found.replace("\n", " ") == paths


@pytest.mark.parametrize(
    ("pattern", "cause"), [("../*", "outside"), ("*/../../*", "cannot use"), ("{a,b}" * 100, "at most 64")]
)
def test_glob_refuses_to_leave_or_to_multiply(call, pattern, cause):
    with pytest.raises(ToolError, match=cause):
        call("fs_glob", pattern=pattern)


def test_no_glob_finds_a_path_outside(tmp_path):
    plant(tmp_path, {"secret": ""})
    project = read_project(plant(tmp_path / "project", {"a/b": "", "b": Path("..")}))
    rng = random.Random(0)

    async def attempt():
        for _ in range(1000):
            pattern = "".join(
                rng.choices([*"*?[]{},!-^\\/ab\0", "..", "**", "/", "b/"], k=rng.randrange(1, 7))
            )
            try:
                found = (await TOOLS["fs_glob"].run(workspace_for(project), {"pattern": pattern})).text
            except ToolError:
                continue
            assert set(found.split("\n")) <= {"a/", "a/b", "b@", "No matches."}, pattern

    anyio.run(attempt)


def test_grep_gives_path_line_and_text(call, tmp_path):
    tree = {
        "a": "\ufeffone\r\ntwo\r\n",
        "b/c": "One\n",
        "node_modules/d": "one",
        "link": Path("a"),
        "e": b"one\0",
    }
    os.mkfifo(tmp_path / "pipe")
    *lines, note = call("fs_grep", tree, pattern="(?i)^one$").text.split("\n")
    assert lines == ["a:1:one", "b/c:1:One"] and note.endswith("unreadable: 1]")
    assert call("fs_grep", pattern="one", path="node_modules").text == "node_modules/d:1:one"
    assert call("fs_grep", pattern="tw", path="link").text == "a:2:two"
    assert call("fs_grep", pattern="three", path="b").text == "No matches."


def test_grep_keeps_to_the_same_bounds(call, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert call("fs_grep", {".ssh/id": "key", "notes": "key"}, pattern="key").text == "notes:1:key"
    for path, cause in [(".ssh", "private"), ("..", "outside"), ("gone", "No such file")]:
        with pytest.raises(ToolError, match=cause):
            call("fs_grep", pattern="key", path=path)


@pytest.mark.parametrize("pattern", ["(", "a{99999999999999999999}", "(" * 500 + ")" * 500], ids=len)
def test_grep_names_a_bad_pattern(call, pattern):
    with pytest.raises(ToolError, match="not a valid regular expression"):
        call("fs_grep", pattern=pattern)


def test_long_results_are_cut_and_say_so(call, monkeypatch):
    monkeypatch.setattr(search, "MAX_ENTRIES", 2)
    tree = {"a": "x" * 5000 + "needle" + "x" * 5000, "b": "needle\n" * 1000, "c": ""}
    lines = call("fs_grep", tree, pattern="needle").text.split("\n")
    assert "xneedlex" in lines[0] and len(lines[0]) < 500
    assert len(lines) == grep.MAX_MATCHES + 1 and lines[-1].startswith("[Stopped")
    assert call("fs_list").text.startswith("a\nb\n[1 more")
    assert call("fs_glob", pattern="*").text.startswith("a\nb\n[Stopped")


def test_a_search_that_takes_too_long_is_stopped(call, monkeypatch):
    monkeypatch.setattr(search, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(ToolError, match="was stopped"):
        call("fs_grep", {"a": "a" * 60 + "!"}, pattern="(a+)+$")
    monkeypatch.setattr(search, "TIMEOUT_SECONDS", -1)
    with pytest.raises(ToolError, match="was stopped"):
        call("fs_glob", pattern="*")


def test_a_name_that_is_not_utf8_breaks_no_result(call):
    assert call("fs_list", {"caf\udce9": "text", "link": Path("caf\udce9")}).text == "caf\ufffd\nlink@"
    assert call("fs_glob", pattern="c*").text == "caf\ufffd"
    assert call("fs_grep", pattern="text").text == "caf\ufffd:1:text"
    assert call("fs_write", path="link", content="").text.endswith(" caf\ufffd.")


def test_skill_load_gives_the_body_or_the_names_there_are(call):
    text = call("skill_load", {".agents/skills/one/SKILL.md": SKILL}, name="one").text
    assert text == "Do the thing.\n\n[This skill's own files are in .agents/skills/one.]"
    with pytest.raises(ToolError, match="has: one"):
        call("skill_load", name="../one")
