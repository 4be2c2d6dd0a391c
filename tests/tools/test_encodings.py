"""No encoding is guessed, and a write keeps what a file is apart from its text."""

import errno
import os
import stat
import struct
from unicodedata import normalize

import pytest

from tests.support.counterparts import need
from wisp.failures import ToolError
from wisp.system import disk
from wisp.tools.files import text

CSV = "Zoë;Müller\r\n".encode("cp1252")
JAPANESE = "表示 = 1\n".encode("shift_jis")


def test_bytes_that_are_not_utf8_are_shown_as_escapes(call):
    shown = call("fs_read", {"f": CSV}, path="f").text
    assert shown.startswith("Zo\\xeb;M\\xfcller\r\n[The file is not UTF-8")


@pytest.mark.parametrize("codec", ["shift_jis", "gb18030", "iso2022_jp", "utf-16-le", "utf-8"])
def test_a_named_encoding_is_read_wherever_a_chunk_ends(call, monkeypatch, codec):
    monkeypatch.setattr(text, "CHUNK_BYTES", 3)
    assert (
        call("fs_read", {"f": "a表示\nb日本".encode(codec)}, path="f", encoding=codec).text == "a表示\nb日本"
    )


@pytest.mark.parametrize("name", ["klingon", "zlib", "rot13", "unicode_escape", "a\0"])
def test_a_name_that_is_no_encoding_is_refused(call, name):
    with pytest.raises(ToolError, match="no such encoding"):
        call("fs_read", {"f": "a"}, path="f", encoding=name)


@pytest.mark.parametrize(
    ("tool", "before", "arguments", "after"),
    [
        (
            "fs_edit",
            JAPANESE,
            {"old": "1", "new": "日本", "encoding": "sjis"},
            "表示 = 日本\n".encode("sjis"),
        ),
        ("fs_edit", CSV, {"old": "Zo", "new": "Chlo"}, b"Chl" + CSV[1:]),
        ("fs_write", CSV, {"content": "Zoë €", "encoding": "cp1252"}, b"Zo\xeb \x80"),
        ("fs_write", "\ufeffa".encode("utf-16-be"), {"content": "é"}, "\ufeffé".encode("utf-16-be")),
        ("fs_write", b"\xef\xbb\xbfa", {"content": "b", "encoding": "cp1252"}, b"\xef\xbb\xbfb"),
        ("fs_write", b"\xef\xbb\xbfa", {"content": "\ufeffb"}, b"\xef\xbb\xbfb"),
        ("fs_write", b"", {"content": "b", "encoding": "utf-8-sig"}, b"\xef\xbb\xbfb"),
        ("fs_write", b"a", {"content": "b'\\xeb'"}, b"b'\\xeb'"),
    ],
)
def test_a_write_keeps_the_encoding_and_the_mark(call, tmp_path, tool, before, arguments, after):
    call(tool, {"f": before}, path="f", **arguments)
    assert (tmp_path / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("tool", "before", "arguments", "cause"),
    [
        ("fs_edit", JAPANESE, {"old": "1", "new": "日本"}, "not UTF-8"),
        ("fs_edit", JAPANESE, {"old": "\\", "new": "/"}, "not UTF-8"),  # the second byte of 表
        ("fs_edit", CSV, {"old": "Zo\\xeb", "new": "Ann"}, "stands for a byte"),
        ("fs_edit", CSV, {"old": "Zo", "new": "日", "encoding": "cp1252"}, "U\\+65E5"),
        ("fs_edit", "é a".encode(), {"old": "a", "new": "ü", "encoding": "cp1252"}, "is UTF-8"),
        ("fs_edit", b"\x87\x90 a", {"old": "a", "new": "b", "encoding": "cp932"}, "outside old"),
        ("fs_write", CSV, {"content": "Zoë"}, "not UTF-8"),
        ("fs_write", CSV, {"content": "Zo\\xeb", "encoding": "cp1252"}, "stands for a byte"),
        ("fs_write", b"ab", {"content": "b", "encoding": "utf-16"}, "is UTF-8"),
    ],
)
def test_a_write_that_would_garble_the_file_is_refused(call, tmp_path, tool, before, arguments, cause):
    with pytest.raises(ToolError, match=cause):
        call(tool, {"f": before}, path="f", **arguments)
    assert (tmp_path / "f").read_bytes() == before


def acl(mask):
    """As Linux stores one: the owner, one more user, a group with no access, the mask, and others."""
    entries = [(1, 6, -1), (2, 6, 12345), (4, 0, -1), (16, mask, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError):
        need(False, f"this file system has no {name}")


@pytest.mark.parametrize(("name", "value"), [("user.tag", b"red"), ("system.posix_acl_access", acl(6))])
def test_a_write_keeps_extended_attributes(call, tmp_path, name, value):
    (tmp_path / "f").write_text("a")
    set_attribute(tmp_path / "f", name, value)
    call("fs_edit", path="f", old="a", new="b")
    assert os.getxattr(tmp_path / "f", name) == value


def test_a_file_without_an_acl_does_not_gain_its_folders(call, tmp_path):
    (tmp_path / "f").write_text("a")
    set_attribute(tmp_path, "system.posix_acl_default", acl(6))
    call("fs_edit", path="f", old="a", new="b")
    assert "system.posix_acl_access" not in os.listxattr(tmp_path / "f")


def test_a_write_that_would_lose_an_attribute_is_refused(call, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    (tmp_path / "f").write_text("a")
    set_attribute(tmp_path / "f", "user.tag", b"red")
    monkeypatch.setattr(os, "setxattr", refuse)
    with pytest.raises(ToolError, match="could not be kept"):
        call("fs_edit", path="f", old="a", new="b")
    assert (tmp_path / "f").read_text() == "a"


def test_the_model_is_told_when_the_folder_cannot_be_synced(call, tmp_path, monkeypatch):
    def sync(descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(disk, "sync", sync)
    assert "Input/output error" in call("fs_write", path="f", content="a").text


def test_what_another_program_saves_during_a_write_is_not_lost(call, tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and any(tmp_path.glob(".wisp-*")):
            (tmp_path / "f").write_text("the owner's")

    monkeypatch.setattr(disk, "sync", sync)
    with pytest.raises(ToolError, match="another program"):
        call("fs_edit", {"f": "a"}, path="f", old="a", new="b")
    assert (tmp_path / "f").read_text() == "the owner's"


def test_a_path_opens_the_name_that_is_stored_in_the_other_normal_form(call, tmp_path):
    stored = normalize("NFD", "Café/Résumé.txt")
    call("fs_edit", {stored: "a"}, path=normalize("NFC", stored), old="a", new="b")
    assert (tmp_path / stored).read_text() == "b"


def test_a_link_in_the_other_normal_form_does_not_lead_out(call, tmp_path):
    (tmp_path / normalize("NFD", "é")).symlink_to(tmp_path.parent)
    with pytest.raises(ToolError, match="outside"):
        call("fs_list", path=normalize("NFC", "é"))
