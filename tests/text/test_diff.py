"""Hunks, judged by git itself."""

import random
import subprocess

import pytest

from wisp.text import diff
from wisp.text.diff import hunks

PIECES = [
    b"\n",
    b"\n",
    b"a\n",
    b"b\n",
    b"}\n",
    b"a\r\n",
    b"\r",
    b"a",
    b"\x0c",
    b"\xeb\n",
    b"-- a\n",
    b"\\ x\n",
]


def random_pair(rng):
    def pieces(most):
        unique = rng.random()
        return [
            b"%d\n" % rng.randrange(200) if rng.random() < unique else rng.choice(PIECES)
            for _ in range(rng.randint(0, most))
        ]

    old = pieces(rng.choice([2, 10, 150]))
    new = old.copy()
    for _ in range(rng.randint(1, 6)):
        at = rng.randint(0, len(new))
        new[at : at + rng.randint(0, 3)] = pieces(3)
    return b"".join(old), b"".join(new)


def applied_by_git(folder, pairs):
    patch = b""
    for number, (old, new) in enumerate(pairs):
        (folder / str(number)).write_bytes(old)
        if old != new:
            patch += b"--- a/%d\n+++ b/%d\n%s" % (number, number, hunks(old, new))
    command = ["git", "-c", "core.autocrlf=false", "apply", "--verbose", "--whitespace=nowarn"]
    done = subprocess.run(command, input=patch, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr[-500:]
    assert b"offset" not in done.stderr
    return [(folder / str(number)).read_bytes() for number in range(len(pairs))]


@pytest.mark.parametrize("limits", [{}, {"MAX_COMPARED_LINES": 0}, {"_SPARE_WORK": 1, "_PASSES": 0}])
def test_git_turns_the_old_bytes_into_the_new(tmp_path, monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(diff, name, value)
    rng = random.Random(25)
    pairs = [random_pair(rng) for _ in range(1500)]
    assert applied_by_git(tmp_path, pairs) == [new for _, new in pairs]


def test_files_that_would_take_difflib_hours_get_a_true_diff(tmp_path):
    rng = random.Random(25)
    numbers = [b"%d\n" % number for number in range(50_000)]
    pairs = [
        (rng.choices([b"a\n", b"b\n"], k=50_000), rng.choices([b"a\n", b"b\n"], k=50_000)),
        (numbers, numbers[::-1]),
        (numbers, [line if index % 2 else b"x\n" for index, line in enumerate(numbers)]),
    ]
    pairs = [(b"".join(old), b"".join(new)) for old, new in pairs]
    assert applied_by_git(tmp_path, pairs) == [new for _, new in pairs]


def test_changes_that_are_far_apart_get_a_hunk_each():
    old = b"".join(b"%d\n" % number for number in range(1, 21))
    assert hunks(old, old.replace(b"\n2\n", b"\ntwo\n").removesuffix(b"\n")) == (
        b"@@ -1,5 +1,5 @@\n 1\n-2\n+two\n 3\n 4\n 5\n"
        b"@@ -17,4 +17,4 @@\n 17\n 18\n 19\n-20\n+20\n\\ No newline at end of file\n"
    )


def test_the_same_bytes_have_no_hunks():
    assert hunks(b"a\n", b"a\n") == b""
