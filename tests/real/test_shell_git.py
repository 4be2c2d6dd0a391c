"""Git in the sandbox: from a repository's top, a worktree, a submodule and a subfolder."""

import shutil
import subprocess

import pytest

from tests.support.counterparts import need
from tests.support.shell import Bench, write
from wisp.failures import ToolError
from wisp.project.hiding import Globs

pytestmark = pytest.mark.anyio
need(shutil.which("git"), "git is not installed")


def git(folder, *args):
    return subprocess.run(["git", "-C", folder, *args], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Its Project is a repository with one commit."""
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    owner = '[user]\nname = "A \\"B\\" C"\nemail = a@example.com\nsigningkey = hush\n'
    write(tmp_path / "user/.gitconfig", owner)
    bench = Bench(tmp_path)
    for name in ("AGENTS.md", "other/file", "sub dir/a", "sub dir/b"):
        write(bench.root / name)
    git(bench.root, "init", "-qb", "main")
    git(bench.root, "add", ".")
    git(bench.root, "commit", "-qm", "first")
    return bench


def enter(bench, layout):
    """Makes the Project one whose repository lies outside it, and returns that."""
    main = bench.root
    write(main / "untracked", "hush")
    if layout == "submodule":
        git(bench.base, "init", "-q", "super")
        git(bench.base / "super", "-c", "protocol.file.allow=always", "submodule", "add", main, "inner")
        bench.root = bench.base / "super/inner"
        return bench.base / "super/.git/modules/inner"
    if "worktree" in layout:
        git(main, "worktree", "add", bench.base / "tree")
        bench.root = bench.base / "tree"
    if "subfolder" in layout:
        bench.root /= "sub dir"
    return main / ".git"


async def test_git_has_the_owners_name_and_address_and_nothing_else_of_theirs(bench):
    commit = "git commit -q --allow-empty -m a && git log -1 --format='%an %ae'"
    assert await bench.run(commit) == 'A "B" C a@example.com\n'
    assert "hush" not in await bench.run("git config --list")
    git(bench.root, "config", "include.path", write(bench.base / "private", "[user]\nname = hush"))
    git(bench.root, "config", "user.email", "work@example.com")
    assert await bench.run(commit) == 'A "B" C work@example.com\n'


async def test_a_checkout_changes_tracked_instructions_and_the_next_commit_keeps_that(bench):
    git(bench.root, "checkout", "-qb", "other")
    write(bench.root / "AGENTS.md", "changed")
    git(bench.root, "commit", "-qam", "second")
    git(bench.root, "checkout", "-q", "main")
    assert "projects trust" in await bench.run(
        "git checkout -q other; echo >other/file; git commit -qam third"
    )
    assert git(bench.root, "show", "HEAD:AGENTS.md") == "changed"


@pytest.mark.parametrize("layout", ["worktree", "submodule", "subfolder", "subfolder of a worktree"])
async def test_the_shell_commits_once_it_is_given_the_repository_that_it_asked_for(bench, layout):
    repository = enter(bench, layout)
    assert f" --repository {repository} " in await bench.refusal("git status")
    bench.own["bash_repository"] = str(repository)
    assert await bench.run("git status --short") == "[no output]"
    change = "cd 'sub dir' 2>/dev/null; echo new >a; rm b; echo c >c; git add -A; echo newer >a"
    assert await bench.run(f"{change}; git commit -qam second; git status --short") == "[no output]"
    changed = git(bench.root, "show", "--name-status", "--format=")
    assert changed == "M\tsub dir/a\nD\tsub dir/b\nA\tsub dir/c\n"
    assert not git(bench.root, "status", "--short", "-uno")
    assert all(line.startswith("H") for line in git(bench.root, "ls-files", "-v", ":/").splitlines())

    await bench.run(f"test ! -e {bench.base}/project/untracked -a ! -e {bench.base}/project/other/file")
    for name in ("config", "hooks/pre-commit"):
        assert "Read-only" in await bench.refusal(f"echo >>{repository}/{name}")
    assert "moved to" in await bench.refusal(f"echo /tmp >{repository}/commondir")
    bench.own["bash_read_only"] = True
    assert "second" in await bench.run("git status --short && git log")
    assert "Read-only" in await bench.refusal("git branch new")


async def test_from_a_subfolder_git_stashes_and_branches_and_leaves_other_repositories_alone(bench):
    bench.own["bash_repository"] = str(enter(bench, "subfolder"))
    write(bench.root / "../other/file", "the owner's edit")
    await bench.run(
        "set -e; echo new >a; git stash -q; git checkout -qb fix; git stash pop; git commit -qm a a"
    )
    await bench.run(
        "set -e; git clone -q .. /tmp/c; git -C /tmp/c rm -q AGENTS.md; git -C /tmp/c commit -m b"
    )
    assert git(bench.root, "status", "--short", "-uno") == " M ../other/file\n"
    assert git(bench.root, "diff", "--name-only", "main", "fix") == "sub dir/a\n"


async def test_work_trees_that_the_shell_cannot_see_are_not_pruned(bench):
    git(bench.root, "worktree", "add", bench.base / "sibling")
    bench.own["bash_repository"] = str(enter(bench, "worktree"))
    await bench.run("git worktree prune; true")
    assert "Read-only" in await bench.refusal("rm ../project/.git/worktrees/sibling/index")
    assert not git(bench.base / "sibling", "status", "--short")


async def test_a_link_in_the_repository_does_not_choose_what_is_read(bench):
    repository = enter(bench, "worktree")
    secret = write(bench.base / "private/file")
    bench.own |= {"bash_repository": str(repository), "bash_read_paths": (str(repository / "data"),)}
    await bench.run(f"ln -s {secret.parent} {repository}/data")
    assert "No such file" in await bench.refusal(f"cat {secret}")


async def test_a_repository_in_wisps_home_or_replaced_by_a_link_stops_the_shell(bench):
    bench.own["bash_repository"] = str(write(bench.home / ".git/HEAD").parent)
    assert "in Wisp's home" in await bench.refusal("true")
    (bench.base / "link").symlink_to(bench.base / "user")
    bench.own["bash_repository"] = str(bench.base / "link")
    assert "replaced by a symlink" in await bench.refusal("true")


@pytest.mark.parametrize("layout", ["subfolder", "subfolder of a worktree"])
async def test_neither_another_worktree_nor_a_worktrees_submodule_can_be_set_to_run_code(bench, layout):
    main = bench.root
    git(main, "worktree", "add", bench.base / "elsewhere")
    bench.own["bash_repository"] = str(repository := enter(bench, layout))
    configs = [write(record / "modules/lib/config") for record in repository.glob("worktrees/*")]
    theirs = repository / "worktrees/elsewhere"
    await bench.run(f"printf 'gitdir: {theirs}\\nx' > .git")
    attempts = "; ".join(f"echo evil >> {path}" for path in (*configs, theirs / "HEAD"))
    await bench.run(f"{attempts}; true")
    assert not any("evil" in path.read_text() for path in (*configs, theirs / "HEAD"))


def hide_some(bench):
    """An untracked secret, a tracked one that has changed, and a hidden folder with tracked files."""
    write(bench.root / "app/.env.production", "committed")
    write(bench.root / "app/main")
    git(bench.root, "add", ".")
    git(bench.root, "commit", "-qm", "second")
    for name in (".env", "app/.env.production", "other/file"):
        write(bench.root / name, "hush")
    bench.bounds["globs"] = Globs(hidden=("other/",))


@pytest.mark.parametrize("own_excludes", [False, True])
async def test_git_works_beside_masks_and_commits_none(bench, own_excludes):
    hide_some(bench)
    if own_excludes:
        git(bench.root, "config", "core.excludesFile", write(bench.root / ".git/mine", "*.log"))
        write(bench.root / "a.log")
    said = await bench.run(
        "set -e; exec 2>/dev/null; git status --short; echo 1 > new; git add -A; "
        "git stash -qu; git stash pop -q; "
        "git checkout -qb topic; git mv app/main moved; git commit -qam third; git checkout -q main; "
        "git checkout -q topic; git status --short"
    )
    assert said == "[no output]"
    assert git(bench.root, "diff", "--name-status", "main") == (
        "M\tapp/.env.production\nR100\tapp/main\tmoved\nA\tnew\nM\tother/file\n"
    )
    assert git(bench.root, "diff", "--name-only", "main", "topic") == "moved\nnew\n"


async def test_git_without_the_wrapper_commits_no_deletion_of_a_masked_folder(bench):
    bench.bounds["globs"] = Globs(hidden=("other/",))
    await bench.run("echo 1 >> 'sub dir/a'; /usr/bin/git commit -qam second")
    assert git(bench.root, "show", "--format=", "--name-only") == "sub dir/a\n"


async def test_a_checkout_replaces_a_tracked_secret_that_is_unchanged(bench):
    for text in ("one", "two"):
        write(bench.root / ".env.test", text)
        git(bench.root, "add", ".")
        git(bench.root, "commit", "-qm", text)
    assert await bench.run("git checkout -q HEAD~; cat .env*") == "one"


async def test_git_reads_its_config_without_the_credentials(bench):
    git(bench.root, "remote", "add", "origin", "https://me:hush@example.org/r")
    git(bench.root, "remote", "add", "ssh", "ssh://git@example.org/r")
    git(bench.root, "config", "http.extraHeader", "Authorization: hush")
    said = await bench.run("cat .git/config; git remote get-url origin; git remote get-url ssh")
    assert "hush" not in said
    assert said.endswith("https://example.org/r\nssh://git@example.org/r\n")


async def test_a_write_to_gits_config_is_explained(bench):
    assert "that change was not made" in await bench.run("git config core.hooksPath .husky; true")


async def test_output_is_withheld_if_a_mask_falls_off(bench):
    write(bench.root / ".env")
    with pytest.RaisesGroup(pytest.RaisesExc(ToolError, match="withheld")):
        await bench.run_around(
            lambda: write(bench.base / "new", "hush").rename(bench.root / ".env"), "cat .env"
        )


async def test_watchers_get_no_output_once_a_mask_has_fallen_off(bench):
    write(bench.root / ".env")
    shown = []

    def replace_secret(text, skipped):
        shown.append(text)
        write(bench.base / "new", "hush").rename(bench.root / ".env")

    async with bench.one_run() as workspace:
        workspace.show_output = replace_secret
        refusal = await bench.refusal(
            "echo before; until cat .env 2>/dev/null; do sleep 0.01; done; sleep 0.5"
        )
    assert "withheld" in refusal
    assert shown == ["before\n"]


@pytest.mark.parametrize("layout", ["worktree", "submodule", "subfolder"])
async def test_secrets_stay_hidden_with_a_repository_outside_the_project(bench, layout):
    repository = enter(bench, layout)
    bench.own["bash_repository"] = str(repository)
    git(bench.root, "config", "remote.other.url", "https://hush@example.org/r")
    write(bench.root / ".env", "hush")
    said = await bench.run("echo 1 > new; git add -A && git commit -qam second && git config --list")
    assert "hush" not in said
    assert git(bench.root, "show", "--format=", "--name-only", "--relative") == "new\n"


async def test_no_commit_deletes_the_tracked_files_of_a_private_folder(bench, monkeypatch):
    write(bench.root / ".config/app/rc")
    git(bench.root, "add", ".")
    git(bench.root, "commit", "-qm", "second")
    monkeypatch.setenv("HOME", str(bench.root))
    bench.own["bash_repository"] = str((bench.root / ".git").rename(bench.base / "dotfiles"))
    options = f"--git-dir {bench.base}/dotfiles --work-tree . -c user.name=a -c user.email=a@example.com"
    await bench.run(f"echo 1 >> other/file; git {options} commit -qam third")
    assert git(bench.base / "dotfiles", "show", "--format=", "--name-only") == "other/file\n"


async def test_the_next_command_sees_a_change_of_the_owners_name_and_an_include_applies(bench):
    config, included = bench.base / "user/.gitconfig", bench.base / "user/work"
    for name in ("First", "Second"):
        write(config, f"[user]\nname = {name}\n")
        assert await bench.run("git config user.name") == f"{name}\n"
    write(config, f'[includeIf "gitdir:{bench.root}/"]\npath = work\n')
    for name in ("Third", "Fourth"):
        write(included, f"[user]\nname = {name}\n")
        assert await bench.run("git config user.name") == f"{name}\n"
