import pytest

from wisp.concurrency import tasks


def test_a_backoff_doubles_up_to_its_limit_however_many_failures_there_are():
    assert [tasks.backoff(failures, 1, 5) for failures in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]


@pytest.mark.anyio
async def test_a_supervised_job_is_started_again_until_it_returns(monkeypatch):
    waits, results = [], [None, ValueError("private"), OSError()]
    monkeypatch.setattr(tasks, "backoff", lambda failures: waits.append(failures) or 0)

    async def job():
        if error := results.pop():
            raise error

    await tasks.supervise("job", job)
    assert (results, waits) == ([], [1, 2])
