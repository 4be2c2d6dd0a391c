"""What a scan makes of changes inside `.git`. It reads blobs, and never runs git.

Git changes its files at almost every command, and putting them back would undo commits. So they count only
where a repository has been destroyed. Otherwise all that is noted is which branches have moved.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from wisp.records.changes import Entry, FileChange, Subject
from wisp.store.blobs import Blobs

Files = Mapping[str, Entry | None]


def repository_of(path: str) -> str | None:
    """The `.git` that is at `path`, or that holds it."""
    start = f"/{path}/".find("/.git/")
    return path[: start + len(".git")] if start >= 0 else None


def sort_out(changes: Sequence[FileChange], before: Files, updates: Files, blobs: Blobs) -> list[FileChange]:
    """Give each change its subject. What became of a repository comes ahead of the changes to its files."""
    sorted_out: list[FileChange] = []
    for repository, group in groupby(changes, lambda change: repository_of(change.path)):
        if repository is None:
            sorted_out += group
            continue
        inside = [change._replace(subject=Subject.GIT_FILE) for change in group]
        sorted_out += _fate(repository, inside, before, updates, blobs) + inside
    return sorted_out


def _fate(
    repository: str, changes: Sequence[FileChange], known: Files, updates: Files, blobs: Blobs
) -> list[FileChange]:
    if repository not in known:
        return [FileChange(repository, subject=Subject.NEW_REPOSITORY)]
    telling = tuple(f"{repository}/{name}" for name in ("refs/heads/", "packed-refs", "HEAD"))
    if not any(change.path.startswith(telling) or not change.after.mode for change in changes):
        return []
    before, after = _inside(repository, known), _inside(repository, {**known, **updates})
    old_tips, new_tips = _tips(before, blobs), _tips(after, blobs)
    # After `rm -rf .git && git init` there is a repository again, but none of its commits.
    has_packs = any(name.endswith(".pack") for name in after)
    has_a_tip = any(f"objects/{tip[:2]}/{tip[2:]}" in after for tip in old_tips.values())
    had_objects = any(
        name.startswith("objects/") and entry.version.has_bytes for name, entry in before.items()
    )
    lost_commits = old_tips and had_objects and not (has_packs or has_a_tip)
    if ("HEAD" in before and "HEAD" not in after) or lost_commits or updates.get(repository, True) is None:
        return [FileChange(repository, subject=Subject.LOST_REPOSITORY)]
    moved = sorted({name for name, _ in old_tips.items() ^ new_tips.items()})
    where = f"{repository.removesuffix('/.git')}:" if "/" in repository else ""
    return [FileChange(f"{where}{name}", subject=Subject.BRANCH) for name in moved]


def _inside(repository: str, files: Files) -> dict[str, Entry]:
    prefix = f"{repository}/"
    return {
        path.removeprefix(prefix): entry for path, entry in files.items() if entry and path.startswith(prefix)
    }


def _tips(files: Mapping[str, Entry], blobs: Blobs) -> dict[str, str]:
    """By branch, the commit that it names. A branch's own file overrides its line in `packed-refs`."""

    def text(name: str) -> str:
        with suppress(OSError):
            if name in files and (digest := files[name].version.digest):
                return blobs.read(digest).decode(errors="replace")
        return ""

    lines = (line.partition(" refs/heads/") for line in text("packed-refs").splitlines())
    tips = {branch: commit for commit, _, branch in lines if branch}
    for name in files:
        if name.startswith("refs/heads/") and (commit := text(name).strip()):
            tips[name.removeprefix("refs/heads/")] = commit
    return tips
