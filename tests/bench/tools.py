"""Whole Runs that use tools, each beside the programs that it stands for, in a real tree of 1,000 files.

Every case takes one turn in each round, and a ratio is the median of those within a round.
"""

import json
import shutil
import subprocess
import sysconfig
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from harness import Http, milliseconds, report

FILES, ROUNDS, WARM_UP = 1000, 60, 3
TEXT, EDITED = "def urlsplit", "urllib/parse.py"
SCHEMA = {
    "type": "object",
    "properties": {"summary": {"type": "string"}, "files": {"type": "array", "items": {"type": "string"}}},
    "required": ["summary", "files"],
    "additionalProperties": False,
}
VALUE = {"summary": "Done.", "files": [EDITED]}
BWRAP = (
    "bwrap --unshare-all --die-with-parent --new-session --ro-bind / / --proc /proc --dev /dev "
    "--bind . {root} --chdir {root} bash -c"
)


def make_tree(root, install):
    """A repository of this Python's library, made up to the number with the packages in `install`."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test", "tests", "idle_test"}  # only some installs have these
    sources = [(library, path) for path in sorted(library.rglob("*.py")) if not left_out & {*path.parts}]
    sources += [
        (top, path) for top in install.glob("lib/*/site-packages") for path in sorted(top.rglob("*.py"))
    ]
    for top, path in sources[:FILES]:
        (target := root / path.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    (root.parent / ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.org\n")
    for command in ("init -q", "add -A", "commit -qm Start", "gc -q"):
        subprocess.run(["git", *command.split()], cwd=root, env={"HOME": root.parent}, check=True)
    time.sleep(0.05)  # or the record would read the newest files twice
    return [path.stat().st_size for _, path in sources[:FILES]]


class Cases:
    """Each method gives the milliseconds that it took."""

    def __init__(self, peer):
        self.peer, self.root = peer, peer.state / "project"
        self.http = Http(peer.port, peer.headers)
        self.edits = 0
        for tool in ("bash_run", "fs_edit"):
            self.http.post("/v1/permissions/rule", {"tool": tool, "decision": "allow"})

    def run(self, *calls, **options):
        outcome, session = {}, {"projectRoot": str(self.root), "externalKey": str(time.monotonic_ns())}
        body = {"session": session, "input": f"!play {json.dumps(calls)}", **options}
        took = milliseconds(lambda: outcome.update(self.http.post("/v1/runs", body)))
        made = [(call["name"], call["ok"]) for call in outcome["toolCalls"]]
        assert made == [(name, True) for name, _ in calls if name != "submit_output"], outcome
        assert outcome["status"] == "completed" and not outcome["warnings"], outcome
        assert not options or outcome["output"]["structured"] == VALUE, outcome
        return took

    def program(self, *argv):
        return milliseconds(partial(subprocess.run, argv, cwd=self.root, stdout=subprocess.PIPE, check=True))

    def plain(self):
        session = {"projectRoot": str(self.root), "externalKey": str(time.monotonic_ns())}
        body = {"session": session, "input": "Say hello."}
        return milliseconds(partial(self.http.post, "/v1/runs", body))

    def checked(self):
        return self.run(("submit_output", VALUE), outputSchema=SCHEMA)

    def search(self):
        return self.run(("fs_grep", {"pattern": TEXT}))

    def grep(self):
        return self.program("grep", "-rn", "--exclude-dir=.git", TEXT, ".")

    def command(self):
        return self.run(("bash_run", {"command": "true"}))

    def unrecorded_command(self):
        """A shell that cannot write is not recorded, and is otherwise the same."""
        self.http.post("/v1/projects/settings", {"projectRoot": str(self.root), "bashReadOnly": True})
        took = self.command()
        self.http.post("/v1/projects/settings", {"projectRoot": str(self.root), "bashReadOnly": False})
        return took

    def bwrap(self, command="true"):
        return self.program(*(word.format(root=self.root) for word in BWRAP.split()), command)

    def next_edit(self):
        self.edits += 1
        return f"{TEXT}{'_' * (self.edits - 1)}(", f"{TEXT}{'_' * self.edits}("

    def coding(self):
        old, new = self.next_edit()
        return self.run(
            ("fs_read", {"path": EDITED}),
            ("fs_grep", {"pattern": TEXT}),
            ("fs_edit", {"path": EDITED, "old": old, "new": new}),
            ("bash_run", {"command": "git diff --stat"}),
            ("submit_output", VALUE),
            outputSchema=SCHEMA,
        )

    def coding_by_hand(self):
        old, new = self.next_edit()
        read, edit = self.program("cat", EDITED), self.program("sed", "-i", f"s/{old}/{new}/", EDITED)
        return read + self.grep() + edit + self.bwrap("git diff --stat")


PAIRS = {  # a Run, its peer, and the most that their ratio should be
    "fs_grep over grep -r": (Cases.search, Cases.grep, 3.5),
    "true over bwrap, recorded": (Cases.command, Cases.bwrap, 9),
    "true over bwrap, unrecorded": (Cases.unrecorded_command, Cases.bwrap, 7.5),
    "outputSchema over a plain Run": (Cases.checked, Cases.plain, 2),
    "coding Run over cat, grep, sed and bwrap": (Cases.coding, Cases.coding_by_hand, None),
}


def tools(start, _):
    with start() as (peer, _, _):
        sizes = make_tree(peer.state / "project", peer.root)
        report(phase="tools", files=len(sizes), mib=sum(sizes) / 2**20)
        cases, samples = Cases(peer), {name: [] for name in PAIRS}
        for number in range(WARM_UP + ROUNDS):
            for name, (ours, theirs, _) in PAIRS.items():
                # They take turns to go first, since the second meets what the first has left behind.
                took = {case: case(cases) for case in ((theirs, ours) if number % 2 else (ours, theirs))}
                samples[name].append((took[ours], took[theirs]))
        for name, (_, _, target) in PAIRS.items():
            pairs = samples[name][WARM_UP:]
            run_ms, peer_ms = map(median, zip(*pairs, strict=True))
            low, ratio, high = quantiles(ours / theirs for ours, theirs in pairs)
            figures = {"run_ms": run_ms, "peer_ms": peer_ms, "ratio": ratio, "low": low, "high": high}
            report(phase="tools", case=name, **figures, target=target, first_ms=samples[name][0][0])
