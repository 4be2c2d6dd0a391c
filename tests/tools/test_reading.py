"""`fs_read` and `fs_grep` on large files, other encodings, images and PDFs."""

import base64
import json
import random
import re
import tracemalloc

import pytest

from tests.support import proxy as script
from tests.support.folders import SKILL, plant
from wisp.failures import ToolError
from wisp.records import media
from wisp.records.messages import File, Image
from wisp.tools.files import grep, read, search, text

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def found(root, pattern, context=0):
    """`fs_grep` in this process, where its limits can be patched."""
    request = grep.Request(str(root), [], [], "", pattern, "", "", context, 10**6)
    return [*grep.Search(request).run()]


@pytest.mark.parametrize("encoding", MARKED)
def test_following_the_notes_gives_the_whole_file_and_no_result_is_over_the_limit(
    call, monkeypatch, encoding
):
    monkeypatch.setattr(text, "CHUNK_BYTES", 37)
    rng = random.Random(encoding)
    content = "".join("".join(rng.choices("aé€😀", k=rng.choice([0, 5, 90, 700]))) + "\n" for _ in range(20))
    tree, arguments, seen = {"f": f"\ufeff{content}".encode(encoding)}, {}, ""
    while arguments is not None:
        result = call("fs_read", tree, path="f", max_result_chars=1000, **arguments).text
        assert len(result) <= 1000
        onward = re.search(r"Go on with offset (\d+)(?: and column (\d+))?", result)
        arguments = onward and {"offset": int(onward[1]), "column": int(onward[2] or 0)}
        seen += result.partition("\n[")[0] + ("" if onward and onward[2] else "\n")
    assert seen == content


def test_a_long_read_stops_at_2000_lines_or_50_kb(call):
    assert call("fs_read", {"f": "a\n" * 3000}, path="f").text.endswith("of 3000. Go on with offset 2001.]")
    assert "[Lines 1 to 500 of" in call("fs_read", {"f": ("a" * 99 + "\n") * 3000}, path="f", limit=900).text


def test_a_huge_file_is_counted_only_when_its_end_is_asked_for(call, monkeypatch):
    monkeypatch.setattr(read, "MAX_COUNTED_BYTES", 1000)
    tree = {"f": "a\n" * 999_999 + "z"}
    assert (
        "of a file of 1 MB. Go on with offset 2. A negative" in call("fs_read", tree, path="f", limit=1).text
    )
    assert call("fs_read", path="f", offset=-2).text == "a\nz\n[Lines 999999 to 1000000 of 1000000.]"
    assert call("fs_read", {"g": "a\n"}, path="g", offset=-9).text == "a\n"


@pytest.mark.parametrize("line_end", ["\n", " "], ids=["lines", "one line"])
def test_memory_does_not_grow_with_the_file(call, tmp_path, line_end):
    plant(tmp_path, {"f": ("a" * 999 + line_end) * 40_000 + "needle"})
    tracemalloc.start()
    try:
        assert (
            call("fs_read", path="f", offset=-1, column=40_000_000 * (line_end == " ")).text[:6] == "needle"
        )
        assert found(tmp_path, "ne+dle$")[0].endswith("needle")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_read_ends_though_the_file_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 2)
    with plant(tmp_path, {"f": "a\n" * 50}).open_file("f") as file, (tmp_path / "f").open("ab", 0) as log:
        chunks = zip(text.TextFile(file).chunks(), range(999), strict=False)
        assert len([log.write(b"b\n") for _ in chunks]) == 50


def test_a_long_line_is_searched_across_its_cuts_and_they_are_not_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 700)
    monkeypatch.setattr(grep, "LONG_LINE_CHARS", 1000)
    monkeypatch.setattr(grep, "OVERLAP_CHARS", 10)
    for at in range(2090, 2110):
        plant(tmp_path, {"f": "<" + "a" * at + "needle" + "a" * 3000 + ">\r\nnext\n"})
        assert [line[:4] for line in found(tmp_path, "needle|next")] == ["f:1:", "f:2:"]
    assert found(tmp_path, "^a|a$") == ["No matches."] and found(tmp_path, ">$")[0].endswith("a>")


def test_context_is_as_grep_gives_it_wherever_the_chunks_end(tmp_path, monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.randrange(1, 30))
        lines, context = [*rng.choices(["hit", "", "a", "bb", "c"], k=20), "hit"], rng.randrange(4)
        plant(tmp_path, {"f": "\n".join(lines)})
        expected, last = [], None
        for at, line in enumerate(lines):
            if "hit" in lines[max(at - context, 0) : at + context + 1]:
                mark = ":" if line == "hit" else "-"
                expected += ["--"] * bool(context and last not in (None, at - 1))
                expected.append(f"f{mark}{at + 1}{mark}{line}")
                last = at
        assert found(tmp_path, rng.choice(["hit", "^hit$"]), context) == expected


def test_a_search_earns_time_as_it_gets_through_text(call, monkeypatch):
    scopes, move_on_after = [], search.anyio.move_on_after

    def spy(seconds, **options):
        scopes.append((scope := move_on_after(seconds, **options), scope.deadline))
        return scope

    monkeypatch.setattr(search.anyio, "move_on_after", spy)
    assert call("fs_grep", {"f": "a" * 3 * grep.PROGRESS_CHARS + "\nb"}, pattern="b").text == "f:2:b"
    assert round(max(scope.deadline - first for scope, first in scopes)) >= 3


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({"glob": "*.py"}, "a.py src/b.py src/deep/c.py"),
        ({"glob": "./*.py"}, "a.py"),
        ({"glob": "src/*.{py,md}"}, "src/b.py src/d.md"),
        ({"glob": "src/*.py", "path": "src"}, "src/b.py"),
        ({"glob": "deep/*", "path": "src"}, "src/deep/c.py"),
        ({"glob": "*.rs"}, "No"),
    ],
)
def test_glob_chooses_the_files_to_search(call, arguments, names):
    tree = dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "src/d.md"], "x")
    assert re.findall(r"(?m)^[^: ]+", call("fs_grep", tree, pattern="x", **arguments).text) == names.split()


def test_searches_and_listings_stop_before_the_toolbox_would_cut_them(call):
    tree = {f"{number:050}": "x" for number in range(99)}
    for tool, arguments in [("fs_list", {}), ("fs_glob", {"pattern": "*"}), ("fs_grep", {"pattern": "x"})]:
        result = call(tool, tree, max_result_chars=1000, **arguments).text
        assert len(result) <= 1000 and "narrow" in result.lower()


@pytest.mark.parametrize("encoding", MARKED)
def test_a_file_with_a_mark_is_searched_and_an_edit_keeps_its_encoding(call, tmp_path, encoding):
    assert call("fs_grep", {"f": "\ufeffé;1\r\nb\r\n".encode(encoding)}, pattern="^é;1$").text == "f:1:é;1"
    call("fs_edit", path="f", old="1\nb", new="2\n😀")
    assert (tmp_path / "f").read_bytes() == "\ufeffé;2\r\n😀\r\n".encode(encoding)


def test_what_is_not_text_is_refused_with_a_way_on(call):
    for data, cause in [(b"a\0b\0", "binary.*shell"), (b"\xff\xfea\0b", "not utf-16.*fs_write")]:
        with pytest.raises(ToolError, match=cause):
            call("fs_edit", {"f": data}, path="f", old="a", new="b")


def test_an_image_or_a_pdf_is_attached_whatever_it_is_called(call):
    result = call("fs_read", {"a.txt": PNG}, path="a.txt")
    assert result.text == "[Attached: a.txt, image/png, 24 bytes.]"
    assert result.attachments == (Image(f"data:image/png;base64,{base64.b64encode(PNG).decode()}"),)
    pdf = b"%PDF-" + bytes(20_000)
    url = f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"
    assert call("fs_read", {"d/b": pdf}, path="d/b").attachments == (File(url, "b"),)


@pytest.mark.parametrize(
    ("start", "size"),
    [
        (PNG, media.MAX_IMAGE_BYTES),
        (b"%PDF-", media.MAX_PDF_BYTES),
        (PNG[:-4] + (8001).to_bytes(4), 0),
        (b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + (8001).to_bytes(2), 2),
    ],
)
def test_an_attachment_that_providers_would_refuse_is_not_sent(call, start, size):
    with pytest.raises(ToolError, match=r"can be shown up to .* or ask for"):
        call("fs_read", {"f": start + bytes(size)}, path="f")


def test_the_first_request_is_small(wisp, proxy, project):
    plant(project, {".agents/skills/one/SKILL.md": SKILL})
    wisp.run()
    assert len(json.dumps(proxy.requests[0], separators=(",", ":"))) < 6000


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_an_image_reaches_the_model(wisp, proxy, project):
    plant(project, {"shot.png": PNG})
    proxy.script(script.call("fs_read", path="shot.png"))
    assert wisp.run()["status"] == "completed"
    assert base64.b64encode(PNG).decode() in json.dumps(proxy.requests[1])
