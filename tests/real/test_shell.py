"""What `bash_run` does with and without its sandbox."""

import os
import re
import tracemalloc

import anyio
import pytest

from tests.support.shell import Bench, write
from tests.support.sleepers import Sleepers
from wisp.records.rules import ProjectSettings
from wisp.tools.shell import capture, network
from wisp.tools.shell.command import MAX_COMMAND_BYTES

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["required", "off"])
def bench(request, tmp_path):
    bench = Bench(tmp_path)
    bench.settings["bashSandbox"] = request.param
    return bench


async def test_a_command_runs_in_the_project_and_both_streams_come_in_order(bench):
    assert await bench.run("pwd; echo 2 >&2; echo 'é😀' | tee made") == f"{bench.root}\n2\né😀\n"
    assert (bench.root / "made").read_text() == "é😀\n"


async def test_a_failure_carries_the_output_and_the_status(bench):
    assert await bench.refusal("printf oops; exit 3") == "oops\n[exit status 3]"
    assert await bench.refusal("kill -9 $$") == "[exit status 137]"
    assert "syntax error" in await bench.refusal("if")
    assert "command not found" in await bench.refusal("--help")


async def test_there_is_no_stdin_and_bytes_that_are_not_text_are_replaced(bench):
    assert await bench.run("cat") == "[no output]"
    assert await bench.run(r"printf 'a\xffb\xe2'") == r"a\xffb\xe2"


async def test_the_environment_holds_nothing_of_the_runtimes(bench, monkeypatch):
    monkeypatch.setenv("WISP_API_KEY", "hush")
    monkeypatch.setenv("TZ", "UTC")
    names = {line.partition("=")[0] for line in (await bench.run("env")).splitlines()}
    names -= {"GIT_CONFIG_SYSTEM", "PWD", "SHLVL", "_", *network.environment(ProjectSettings())}
    assert names == {"PATH", "HOME", "LANG", "TERM", "TZ", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"}
    bench.settings["timezone"] = "Asia/Tokyo"
    assert await bench.run("date +%z") == "+0900\n"


async def test_the_projects_path_entries_come_first(bench):
    write(bench.root / "bin/ls", "#!/bin/sh\necho mine").chmod(0o755)
    bench.own["bash_path"] = (str(bench.root / "bin"),)
    assert await bench.run("ls") == "mine\n"


async def test_a_read_only_project_is_not_changed(bench):
    bench.own["bash_read_only"] = True
    said = await bench.refusal("touch made")
    assert ("bashSandbox is off" if bench.settings["bashSandbox"] == "off" else "Read-only") in said
    assert not (bench.root / "made").exists()


async def test_a_call_that_changes_instructions_succeeds_and_says_who_must_trust_them(bench):
    write(bench.root / "AGENTS.md")
    async with bench.one_run():
        said = await bench.run("echo new >AGENTS.md")
        assert said.count("\n") == 0 and f"`wisp projects trust {bench.root} --home {bench.home}`" in said
        assert await bench.run("true") == "[no output]"
        assert "AGENTS.md" in await bench.run("echo newer >AGENTS.md")
        assert await bench.run("printf original >AGENTS.md") == "[no output]"
        assert "SKILL.md" in await bench.run("mkdir -p .claude/skills/a; touch .claude/skills/a/SKILL.md")


async def test_output_that_is_cut_is_kept_in_the_file_that_the_cut_names(bench, monkeypatch):
    bench.settings["maxToolResultChars"] = 1000
    async with bench.one_run():
        said = await bench.refusal("seq 5000; exit 1")
        assert len(f"Error: {said}") <= 1000 and said.endswith("5000\n\n[exit status 1]")
        file = re.search(r"The whole output is in (\S+):", said)[1]
        await bench.run(f"seq 5000 | cmp - {file} && ln -sf {write(bench.base / 'outside')} {file}")
        assert await bench.refusal("seq 5000; exit 1") == said
        assert (bench.base / "outside").read_text() == "original"
        monkeypatch.setattr(capture, "MAX_SAVED_BYTES", 2**20)
        file = re.search(r"Its first 1 MiB are in (\S+):", await bench.run("seq 500000"))[1]
        assert await bench.run(f"wc -c <{file}") == f"{2**20}\n"
    assert not os.listdir(bench.home)


async def test_a_command_is_not_among_the_arguments_that_other_users_can_read(bench):
    listed = await bench.run("tr '\\0' ' ' </proc/$$/cmdline; cat /proc/$PPID/cmdline # private words")
    assert "bash" in listed and "private words" not in listed


async def test_long_commands_run_and_unusable_ones_are_refused(bench):
    assert await bench.run(f"wc -c <<'END'\n{'é' * 100_000}\nEND") == "200001\n"
    assert "empty" in await bench.refusal(" \n")
    assert "NUL" in await bench.refusal("touch made\0rest")
    assert "at most" in await bench.refusal("touch made #" + "x" * MAX_COMMAND_BYTES)
    assert not (bench.root / "made").exists()


@pytest.mark.parametrize("ending", ["exit", "cancel"])
async def test_nothing_survives_a_call(bench, ending):
    sleepers = Sleepers()
    with anyio.fail_after(20):
        async with anyio.create_task_group() as calls:
            calls.start_soon(bench.run, f"{sleepers.three}; until [ -e go ]; do sleep 0.01; done")
            await anyio.to_thread.run_sync(sleepers.wait_for, 3)
            if ending == "exit":
                (bench.root / "go").touch()
            else:
                calls.cancel_scope.cancel()
    assert not sleepers.alive()


async def test_a_timeout_keeps_the_output_and_ends_the_tree(bench):
    sleepers = Sleepers()
    said = await bench.refusal(f"printf begun; {sleepers.three}; wait", timeoutMs=1500)
    assert said == "begun\n[timed out after 1500 ms]"
    assert not sleepers.alive()
    bench.settings["bashTimeoutMs"] = 50
    assert await bench.refusal(f"exec >&- 2>&-; {sleepers.one}") == "[timed out after 50 ms]"


async def test_a_flood_keeps_its_ends_in_bounded_memory(bench):
    bench.settings["maxToolResultChars"] = 1000
    tracemalloc.start()
    try:
        text = await bench.run("echo first; yes | head -c 50000000; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text.startswith("first\ny\n") and text.endswith("y\nlast\n") and len(text) <= 1000
    assert peak < 5_000_000
    assert (await bench.refusal("yes", timeoutMs=300)).endswith("[timed out after 300 ms]")


async def test_a_project_that_is_gone_is_a_clear_error(bench):
    bench.root.rmdir()
    assert "could not be started" in await bench.refusal("true")
