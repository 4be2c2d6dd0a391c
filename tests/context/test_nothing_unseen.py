"""The model has its chance to note what it needs from each result, and is told when it has missed a part."""

import json
import re
from itertools import pairwise

import pytest

from tests.support.folders import plant
from tests.support.proxy import call, calls, on_every_api, say

FILLER = "The committee met again and put the matter off until its next meeting.\n"
REMINDER = "write down what you still need"


def document(number, lines=150):
    return f"{FILLER * (lines // 2)}FACT-{number}-END\n{FILLER * (lines // 2)}"


def facts(text):
    return {int(number) for number in re.findall(r"FACT-(\d+)-END", text)}


def written(found):
    return " ".join(f"FACT-{number}-END" for number in sorted(found))


def is_summary(request):
    return "tools" not in request


class Reader:
    """A model that knows only what each request holds, and takes notes only while one tells it to.

    It takes no order from a result, so the system prompt must have told it to heed the reminder.
    """

    def __init__(self, count, at_once):
        self.count, self.at_once = count, at_once

    def __call__(self, exchange):
        sent = json.dumps(exchange.body["messages"])
        known = facts(sent)
        unread = [number for number in range(self.count) if number not in known]
        if is_summary(exchange.body) or not unread:
            exchange.play(written(known) or "Nothing yet.")
            return
        if "make fewer calls at once" in sent:
            self.at_once //= 2
        reads = [("fs_read", {"path": str(number)}) for number in unread[: self.at_once]]
        is_told = REMINDER in sent and "context is filling up" in exchange.body["messages"][0]["content"]
        exchange.play(calls(*reads, text=written(known) if is_told else None))


@pytest.fixture
def report(start, proxy, project):
    def report(at_once, count=40):
        plant(project, {str(number): document(number) for number in range(count)})
        proxy.window, proxy.default = 32_000, Reader(count, at_once)
        return start(contextWindowTokens=32_000).run("Report the fact in each document.")

    return report


@pytest.mark.parametrize(
    ("api", "at_once"), [("chat", 1), ("chat", 3), ("chat", 5), ("responses", 2), ("messages", 4)]
)
def test_forty_documents_are_each_read_once_and_no_fact_is_lost(report, proxy, at_once):
    outcome = report(at_once)
    assert facts(outcome["output"]["text"]) == set(range(40))
    assert len(outcome["toolCalls"]) == 40
    assert not outcome.get("warnings")
    assert proxy.overflows == 0


def test_results_that_are_cut_unseen_say_how_to_read_the_rest_and_the_run_warns(report):
    outcome = report(at_once=10, count=10)
    assert facts(outcome["output"]["text"]) == set(range(10))
    assert outcome["warnings"] == [{"code": "context_cut", "name": "fs_read"}]


def test_a_reminder_stays_in_its_place_so_each_request_begins_with_the_one_before(report, proxy):
    report(at_once=1, count=6)
    assert json.dumps(proxy.messages).count(REMINDER) > 1
    for before, after in pairwise(request["messages"] for request in proxy.requests):
        assert after[: len(before)] == before


def test_a_result_that_no_reminder_followed_reaches_the_summariser_whole(start, proxy, project):
    plant(project, {"first": document(1, 400), "second": document(2, 680)})
    proxy.script(call("fs_read", path="first"), call("fs_read", path="second"))
    start(contextWindowTokens=32_000).run()
    (asked,) = filter(is_summary, proxy.requests)
    assert REMINDER not in json.dumps(proxy.requests[1])
    assert asked["messages"][1]["content"].count(FILLER.strip()) == 400
    assert re.search(r"(?m)^\[tool\] fs_read .*first.* gave .*FACT-1-END", asked["messages"][1]["content"])


def test_the_summariser_reads_results_that_were_cut_short_long_before(start, proxy, project):
    plant(project, {str(number): document(number, 60) for number in range(60)})
    steps = iter([*(call("fs_read", path=str(number)) for number in range(60)), "Done."])
    reader = Reader(60, 1)
    proxy.default = lambda exchange: exchange.play(reader if is_summary(exchange.body) else next(steps))
    outcome = start(contextWindowTokens=12_000).run()
    summarised = facts(proxy.messages[1]["content"])
    assert len(summarised) > 20
    assert summarised == set(range(len(summarised)))
    assert not outcome.get("warnings")


def fill(wisp, proxy, session):
    """Gives the outcome of the first Run that asks for a summary."""
    for number in range(20):
        outcome = wisp.run(f"turn {number}: " + "word " * 200, session)
        if any(map(is_summary, proxy.requests)):
            return outcome
    pytest.fail("nothing was summarised")


@on_every_api
def test_a_summary_that_was_cut_off_is_asked_for_again_in_fewer_words(start, proxy):
    summaries = iter([say("It stops in mid-wo", finish="length"), "A whole one."])
    proxy.default = lambda exchange: exchange.play(next(summaries) if is_summary(exchange.body) else "ok")
    wisp = start(contextWindowTokens=4000)
    assert not fill(wisp, proxy, wisp.session()).get("warnings")
    first, second = map(int, re.findall(r"at most (\d+) words", json.dumps(proxy.requests)))
    assert second < first
    assert "A whole one." in proxy.messages[1]["content"]


def test_a_summary_that_is_always_cut_off_is_never_used_and_a_later_run_makes_a_whole_one(start, proxy):
    summary = say("It stops in mid-wo", finish="length")
    proxy.default = lambda exchange: exchange.play(summary if is_summary(exchange.body) else "ok")
    wisp = start(contextWindowTokens=4000)
    session = wisp.session()
    assert fill(wisp, proxy, session)["warnings"] == [{"code": "context_cut", "name": "history"}]
    summary = "A whole one."
    wisp.restart().run("more", session)
    assert "mid-wo" not in json.dumps(proxy.requests)
    assert "A whole one." in proxy.messages[1]["content"]
