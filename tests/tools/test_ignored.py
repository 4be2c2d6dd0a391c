import os
import random
import shutil
import subprocess

import pytest

from tests.support.folders import plant
from wisp.project.gitignore import IgnoreFile
from wisp.tools.files import globs

TREE = {
    ".gitignore": "venv/\nlib/\n*.log\n!keep.log\n/out/*\n",
    ".git/info/exclude": "mine.py",
    "env/.gitignore": "*",
    **dict.fromkeys(["a.py", "mine.py", "venv/lib/b.py", "env/c.py", "out/d.py", "src/e.log"], "x"),
    "src/keep.log": "x",
}
NAMES = ["a", "b", "ab", "a.b", "B", "1", "é", "a b", "a ", "#a", "!a", "a*", "[a]", "\\", "-", "]"]
PIECES = [
    *"aabb**?",
    *NAMES,
    "\\*",
    "\\ ",
    "\\#",
    "\\!",
    "\\[",
    "[",
    "[a-b]",
    "[!a]",
    "[^b]",
    "[]a]",
    "[b-a]",
]
PIECES += ["[a-]", "[\\]]", "[[:upper:][:digit:]]", "[[:no:]]", "[a/]", "??"]


@pytest.mark.parametrize(
    ("pattern", "paths", "skipped"),
    [
        ("**/*.py", "a.py", "env/c.py, mine.py, out/d.py, venv/"),
        ("src/*", "src/keep.log", "src/e.log"),
        ("venv/**/*.py", "venv/lib/b.py", None),
        ("env/*.py", "env/c.py", None),
        ("out/**", "out/d.py", None),
        ("mine.py", "mine.py", None),
        ("*/d.py", "out/d.py", "venv/"),
        ("**/*.log", "src/e.log src/keep.log", "venv/"),
    ],
)
def test_a_glob_skips_what_is_ignored_unless_it_names_it_and_says_so(call, pattern, paths, skipped):
    found, _, note = call("fs_glob", TREE, pattern=pattern).text.partition(
        "\n[Skipped because of .gitignore: "
    )
    assert (found.split(), note.partition(". To search")[0] or None) == (paths.split(), skipped)


def test_grep_skips_the_same(call):
    assert call("fs_grep", TREE, pattern="^x").text.startswith("a.py:1:x\nsrc/keep.log:1:x\n[Skipped")
    for path, found in [("venv", "venv/lib/b.py"), ("out", "out/d.py"), ("src/e.log", "src/e.log")]:
        assert call("fs_grep", pattern="^x", path=path).text == f"{found}:1:x"


def test_a_repository_inside_the_project_has_only_its_own_rules(call):
    tree = {".gitignore": "a", "r/.git/info/exclude": "b", "r/a": "", "r/b": ""}
    assert call("fs_glob", tree, pattern="r/*").text.startswith("r/a\n[Skipped")


def test_no_rule_takes_exponential_time():
    file = IgnoreFile("", b"*a" * 60 + b"*b\n" + b"**/a*/" * 30 + b"b\n" + b"[" * 50_000)
    assert file.last_match("/".join(["a" * 200] * 60), False) is None


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_the_files_that_git_lists(tmp_path, seed):
    def git(*words):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.run(["git", *words], cwd=tmp_path, env=env, check=True, capture_output=True).stdout

    def segment():
        text = "".join(rng.choices(PIECES, k=rng.choice([1, 1, 2])))
        # Older gits take `a**/b` for `a*/**/b`, against their manual.
        return "**" if rng.random() < 0.2 or "**" in text else text

    def rule():
        body = "/".join(segment() for _ in range(rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/"]) + body + rng.choice(["", "", "/", " "])

    rng, folders = random.Random(seed), ["", "a/", "b/", "a/a/", "a/b/", "a/b/ab/", "é/"]
    names = {folder + name for folder in folders for name in NAMES if folder + name + "/" not in folders}
    folder = plant(tmp_path, dict.fromkeys(names, ""))
    git("init")
    for _ in range(100):
        rules = {
            name: "".join(rule() + rng.choice(["\n", "\r\n"]) for _ in range(rng.randrange(5)))
            for name in (".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude")
        }
        plant(tmp_path, rules)
        listed = set(os.fsdecode(git("ls-files", "-zo", "--exclude-standard")).split("\0")[:-1])
        selection = globs.select_files(folder, "", "")
        assert {path for path, _ in folder.open_files("", selection.wants, selection.enters)} == listed, rules
