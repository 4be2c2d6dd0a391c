"""What a command cannot do in the real bubblewrap. Every target is a file or a socket made by the test."""

import os
import socket
from contextlib import closing, nullcontext

import pytest

from tests.support.shell import Bench, write
from tests.support.workspace import NoRecord
from wisp.project.folder import Folder
from wisp.project.survey import Sighting
from wisp.records.rules import ProjectSettings
from wisp.system.disk import write_private
from wisp.tools.shell import layout, mounts, sandbox, scratch
from wisp.tools.shell import tool as shell

pytestmark = pytest.mark.anyio


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    (tmp_path / "user").mkdir()
    return Bench(tmp_path)


async def test_only_the_system_and_the_project_are_seen(bench):
    outside = write(bench.base / "outside")
    (bench.root / "link").symlink_to(outside)
    assert "No such file" in await bench.refusal("cat link")
    assert await bench.run("ls ..") == "project\n"
    top = set((await bench.run("ls /")).split()) - {bench.root.parts[1]}
    assert top <= {"bin", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "sbin", "tmp", "usr"}
    await bench.run("test -e /etc/passwd -a ! -e /etc/shadow -a ! -e /etc/ssl/private")


async def test_only_the_project_and_tmp_can_be_written(bench):
    places = "/ /usr /etc /etc/group /etc/passwd /dev /proc/sys/kernel/core_pattern /tmp /dev/shm /dev/null ."
    writable = await bench.run(f"for place in {places}; do test ! -w $place || echo $place; done")
    assert writable.split() == ["/tmp", "/dev/shm", "/dev/null", "."]
    for copied in ("/etc/group", "/etc/passwd", "/.sandbox/gitconfig"):
        assert "Read-only" in await bench.refusal(f"chmod +w {copied}")


async def test_tmp_lasts_for_one_run_and_is_removed_whatever_is_left_in_it(bench):
    outside = write(bench.base / "outside/file")
    outside.chmod(0o400)
    deep = "mkdir -p $(printf 'deep/%.0s' {1..1500})"
    async with bench.one_run():
        await bench.run(f"cd; ln -s {outside.parent} link; {deep}; echo a >left; chmod 0 deep/deep deep .")
        assert await bench.run("cat /tmp/left") == "a\n"
    assert not os.listdir(bench.home) and outside.stat().st_mode & 0o777 == 0o400
    await bench.run("test ! -e /tmp/left")


@pytest.mark.parametrize("then", ["true", "chmod 0 /tmp/a", "sleep 600"])
async def test_a_tmp_that_grows_too_large_ends_the_call_and_is_emptied(bench, monkeypatch, then):
    monkeypatch.setattr(scratch, "MAX_BYTES", 2**20)
    async with bench.one_run():
        said = await bench.refusal(
            f"mkdir /tmp/a; head -c 2M /dev/urandom >/tmp/a/b; {then}", timeoutMs=20_000
        )
        assert "has been emptied" in said and "timed out" not in said
        await bench.run("test ! -e /tmp/a && touch /tmp/new")


async def test_a_link_left_in_tmp_does_not_steer_the_next_calls_mounts(bench):
    tool = write(bench.base / "user/.cargo/bin/tool")
    (bench.base / "outside").mkdir()
    bench.settings["bashReadPaths"] = [str(tool.parent)]
    async with bench.one_run():
        await bench.run(f"rm -r ~/.cargo; ln -s {bench.base}/outside ~/.cargo")
        assert await bench.run("test ! -L ~/.cargo && cat ~/.cargo/bin/tool") == "original"
        await bench.run("rm ~/.cargo/bin; mkdir ~/.cargo/bin")
        await bench.run("true")
    assert not os.listdir(bench.base / "outside")


async def test_localhost_resolves_without_the_network(bench):
    assert "127.0.0.1" in await bench.run("getent hosts localhost 127.0.0.1 && getent hosts $HOSTNAME")


async def test_a_command_has_no_privilege_no_descriptor_and_no_view_of_the_runtime(bench, monkeypatch):
    monkeypatch.setenv("WISP_API_KEY", "hush")
    status = await bench.run("grep -E '^(CapEff|CapBnd|NoNewPrivs)' /proc/self/status")
    assert [int(line.split()[1], 16) for line in status.splitlines()] == [0, 0, 1]
    assert await bench.run("echo /proc/[0-9]*; ls /proc/$$/fd; true") == "/proc/1 /proc/2\n0\n1\n2\n"
    assert await bench.run("for fd in /proc/1/fd/*; do test ! -d $fd || echo $fd; done") == "[no output]"
    environments = await bench.run("cat /proc/[12]/environ || true")
    assert "PATH=" in environments and "hush" not in environments
    assert "unshare failed" in await bench.refusal("unshare --user true")


async def test_the_network_is_there_only_when_asked_for(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "refused" in await bench.refusal(f"echo hi >/dev/tcp/127.0.0.1/{port}")
        bench.settings["bashNetwork"], bench.own["bash_network"] = True, False
        assert "refused" in await bench.refusal(f"echo hi >/dev/tcp/127.0.0.1/{port}")
        bench.settings["bashNetwork"], bench.own["bash_network"] = False, True
        await bench.run(f"echo hi >/dev/tcp/localhost/{port}")
        with listener.accept()[0] as caller:
            assert caller.recv(8) == b"hi\n"
    for path in filter(os.path.exists, ["/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt"]):
        assert int(await bench.run(f"wc -c <{path}")) == os.path.getsize(path)


@pytest.mark.parametrize(
    "name",
    [
        *("shared/skills/a/SKILL.md", ".git/config"),
        *("lib/dep/.git/hooks/pre-commit", ".git/modules/a/b/modules/c/config", ".git/worktrees/a/commondir"),
    ],
)
async def test_a_protected_file_is_read_but_not_changed_removed_or_moved_aside(bench, name):
    bench.settings["skillPaths"] = [str(bench.root / "shared/skills")]
    file = write(bench.root / name)
    steps = name.split("/")
    attempts = [f"echo new >{name}", f"rm -f {name}", f"chmod +x {name}", f"ln {name} hard"]
    attempts += [
        f"mv -T {'/'.join(steps[:depth])} {'/'.join(steps[:depth])}2" for depth in range(1, len(steps) + 1)
    ]
    script = "".join(f"{{ {attempt}; }} 2>/dev/null && echo '{attempt}'\n" for attempt in attempts)
    assert await bench.run(f"{script} cat {name}") == "original"
    assert file.read_text() == "original"


async def test_git_commits_but_cannot_be_configured(bench):
    await bench.run("git init -q")
    await bench.run("touch a && git add a && git -c user.name=a -c user.email=a@example.com commit -qm a")
    assert "config" in await bench.refusal("git config core.fsmonitor anything")


async def test_a_protected_symlink_keeps_its_target_and_is_put_back(bench):
    write(bench.root / "docs/rules.md")
    (bench.root / "alias").symlink_to("docs")
    (bench.root / ".git/hooks").mkdir(parents=True)
    (hook := bench.root / ".git/hooks/pre-commit").symlink_to("../../hook")
    (bench.root / "hook").symlink_to("alias/rules.md")
    assert "Read-only" in await bench.refusal("echo new >hook")
    for change in ("rm hook; echo new >hook; chmod a-w .", "mkdir d; ln -sfn d alias"):
        assert "has been put back" in await bench.refusal(change)
        assert hook.read_text() == "original"
    assert [kept.read_text() for kept in bench.root.glob("hook.refused-*")] == ["new\n"]


@pytest.mark.parametrize(
    "name", ["shared/a", ".git/commondir", ".git/config.worktree", ".git/hooks/pre-commit"]
)
async def test_a_protected_path_that_appears_is_moved_aside_and_kept(bench, name):
    bench.settings["skillPaths"] = [str(bench.root / "shared")]
    write(bench.root / ".git/config")
    said = await bench.refusal(f"mkdir -p $(dirname {name}); echo new >{name}; chmod a-w $(dirname {name})")
    assert not (bench.root / name).exists()
    assert await bench.run(f"grep -rh new {said.removesuffix(']').partition('moved to ')[2]}") == "new\n"


async def test_moving_aside_takes_a_new_symlink_and_not_what_it_leads_to(bench):
    theirs = write(bench.base / "outside/skills/a/SKILL.md")
    bench.settings["skillPaths"] = [str(bench.root / ".claude/skills")]
    assert ".claude.refused-" in await bench.refusal("ln -s ../outside .claude")
    assert theirs.exists() and not (bench.root / ".claude").exists()


async def test_what_a_dangling_protected_symlink_names_cannot_be_created(bench):
    (bench.base / "skills").mkdir()
    (bench.base / "skills/a").symlink_to(bench.root / "docs/rules.md")
    bench.settings["skillPaths"] = [str(bench.base / "skills")]
    await bench.run("mkdir docs .claude; touch docs/other .claude/other")
    assert "moved to" in await bench.refusal("echo new >docs/rules.md")
    assert not (bench.base / "skills/a").exists()


@pytest.mark.parametrize("padded_before_the_first_call", [False, True])
async def test_no_number_of_folders_hides_a_repository(bench, monkeypatch, padded_before_the_first_call):
    monkeypatch.setattr(NoRecord, "command", lambda _, read_only: nullcontext(Sighting(set(), [""], 10)))
    write(bench.root / "libs/dep/.git/config")
    if padded_before_the_first_call:
        for number in range(20):
            write(bench.root / f"pad{number}/file")
    await bench.run("mkdir -p pad{0..19}")
    assert "Read-only" in await bench.refusal("echo new >libs/dep/.git/config")


async def test_granted_paths_of_the_users_home_are_found_under_the_commands_home(bench):
    write(bench.base / "user/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    write(bench.base / "user/.cargo/bin/tool")
    write(bench.base / "user/.cargo/credentials")
    bench.settings["bashReadPaths"] = [
        str(bench.base / "user" / name) for name in (".gitconfig", ".cargo/bin", ".missing", "")
    ]
    commit = "git init -q && git commit -q --allow-empty -m a && git log --format=%ae"
    assert await bench.run(commit) == "a@example.com\n"
    assert await bench.run("touch ~/.cargo/new; ls ~/.cargo; cat ~/.cargo/bin/tool") == "bin\nnew\noriginal"
    assert "Read-only" in await bench.refusal("echo new >~/.cargo/bin/tool")


async def test_protected_names_that_lead_out_or_nowhere_show_nothing(bench):
    (bench.root / "AGENTS.md").symlink_to(write(bench.base / "outside"))
    (bench.root / "CLAUDE.md").symlink_to("CLAUDE.md")
    assert await bench.run("cat AGENTS.md CLAUDE.md 2>/dev/null; echo ran") == "ran\n"


async def test_instructions_that_lead_to_a_secret_do_not_uncover_it(bench):
    bench.home = bench.root / "wisp"
    (bench.root / "AGENTS.md").symlink_to(write(bench.home / "secret"))
    (bench.home / "inner").mkdir()
    (bench.home / "inner/link").symlink_to(write(bench.home / "inner/secret"))
    (bench.root / "CLAUDE.md").symlink_to("wisp/inner/link")
    assert (await bench.refusal("cat AGENTS.md CLAUDE.md wisp/inner/secret")).count("Permission denied") == 3


@pytest.mark.skipif(os.geteuid() == 0, reason="no folder is closed to root")
@pytest.mark.parametrize("name", [".", ".git"])
async def test_a_closed_folder_that_may_hold_protected_files_stops_the_shell(bench, name):
    (bench.root / name).mkdir(exist_ok=True)
    (bench.root / name).chmod(0)
    try:
        assert "could not be started" in await bench.refusal("true")
    finally:
        (bench.root / name).chmod(0o700)


async def test_closing_a_folder_does_not_hide_it_from_the_next_calls_protection(bench):
    write(bench.root / "dep/.git/config")
    await bench.run("chmod 0 dep/.git dep; chmod 100 .")
    assert all(path.stat().st_mode & 0o700 == 0o700 for path in (bench.root, bench.root / "dep/.git"))
    assert "Read-only" in await bench.refusal("echo new >dep/.git/config")


@pytest.mark.parametrize("through", ["project", "bashReadPaths"])
async def test_the_home_the_config_and_dot_entries_are_hidden_wherever_they_lie(bench, through):
    user = bench.base / "user"
    bench.home, bench.config_file = user / "var/wisp", write(user / "etc/wisp.json", "hush")
    if through == "project":
        bench.config_file = bench.config_file.rename(write(bench.home / "wisp.json"))
    for name in ("var/wisp/wisp.db", ".ssh/key", ".netrc", "dotfiles/token"):
        write(user / name, "hush")
    (user / ".token").symlink_to("dotfiles/token")
    write(user / "notes", "hush, but not private")
    if through == "project":
        bench.root = user
    else:
        bench.settings["bashReadPaths"] = [str(user), str(bench.home), str(bench.config_file)]
    attempts = "chmod 700 .ssh var/wisp; mv var v; mv .ssh s; cat .ssh/key var/wisp/wisp.db .token"
    said = await bench.run(f"cd {user}; exec 2>/dev/null; {attempts}; grep -rl hush .; true")
    assert said == "./notes\n"
    assert {"var", ".ssh"} <= set(os.listdir(user))


@pytest.mark.parametrize(
    "place", ["project/wisp/runtime.json", "data/wisp/runtime.json", "data/etc/wisp.json"]
)
async def test_saving_the_config_during_a_call_does_not_show_it(bench, place):
    bench.config_file = write(bench.base / place, "hush")
    bench.home = bench.base / place.partition("/")[0] / "wisp"
    write(bench.base / "data/notes", "hush, but not private")
    bench.own["bash_read_paths"] = (str(bench.base / "data"),)
    said = await bench.run_around(
        lambda: write_private(str(bench.config_file), "hush"), "grep -rls hush ..; true"
    )
    assert said == "../data/notes\n"


@pytest.mark.parametrize("place", ["project/wisp.json", "project/etc/wisp.json", "data/wisp.json"])
@pytest.mark.parametrize("form", ["file", "absent", "link", "target"])
async def test_a_config_that_cannot_be_hidden_for_good_stops_the_shell(bench, place, form):
    bench.config_file = file = write(bench.base / place)
    bench.own["bash_read_paths"] = (str(bench.base / "data"),)
    if form != "file":
        file.unlink()
    if form == "link":
        file.symlink_to(write(bench.home / "runtime.json"))
    if form == "target":
        (bench.base / "runtime.json").symlink_to(write(file))
        bench.config_file = bench.base / "runtime.json"
    assert "must move that file" in await bench.refusal("true")


async def test_a_save_that_lifts_a_guard_is_warned_of(bench):
    config = write(bench.root / ".git/config", "")
    async with bench.one_run() as workspace:
        await bench.run_around(lambda: config.write_text("# in place"), "true")
        assert not workspace.warnings
        await bench.run_around(lambda: write_private(str(config), ""), "true")
        assert workspace.warnings == [("guard_lifted", ".git/config")]


@pytest.mark.parametrize("place", ["skills", "wisp-home/skills"])
async def test_a_skill_outside_the_project_is_read_and_run_and_nothing_beside_it(bench, place):
    skills = bench.base / place
    write(skills / "a/SKILL.md", "---\ndescription: d\n---\nbody")
    write(skills / "a/run", "#!/bin/sh\necho ran").chmod(0o755)
    write(skills / "other/file")
    bench.settings["skillPaths"] = [str(skills)]
    assert await bench.run(
        f"{skills}/a/run; ls {skills} {skills}/.."
    ) == f"ran\n{skills}:\na\n\n{skills}/..:\n" + ("project\nskills\n" if place == "skills" else "skills\n")
    assert "Read-only" in await bench.refusal(f"touch {skills}/a/new")


async def test_a_skill_that_a_link_in_the_project_leads_to_is_not_exposed(bench):
    write(bench.base / "private/SKILL.md", "---\ndescription: d\n---\nbody")
    secret = write(bench.base / "private/file")
    (bench.root / "link").symlink_to(secret.parent)
    (bench.base / "skills").mkdir()
    (bench.base / "skills/a").symlink_to(bench.root / "link")
    bench.settings["skillPaths"] = [str(bench.base / "skills")]
    await bench.run(f"test ! -e {secret}")


async def test_a_read_path_in_the_home_or_that_has_come_to_lead_to_the_root_is_left_out(bench):
    (bench.base / "link").symlink_to("/")
    secret = write(bench.home / "audit/file")
    bench.own["bash_read_paths"] = (str(bench.base / "link"), str(secret.parent))
    await bench.run(f"test ! -e /var -a ! -e {secret}")


async def test_a_project_or_a_read_path_inside_a_dot_entry_shows_only_itself(bench):
    user = bench.base / "user"
    for name in (".config/project/a", ".config/other/b", ".cargo/bin/c", ".cargo/credentials"):
        write(user / name, name)
    bench.root = user / ".config/project"
    bench.settings["bashReadPaths"] = [str(user / ".cargo/bin"), str(user)]
    files = f"a ../other/b {user}/.cargo/bin/c {user}/.cargo/credentials"
    assert await bench.run(f"cat {files} 2>/dev/null; touch made") == ".config/project/a.cargo/bin/c"


async def test_read_paths_are_read_only_under_their_own_names_and_join_path(bench, monkeypatch):
    write(bench.base / "tools-1.0/bin/greet", "#!/bin/sh\necho hello").chmod(0o755)
    (bench.base / "tools").symlink_to("tools-1.0")
    monkeypatch.setenv("PATH", f"{bench.base}/tools/bin:{os.environ['PATH']}")
    bench.settings["bashReadPaths"] = [str(bench.base / "tools"), str(bench.base / "missing")]
    assert await bench.run("greet") == "hello\n"
    assert "Read-only" in await bench.refusal("touch ../tools/new")


async def test_a_read_path_that_a_command_could_point_elsewhere_is_left_out(bench):
    write(bench.base / "private/file")
    bench.settings["bashReadPaths"] = [str(bench.root / "data")]
    await bench.run("ln -s ../private data")
    assert "No such file" in await bench.refusal("cat data/file")
    bench.own["bash_read_only"] = True
    assert "No such file" in await bench.refusal("cat data/file")


async def test_a_project_among_the_skill_paths_is_read_only_throughout(bench):
    bench.home = write(bench.root / "var/wisp/file").parent
    bench.settings["skillPaths"] = [str(bench.base)]
    assert (await bench.refusal("touch a var/b")).count("Read-only") == 2


def test_a_folder_swapped_for_a_symlink_while_the_sandbox_is_planned_is_refused(bench):
    write(bench.root / ".claude/skills/a/SKILL.md")
    with closing(mounts.Mounts()) as planned:
        folder = Folder(str(bench.root), (), (str(bench.root / ".claude/skills"),))
        layout.add_project(planned, folder, ProjectSettings())
        (bench.root / ".claude").rename(bench.base / "elsewhere")
        (bench.root / ".claude").symlink_to(bench.base / "elsewhere")
        with pytest.raises(OSError, match="replaced by a symlink"):
            planned.arguments()


async def test_projects_that_cannot_be_confined_are_refused(bench):
    for number in range(mounts.MAX_MOUNTS // 3):
        write(bench.root / f"{number}/.git/config")
    assert "too many repositories" in await bench.refusal("true")
    bench.root = "/usr"
    assert "contains the system's programs" in await bench.refusal("true")


async def test_a_bwrap_outside_the_system_folders_is_never_run(bench, monkeypatch):
    write(bench.root / "bin/bwrap", f"#!/bin/sh\n: >{bench.base}/ran").chmod(0o755)
    monkeypatch.chdir(bench.root)
    monkeypatch.setenv("PATH", f"{bench.root}/bin:bin:{os.environ['PATH']}")
    assert await bench.run("echo confined") == "confined\n"
    assert not (bench.base / "ran").exists()


async def test_without_a_sandbox_there_is_no_tool_until_a_later_probe_finds_one(bench, monkeypatch):
    await bench.run("true")
    waiting, asked = bench.shell(), bench.shell()
    with monkeypatch.context() as broken:
        broken.setenv("PATH", str(bench.base))
        assert not await waiting.probe()
        assert not await asked.probe() and "apt install bubblewrap" in asked.error
        broken.setattr(shell, "REPROBE_SECONDS", 0)
        assert not await (due := bench.shell()).probe()
    assert not await waiting.probe()
    assert await asked.probe(force=True) and asked.error is None
    assert (await due.tool(ProjectSettings())).name == "bash_run"


@pytest.mark.parametrize(
    ("said", "advice"),
    [
        ("setting up uid map: Permission denied", "AppArmor"),
        ("loopback: Failed RTM_NEWADDR", "AppArmor"),
        ("Unknown option --disable-userns", "build bubblewrap 0.10"),
    ],
)
async def test_a_bwrap_that_fails_is_quoted_with_the_fix(bench, monkeypatch, said, advice):
    write(bench.base / "bin/bwrap", f"#!/bin/sh\necho 'bwrap: {said}' >&2; exit 1").chmod(0o755)
    monkeypatch.setattr(sandbox, "SYSTEM_BIN", (str(bench.base / "bin"),))
    monkeypatch.setenv("PATH", str(bench.base / "bin"))
    assert not await (broken := bench.shell()).probe()
    assert said in broken.error and advice in broken.error
    bench.settings["bashSandbox"] = "off"
    assert await (off := bench.shell()).probe(force=True) and off.error is None


@pytest.mark.parametrize("path", ["/", "/proc", "/dev"])
async def test_a_read_path_that_would_undo_the_sandbox_withholds_the_tool(bench, path):
    bench.settings["bashReadPaths"] = [path]
    assert not await (withheld := bench.shell()).probe()
    assert "bashReadPaths" in withheld.error


async def test_the_users_entry_names_the_sandboxs_home(bench):
    assert await bench.run("getent passwd $(id -u) | cut -d: -f6") == "/tmp\n"


@pytest.mark.skipif(not os.path.exists("/etc/maven/m2.conf"), reason="Debian's Maven is not installed")
async def test_debians_maven_runs(bench):
    names = "<groupId>a</groupId><artifactId>a</artifactId><version>1</version>"
    write(bench.root / "pom.xml", f"<project><modelVersion>4.0.0</modelVersion>{names}</project>")
    assert "BUILD SUCCESS" in await bench.run("mvn -o validate")


async def test_a_secret_in_a_read_path_is_masked(bench):
    bench.settings["bashReadPaths"] = [str(write(bench.base / "lib/deep/.env", "hush").parents[1])]
    assert "Permission denied" in await bench.refusal(f"cat {bench.base}/lib/deep/.env")
