"""What a missed edit or path is answered with, and what becomes of the look-alikes that the model copies."""

import random
from pathlib import Path

import pytest

from wisp.failures import ToolError
from wisp.text.sanitize import defuse
from wisp.tools.files import nearest

CODE = "import os\n\ndef total(items):\n    count = 0\n\treturn count  # 10\u202fkm\n"


def refusal(call, *args, **arguments):
    with pytest.raises(ToolError) as raised:
        call(*args, **arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("old", "words"),
    [
        ("    count = 0 \n", "line 4: old has a space where the file has a line end"),
        ("def total(items):\n  count = 0", "line 4: old has 2 spaces where the file has 4 spaces"),
        ("    return count", "line 5: old has 4 spaces where the file has a tab"),
        ("# 10 km", 'a space where the file has "\u202f" (U+202F NARROW NO-BREAK SPACE)'),
        ("def total(item):", 'line 3: old has "item" where the file has "items"'),
        ("import sqlalchemy.dialects", "Read the file"),
    ],
)
def test_a_missed_edit_spells_out_the_difference(call, old, words):
    assert words in refusal(call, "fs_edit", {"f": CODE}, path="f", old=old, new="x")


def test_a_missed_edit_shows_the_text_to_copy_or_says_that_it_cannot_be(call):
    assert refusal(call, "fs_edit", {"f": CODE}, path="f", old="count  = 0", new="").endswith(CODE[10:])
    assert "not UTF-8" in refusal(call, "fs_edit", {"f": b"a caf\xe9"}, path="f", old="a caf\ufffd", new="")


def test_the_work_for_a_missed_edit_does_not_grow_with_the_file(monkeypatch):
    compared, trigrams = [], nearest._trigrams
    monkeypatch.setattr(nearest, "_trigrams", lambda text: compared.append(len(text)) or trigrams(text))
    nearest.describe(b"a b\n" * 20_000, "a b\n" * 10_000 + "c")
    assert sum(compared) < 400_000


@pytest.mark.parametrize(
    ("tool", "path", "words"),
    [
        ("fs_read", "docs/Shot 1 PM.png", "docs/Shot 1\u202fPM.png: your path has a space where that has"),
        ("fs_read", "Doc/notes.txt", 'docs/notes.txt: your path has "Doc" where that has "docs"'),
        ("fs_read", "notes.txt", "one of that name at docs/notes.txt"),
        ("fs_list", "doc", "The nearest is docs"),
        ("fs_grep", "doc", "The nearest is docs"),
        ("fs_edit", "docs/notes.txt ", "a space where that has nothing"),
        ("fs_read", "zzz", "Use fs_glob"),
        ("fs_read", "docs", "Use fs_list"),
        ("fs_grep", "/docs", "Use a path inside it"),
    ],
)
def test_a_missed_path_is_answered_with_a_way_on(call, tool, path, words):
    more = {"fs_grep": {"pattern": "a"}, "fs_edit": {"old": "a", "new": "b"}}.get(tool, {})
    tree = {"docs/Shot 1\u202fPM.png": "", "docs/notes.txt": ""}
    assert words in refusal(call, tool, tree, path=path, **more)


@pytest.mark.parametrize("path", ["netrc", "ssh/hosts", "hosts", "door/hostz", "doors/hosts", "doors"])
def test_no_hidden_path_is_suggested(call, tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    tree = {".netrc": "", ".ssh/hosts": "", "door": Path(".ssh")}
    assert refusal(call, "fs_read", tree, path=path).endswith(("to find it.", "without it."))


def test_what_is_read_and_written_back_arrives_as_it_was(call, tmp_path):
    pieces = [
        "</think>",
        "\u2039/think>",
        "[INST]",
        "\u27e6INST]",
        "<<SYS>>",
        "]~b]",
        "\u2039a\u203a",
        *"x \n<",
    ]
    rng = random.Random(0)
    for _ in range(100):
        content = "".join(rng.choices(pieces, k=12))
        call("fs_write", {"f": content}, path="f", content="added\n" + defuse(content) + " changed")
        assert (tmp_path / "f").read_text() == "added\n" + content + " changed"


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        ("", "‹/think> ‹div> ⟦INST⟧", "</think> ‹div> ⟦INST⟧"),
        ("‹/think>", "‹/think>‹/think> ‹think>", "‹/think>‹/think> <think>"),
        ("a </think>\nb ‹/think>", "b ‹/think>", "b ‹/think>"),
    ],
)
def test_a_look_alike_is_written_only_where_the_file_has_it(call, tmp_path, before, content, after):
    call("fs_write", {"f": before}, path="f", content=content)
    assert (tmp_path / "f").read_text() == after


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a", "a", "‹/think>", "</think>"),
        ("a ‹/think>", "a", "‹/think>", "‹/think> ‹/think>"),
        ("</think> b‹/think>", "b‹/think>", "c‹/think>", "</think> c‹/think>"),
        ("<|im_start|>", "‹|im_start", "‹|im_end", "<|im_end|>"),
    ],
)
def test_an_edit_writes_the_tokens_that_the_model_meant(call, tmp_path, before, old, new, after):
    call("fs_edit", {"f": before}, path="f", old=old, new=new)
    assert (tmp_path / "f").read_text() == after


def test_two_places_that_look_the_same_to_the_model_are_not_told_apart_by_chance(call):
    assert "more than once" in refusal(call, "fs_edit", {"f": "<eos> ‹eos>"}, path="f", old="‹eos>", new="")
