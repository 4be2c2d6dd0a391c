"""Random turns on random trees, on a file system whose clock ticks once a second.

CHANGES_TURNS=500 makes a long run, and CHANGES_SEED picks the first turn's seed.
"""

import os
import random
import shlex
import shutil
import subprocess
from itertools import pairwise

import pytest

from tests.support.changes import redo, tree, undo
from tests.support.proxy import call, calls
from tests.support.runtime import CHECKOUT

TURNS = int(os.environ.get("CHANGES_TURNS", "40"))
SEED = int(os.environ.get("CHANGES_SEED", "1"))
NAMES = ["a", "b", "c", "-d e", 'é"\\', "f\n\tg", "\udcff"]
TEXTS = ["", "1\n", "2\n", "1\r\n2", "1\n2\n3\n", "-- a\n\\ b\n", "\udce9\n"]

COARSE_CLOCK = """
import os
from wisp.project.changes import walk

def coarsely(look):
    def coarse_look(*args):
        found = look(*args)
        for path, status in found.statuses.items():
            times = {name: getattr(status, name) // 10**9 * 10**9 for name in ("st_mtime_ns", "st_ctime_ns")}
            found.statuses[path] = os.stat_result(status, times)
        return found
    return coarse_look

walk.whole, walk.some = coarsely(walk.whole), coarsely(walk.some)
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COARSE_CLOCK)
    return {"env": {"PYTHONPATH": f"{CHECKOUT}{os.pathsep}{tmp_path}"}}


def files(found):
    return {path: entry for path, entry in found.items() if entry[1] is not None}


def as_git_sees(found):
    return {path: (mode[0], mode[3], content) for path, (mode, content) in files(found).items()}


def differences(one, other):
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def quoted(text):
    """For bash, in ASCII."""
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


class Turn:
    """Plays the model and the owner. `trees` has the tree before and after each of the model's steps."""

    def __init__(self, rng, root):
        self.rng, self.root, self.trees = rng, root, []
        self.owner_is_busy = rng.random() < 0.5
        self.saved = {}  # by path, the bytes that the owner last saved there
        self.touched = set()  # by the owner
        root.mkdir()
        for _ in range(rng.randrange(8)):
            self.bash(self.command())
        self.steps_left = rng.randint(1, 4)

    def bash(self, command):
        subprocess.run(["bash", "-c", command], cwd=self.root, capture_output=True)

    def path(self):
        """One that exists or could be made, with no link on the way to it."""
        found = tree(self.root)
        if found and self.rng.random() < 0.6:
            return self.rng.choice(sorted(found))
        folders = ["", *sorted(files(found).keys() ^ found.keys())]
        return os.path.join(self.rng.choice(folders), self.rng.choice(NAMES))

    def command(self):
        rng = self.rng
        one, other, text = quoted(f"./{self.path()}"), quoted(f"./{self.path()}"), quoted(rng.choice(TEXTS))
        name = quoted(rng.choice(NAMES))
        return rng.choice(
            [
                f"rm -rf {one}; printf %s {text} > {one}",
                f"rm -rf {one}; mkdir {one}; printf %s {text} > {one}/{name}",
                f"rm -rf {one}; mkdir -p {one}/{name}",
                f"rm -rf {one}; ln -s {rng.choice([name, 'nowhere/at/all'])} {one}",
                f"rm -rf {one}",
                f"mv -T {one} {other}",
                f"printf %s {text} >> {one}",
                f'for f in ./* ./*/*; do [ -s "$f" ] && printf {rng.randrange(10)} 1<> "$f"; done',
                f"chmod {rng.choice(['755', '700', 'go-r', 'u+x'])} {one}",
            ]
        )

    def step(self):
        path = self.path()
        if self.rng.random() < 0.7 or "\udcff" in path:
            return call("bash_run", command="\n".join(self.command() for _ in range(self.rng.randint(1, 3))))
        edit = "fs_edit", {"path": path, "old": "1", "new": "7"}
        write = "fs_write", {"path": path + self.rng.choice(["", "", "/new/file"]), "content": "1 written\n"}
        return calls(("fs_read", {"path": path}), self.rng.choice([edit, write]))

    def owner_works(self):
        if not self.owner_is_busy or self.rng.random() < 0.4:
            return
        before, path = tree(self.root), self.path()
        words = f"the owner's {self.rng.randrange(10**6):06}\n"
        target = quoted(f"./{path}")
        save = (
            f"[ -f {target} -a ! -L {target} ] || rm -rf {target}; printf %s {shlex.quote(words)} > {target}"
        )
        self.bash(save if self.rng.random() < 0.7 else self.command())
        after = tree(self.root)
        touched = differences(before, after)
        self.touched |= touched
        self.saved = {path: content for path, content in self.saved.items() if path not in touched}
        self.saved |= {path: entry[1] for path, entry in files(after).items() if path in touched}

    def __call__(self, exchange):
        if self.trees:
            self.trees.append(tree(self.root))
            self.owner_works()
        if not self.steps_left:
            return exchange.play("done")
        self.steps_left -= 1
        self.trees.append(tree(self.root))
        return exchange.play(self.step())

    def files_without_the_turn(self, present):
        expected = dict(present)
        for before, after in reversed(list(pairwise(self.trees))[::2]):
            for path in differences(files(before), files(after)):
                if path not in self.touched:
                    expected[path] = before.get(path, (None, None))
        return {path: entry for path, entry in files(expected).items() if path not in self.touched}

    def is_in_the_owners_way(self, shown):
        names = [os.fsencode(path).decode(errors="replace") for path in self.touched]
        return any(f"{shown}/".startswith(f"{name}/") or name.startswith(f"{shown}/") for name in names)


def check_git_applies_the_diff(wisp, outcome, copy, after):
    subprocess.run(["find", copy, "-mindepth", "1", "-type", "d", "-empty", "-delete"])  # git has none
    if diff := wisp.request("GET", f"/v1/runs/{outcome['runId']}/diff").data:
        subprocess.run(["git", "apply", "--whitespace=nowarn"], cwd=copy, input=diff, check=True)
    assert as_git_sees(tree(copy)) == as_git_sees(after)


def check_turn(wisp, proxy, rng, root, copy):
    proxy.default = turn = Turn(rng, root)
    before = tree(root)
    shutil.copytree(root, copy, symlinks=True)
    outcome = wisp.run(session=wisp.session(projectRoot=str(root)))
    assert outcome["status"] == "completed"
    after = tree(root)
    conflicts = undo(wisp, outcome)["conflicts"]
    undone = tree(root)
    if conflicts:
        assert undone == after
        assert all(turn.is_in_the_owners_way(path) for path in conflicts), conflicts
        return "conflict"
    assert {path: undone.get(path, (None, None))[1] for path in turn.saved} == turn.saved
    untouched = {path: entry for path, entry in files(undone).items() if path not in turn.touched}
    assert untouched == turn.files_without_the_turn(after)
    if turn.touched:
        conflicts = redo(wisp, outcome)["conflicts"]
        assert files(tree(root)).items() >= files(undone if conflicts else after).items()
        return "beside the owner"
    assert undone == before
    assert redo(wisp, outcome)["conflicts"] == []
    assert tree(root) == after
    check_git_applies_the_diff(wisp, outcome, copy, after)
    return "exact" if before != after else "no change"


@pytest.mark.timeout(60 + TURNS)
def test_undo_and_redo_are_exact_or_name_the_conflict_and_lose_nothing(wisp, proxy, tmp_path):
    ends = set()
    for seed in range(SEED, SEED + TURNS):
        root, copy = tmp_path / f"turn{seed}", tmp_path / f"copy{seed}"
        try:
            ends.add(check_turn(wisp, proxy, random.Random(seed), root, copy))
        except Exception as error:
            error.add_note(f"CHANGES_SEED={seed} CHANGES_TURNS=1")
            raise
    assert TURNS < 40 or {"conflict", "beside the owner", "exact"} <= ends
