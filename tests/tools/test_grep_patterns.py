"""`fs_grep` finds what was meant, or says why it could not."""

import random
import re
import shutil
import subprocess

import pytest

from wisp.failures import ToolError
from wisp.tools.files import patterns

CLASSES = "alnum alpha blank cntrl digit graph lower print punct space upper xdigit"
TREE = {"old.csv": "Müller;1\n".encode("cp1252"), "new.csv": "Müller;2\n"}


def test_a_file_that_does_not_decode_is_named(call):
    found, note = call("fs_grep", TREE, pattern="Müller").text.split("\n")
    assert found == "new.csv:1:Müller;2"
    assert note.startswith("[Not UTF-8, so a match may be missed in: old.csv. ")


def test_such_a_file_is_searched_all_the_same(call):
    assert call("fs_grep", TREE, pattern=";1").text.startswith("old.csv:1:M\\xfcller;1\n")


def test_the_named_encoding_finds_it_and_a_mark_still_decides(call):
    tree = TREE | {"marked.csv": "Müller;3".encode("utf-16")}
    *found, note = call("fs_grep", tree, pattern="Müller", encoding="windows-1252").text.split("\n")
    assert found == ["marked.csv:1:Müller;3", "old.csv:1:Müller;1"]
    assert "read as cp1252" in note


def test_an_unknown_encoding_is_refused_though_there_is_no_file(call):
    with pytest.raises(ToolError, match="no such encoding"):
        call("fs_grep", pattern="a", encoding="zlib")


def test_many_files_that_do_not_decode_make_a_short_note(call):
    result = call("fs_grep", {f"{number:03}.csv": b"\xfc" for number in range(100)}, pattern="ü").text
    assert "021.csv and 78 more." in result


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        (r"one\|two", "For grep's meaning: one|two]"),
        (r"\(one\)\+", "For grep's meaning: (one)+]"),
        (r"o\{1,2\}ne", "For grep's meaning: o{1,2}ne]"),
        (r"\<one\>", r"For grep's meaning: \bone\b]"),
        (r"one\ntwo", "Each line is searched alone"),
        ("/one/i", "slashes"),
        ("'one'", "quotes"),
        ("-i one", "no options"),
    ],
)
def test_a_pattern_that_may_be_meant_otherwise_is_explained(call, pattern, said):
    assert said in call("fs_grep", {"f": "one\ntwo\n"}, pattern=pattern).text


@pytest.mark.parametrize("pattern", [r"print\(", r"[\|]", r"a\\|b"])
def test_a_plain_pattern_raises_no_doubt(pattern):
    assert [*patterns.doubts(pattern)] == []


def test_an_escaped_bar_still_finds_a_bar(call):
    assert call("fs_grep", {"f": "a|b\na\n"}, pattern=r"a\|b").text == "f:1:a|b"


@pytest.mark.parametrize(
    ("pattern", "said"),
    [("[:space:]", "[[:space:]]"), ("[[:spaces:]]", "no class"), (r"\(a\)\1", r"meaning: (a)\1")],
)
def test_a_pattern_that_cannot_work_is_refused(pattern, said):
    with pytest.raises(ToolError, match=re.escape(said)):
        patterns.compile_pattern(pattern)


def test_classes_have_the_letters_of_every_script(call):
    result = call("fs_grep", {"f": "Ölçü Дом\n"}, pattern="^[[:upper:]][[:lower:]]+[[:space:]][[:alpha:]]+$")
    assert result.text == "f:1:Ölçü Дом"


@pytest.mark.skipif(not shutil.which("grep"), reason="needs grep")
def test_classes_match_what_they_do_in_grep():
    rng, lines = random.Random(1), [chr(code) for code in range(1, 128) if code not in (10, *range(28, 32))]
    for name in CLASSES.split():
        before, after = rng.choice(["", "^", "]", "^]", "_"]), rng.choice(["", "-", "5"])
        pattern = f"[{before}[:{name}:]{after}]"
        theirs = subprocess.run(
            ["grep", "-aE", pattern], input="\n".join(lines).encode(), capture_output=True
        ).stdout
        ours = filter(patterns.compile_pattern(pattern).search, lines)
        assert "".join(f"{line}\n" for line in ours) == theirs.decode(), pattern
