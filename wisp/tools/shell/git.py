"""What git needs in the sandbox: the owner's identity, and a way to a repository. Everything here blocks."""

import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from wisp.project import hiding
from wisp.system import nofollow
from wisp.system.paths import SYSTEM_BIN, real_path

_MAX_INDEX_BYTES = 2**26
_CONFIG_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")

# Git cannot read a mask, and a Project that is a subfolder sees nothing else of its work tree, so that
# `git commit -a` would delete the rest. Git ignores files that the index marks skip-worktree, but marks in
# the real index would hide the owner's edits from the owner. So this stands in for git: it runs git on a
# marked copy of the index, and then enters in the real one just the entries that changed.
_WRAPPER = r"""#!/bin/bash
while read -r real && [[ $real -ef $0 ]]; do :; done < <(type -ap git)
real=${real:-/usr/bin/git}
args=("$@") options=()
while [[ $1 == -* ]]; do
    case $1 in -C | -c | --git-dir | --work-tree | --namespace) options+=("$1"); shift ;; esac
    options+=("$1"); shift
done
[[ $GIT_INDEX_FILE || $1 =~ ^(|init|clone|worktree|config)$ ]] && exec "$real" "${args[@]}"
top=$("$real" "${options[@]}" rev-parse --show-toplevel 2>/dev/null)
case $top in
%(cases)s
*) exec "$real" "${args[@]}" ;;
esac

plain() { "$real" -C "$top" -c core.fsmonitor= -c core.hooksPath=/dev/null "$@"; }
copy() { GIT_INDEX_FILE=$work/index plain "$@"; }
entries() { copy ls-files -z --stage | LC_ALL=C sort -z; }
only() { LC_ALL=C comm -z "$1" "$work/before" "$work/after"; }
set -eo pipefail
work=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$work"' EXIT
unseen() {
    [[ ! $project ]] || plain --no-literal-pathspecs ls-files -z -- . ":(exclude,literal)$project"
    [[ ! $masks ]] || plain --literal-pathspecs ls-files -z -- "${masks[@]}"
}
{ cat "$(plain config --path core.excludesFile)" || :; echo; cat %(excludes)s; } >"$work/excludes" 2>/dev/null
args=(-c "core.excludesFile=$work/excludes" "${args[@]}")
unseen >"$work/unseen"
[[ -s $work/unseen ]] || { "$real" "${args[@]}"; exit; }
cp -p "$(plain rev-parse --absolute-git-dir)/index" "$work/index"
copy update-index -q --ignore-missing --unmerged --refresh -z --skip-worktree --stdin <"$work/unseen"
entries >"$work/before"
status=0
GIT_INDEX_FILE=$work/index "$real" "${args[@]}" || status=$?
entries >"$work/after"
{ only -23 | sed -z 's/^[0-7]*/0/'; only -13; } >"$work/changes"
[[ ! -s $work/changes ]] || plain update-index -z --index-info <"$work/changes"
exit $status
"""


class WorkTree(NamedTuple):
    top: Path
    git_dir: Path  # as its `.git` names it, which a command may have written

    @property
    def repository(self) -> Path:
        """The folder that all the work trees share."""
        return self.git_dir.parent.parent if self.git_dir.parent.name == "worktrees" else self.git_dir

    def is_genuine(self) -> bool:
        """Whether a linked work tree's record points back at it. A command can forge `.git`, but not that."""
        if (record := real_path(self.git_dir)).parent.name != "worktrees":
            return True
        with suppress(OSError, ValueError), nofollow.open_folder(str(record)) as folder:
            back = os.fsdecode(nofollow.read(folder, "gitdir", 4096)).rstrip("\n")
            return real_path((record / back).parent) == self.top
        return False


def find_work_tree(root: Path) -> WorkTree | None:
    """The one that `root` is, or lies in."""
    for top in (root, *root.parents):
        if os.path.isdir(top / ".git"):
            return WorkTree(top, top / ".git")
        with suppress(OSError), nofollow.open_folder(str(top)) as folder:
            if pointer := re.match(rb"gitdir: ([^\0\r\n]+)", nofollow.read(folder, ".git", 4096)):
                return WorkTree(top, Path(os.path.normpath(top / os.fsdecode(pointer[1]))))
    return None


def by_work_tree(paths: Iterable[Path]) -> dict[WorkTree, list[str]]:
    """Those that lie in one, relative to its top."""
    found: dict[WorkTree, list[str]] = {}
    for path in sorted(paths):
        if tree := find_work_tree(path.parent):
            found.setdefault(tree, []).append(str(path.relative_to(tree.top)))
    return found


def not_committed(root: Path, paths: Sequence[str]) -> list[str]:
    """Leaves out the files that are just as the index has them. Git shows those anyway, and replaces them.

    Git is not asked, since a repository's config can make it run a program. In the usual formats of the index
    a file's hash is followed by its flags and its path. In any other, no file is left out.
    """
    committed = set()
    for tree, names in by_work_tree(root / path for path in paths).items():
        index = hiding.read_small(str(tree.git_dir / "index"), _MAX_INDEX_BYTES)
        for name in names:
            ending = os.fsencode(name) + b"\0"
            if ending in index and (data := hiding.read_small(f"{tree.top}/{name}")):
                digest = hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).digest()
                if re.search(re.escape(digest) + b"(?s:..|....)" + re.escape(ending), index):
                    committed.add(tree.top / name)
    return [path for path in paths if root / path not in committed]


def excludes(masks: Mapping[Path, Sequence[str]]) -> str:
    return "".join(f"{hiding.glob_for(name)}\n" for names in masks.values() for name in names)


def wrapper(masks: Mapping[Path, Sequence[str]], subfolders: Mapping[Path, str], excludes_file: str) -> str:
    """Both mappings are by the top of a work tree."""
    cases = (
        f"{shlex.quote(str(top))}) project={shlex.quote(subfolders.get(top, ''))} "
        f"masks=({shlex.join(masks.get(top, ()))}) ;;"
        for top in {*masks, *subfolders}
    )
    return _WRAPPER % {"cases": "\n".join(cases), "excludes": excludes_file}


def identity(root: str) -> str:
    """A git config that holds the owner's name and address, and nothing else of theirs."""
    env = tuple((name, os.environ[name]) for name in _CONFIG_VARIABLES if name in os.environ)
    configs = tuple(hiding.read_small(os.path.realpath(path)) for path in _config_files(dict(env)))
    try:
        if any(b"include" in config.lower() for config in configs):
            return _ask_identity(root, env)  # in the Project, so that an `includeIf` applies
        return _identity_in(configs, env)
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _config_files(env: Mapping[str, str]) -> list[str]:
    """Each place where git may look for the owner's and the system's."""
    home = env.get("HOME", "")
    paths = [env[name] for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM") if name in env]
    paths += [f"{home}/.gitconfig", f"{env.get('XDG_CONFIG_HOME') or home + '/.config'}/git/config"]
    return [*paths, "/etc/gitconfig", "/usr/local/etc/gitconfig"]


@lru_cache(maxsize=1)
def _identity_in(_configs: tuple[bytes, ...], env: tuple[tuple[str, str], ...]) -> str:
    """While those include no other file and stay the same, git need not be asked again."""
    return _ask_identity("/", env)


def _ask_identity(folder: str, env: tuple[tuple[str, str], ...]) -> str:
    """`git config` runs no other program."""
    listed = subprocess.run(
        ["git", "-C", folder, "config", "-z", "--show-scope", "--get-regexp", r"^user\.(name|email)$"],
        env=dict(env, PATH=os.pathsep.join(SYSTEM_BIN)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=5,
    )
    # The Project's own values are left out. Git finds them itself, and they could `include` any file.
    values = re.findall(r"(?:system|global)\0user\.(name|email)\n([^\0\n]*)\0", os.fsdecode(listed.stdout))
    escaped = {key: re.sub(r'["\\]', r"\\\g<0>", value[:1000]) for key, value in values}
    return "[user]\n" + "".join(f'{key} = "{value}"\n' for key, value in escaped.items())
