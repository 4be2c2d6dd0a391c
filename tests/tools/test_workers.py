"""The processes behind `fs_grep` and schemas, and the quick test that comes before a pattern."""

import os
import random
import re
import signal
import warnings

import anyio
import pytest

from tests.support.hub import children
from tests.support.proxy import call
from tests.support.runtime import eventually
from wisp.concurrency import workers
from wisp.tools.files.prefilter import prefilter

# It answers with its pid and the jobs that it has had. A number is the processor time that a job uses.
PROGRAM = """
import os, time
from wisp.system import limits, worker

def work(job):
    limits.limit_cpu(0.3 if isinstance(job, float) else 600)
    jobs.append(job)
    worker.answer([os.getpid(), jobs])
    until = time.process_time() + (job if isinstance(job, float) else 0)
    while job == "for ever" or time.process_time() < until:
        time.sleep(0.01 if job == "for ever" else 0)

jobs = []
worker.serve(work, 2**30)
"""


@pytest.fixture
async def pool(monkeypatch):
    python = workers.process.python("")
    monkeypatch.setattr(workers.process, "python", lambda _: [*python[: python.index("-c") + 1], start])
    start = f"import sys; sys.path.insert(0, {python[-2]!r})\n{PROGRAM}"
    monkeypatch.setattr(workers, "_idle", [])
    yield
    for worker in workers._idle:
        await worker.end()


async def ask(owner, job, on_answer=None):
    """The worker's pid and its jobs so far, or None if it died."""
    answers = []
    async with workers.borrow("program", owner) as worker:
        return answers[0] if await worker.run(job, on_answer or answers.append) else None


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


@pytest.mark.anyio
async def test_a_worker_serves_its_owner_again_and_nobody_else(pool):
    pid, _ = await ask("first", "a")
    assert (await ask("second", "b"))[1] == ["b"]
    assert await ask("first", "c") == [pid, ["a", "c"]]


@pytest.mark.anyio
async def test_endless_jobs_hold_up_only_their_owner_and_a_cancel_kills_them(pool, monkeypatch):
    monkeypatch.setattr(workers, "WORKERS_PER_OWNER", 1)
    begun, first = [], anyio.Event()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(
                    ask, "first", "for ever", lambda answer: (begun.append(answer[0]), first.set())
                )
            await first.wait()
            assert await ask("second", "b")
            tasks.cancel_scope.cancel()
        assert [*map(is_alive, begun)] == [False]
        assert (await ask("first", "a"))[1] == ["a"]


@pytest.mark.anyio
async def test_each_job_has_its_own_allowance_of_processor_time(pool):
    for _ in range(3):
        assert await ask("first", 0.15)
    assert await ask("first", 5.0) is None
    assert (await ask("first", "a"))[1] == ["a"]


@pytest.mark.anyio
async def test_a_worker_that_died_while_idle_costs_no_job(pool):
    os.kill((await ask("first", "a"))[0], signal.SIGKILL)
    await workers._idle[0].child.wait()
    assert (await ask("first", "b"))[1] == ["b"]


@pytest.mark.anyio
async def test_idle_workers_are_few_and_go_in_time(pool, monkeypatch):
    monkeypatch.setattr(workers, "MAX_IDLE", 1)
    pids = [(await ask(owner, "a"))[0] for owner in ("first", "second")]
    assert [*map(is_alive, pids)] == [False, True]
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.05)
    child = workers._idle[0].child
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(workers.end_idle)
            await child.wait()
            tasks.cancel_scope.cancel()
    assert not is_alive(pids[1])


def test_each_caller_has_its_own_workers_and_none_outlives_the_runtime(wisp, proxy, project):
    token = wisp.holder("ci", "run")
    for number, caller in enumerate([wisp, token, wisp, token]):
        (project / "notes").write_text(f"version {number}")
        proxy.script(call("fs_grep", pattern="version"), call("submit_output", number=number))
        assert caller.run(outputSchema={"type": "object"})["output"]["structured"] == {"number": number}
        assert f"notes:1:version {number}" in proxy.results[0]
    found = [children(wisp.process.pid, module) for module in ("files.grep", "output.validator")]
    assert [*map(len, found)] == [2, 2]
    wisp.kill()
    eventually(lambda: not any(folder.exists() for folders in found for folder in folders))


@pytest.mark.parametrize(
    ("pattern", "kept", "ruled_out"),
    [
        (r"\w+Zebra\(", "Zebra(", "a Zebra"),
        (r"^\s*(def|class) \w", "class", "a b c"),
        ("cat|dog", "a dog", "a cow"),
        ("(?i)ToDo", "tOdO", "to do"),
    ],
)
def test_text_without_what_a_pattern_needs_is_ruled_out(pattern, kept, ruled_out):
    assert [*map(prefilter(re.compile(pattern)), (kept, ruled_out))] == [True, False]


def test_no_text_that_holds_a_match_is_ruled_out():
    rng, matched = random.Random(1), 0
    letters = "aAbksi \u212a\u017f\u0130\u0131"
    pieces = [*letters, "ab", *"|||?*+.^$", "{0}", "{2}", "[ab]", r"\x61", r"\b", r"\1", "(?#a)", "#"]
    groups = ["(", "(?:", "(?i:", "(?-i:", "(?x:", "(?=", "(?!", "(?>", "(?(1)"]

    def pattern(depth):
        parts = rng.choices([*pieces, *groups * (depth < 2)], k=rng.randrange(5))
        return "".join(f"{part}{pattern(depth + 1)})" if part in groups else part for part in parts)

    for _ in range(6000):
        try:
            with warnings.catch_warnings(action="ignore"):
                compiled = re.compile(rng.choice(["", "", "(?i)", "(?x)", "(?ia)"]) + pattern(0))
        except re.error:
            continue
        may_match = prefilter(compiled)
        for text in ("".join(rng.choices(letters, k=rng.randrange(5))) for _ in range(20)):
            if compiled.search(text):
                matched += 1
                assert may_match(text), (compiled, text)
    assert matched > 10_000
