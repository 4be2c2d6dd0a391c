"""Every request is counted once, everywhere. Each scripted reply is 10 tokens in and 5 out."""

import pytest

from tests.support.proxy import Hold, call, chunk, error, on_every_api, say, stream

PRICES = {"scripted": {"input": 1000, "cachedInput": 100, "output": 2000}}


def broken(*parts):
    return lambda exchange: exchange.stream(exchange.writer.write(parts))


def counts(wisp, outcome):
    """The tokens by the outcome, by the ledger and by the token's quota."""
    [row], [token] = wisp.get("/v1/usage")["usage"], wisp.get("/v1/tokens")["tokens"]
    return {outcome["usage"]["totalTokens"], row["totalTokens"], token["tokensToday"]}


@on_every_api
@pytest.mark.parametrize("part", ["word " * 600, ("fs_list", {"path": "a" * 3000})], ids=["text", "call"])
def test_a_stream_that_breaks_is_counted_by_estimate(wisp, proxy, part):
    proxy.script(broken(part), "ok")
    outcome = wisp.holder("ci", "run").run()
    assert outcome["usage"]["estimated"]
    assert outcome["usage"]["outputTokens"] > 1000
    assert len(counts(wisp, outcome)) == 1


def test_a_request_that_is_turned_away_costs_nothing(wisp, proxy):
    proxy.script(error(503), error(429), "ok")
    outcome = wisp.holder("ci", "run").run()
    assert counts(wisp, outcome) == {15}
    assert "estimated" not in outcome["usage"]


def test_retries_do_not_escape_a_limit(wisp, proxy):
    proxy.default = broken("word " * 600)
    assert wisp.run(limits={"maxTotalTokens": 1000})["failure"]["reason"] == "budget_exceeded"
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("ending", ["cancel", "kill"])
def test_the_counts_agree_after_a_cancel_or_a_kill(wisp, proxy, ending):
    proxy.script(call("fs_list"), broken("word " * 600), hold := Hold(first="word"))
    run = wisp.holder("ci", "run").run(wait=False)["runId"]
    hold.wait()
    wisp.rule("fs_write")  # any commit takes the token's count to the disk
    if ending == "kill":
        wisp.kill()
        wisp.start()
    else:
        wisp.post(f"/v1/runs/{run}/cancel")
    [tokens] = counts(wisp, wisp.outcome(run))
    assert tokens > 1000


def test_a_price_gives_a_cost_unless_the_provider_states_one(start, proxy):
    def costing(**more):
        usage = {
            "prompt_tokens": 100,
            "completion_tokens": 20,
            "prompt_tokens_details": {"cached_tokens": 60},
        }
        return stream(chunk({"content": "ok"}), chunk(finish="stop") | {"usage": usage | more}, "[DONE]")

    wisp = start(modelPrices=PRICES)
    proxy.script(costing(), costing(cost=0.5), costing())
    costs = [wisp.run(modelPreference=name)["usage"].get("cost") for name in (None, None, "other")]
    assert costs == [0.086, 0.5, None]
    [row] = wisp.get("/v1/usage")["usage"]
    assert (row["cost"], row["unpricedRuns"]) == (0.586, 1)
    assert "leaves out 1 of the Runs" in wisp.cli("usage").stderr


def test_max_cost_stops_a_run_across_a_park_and_a_restart(start, proxy):
    wisp = start(modelPrices=PRICES, confirmationModes=["interactive"])
    proxy.script(call("fs_write", path="a", content=""))
    proxy.default = call("fs_list")
    parked = wisp.run(confirmationMode="interactive", limits={"maxCost": 0.05})
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    outcome = wisp.restart().post(path, {"decision": "approve"})
    assert "maxCost is 0.05" in outcome["failure"]["message"]
    assert outcome["usage"]["cost"] == 0.06


def test_max_cost_is_refused_for_a_model_with_no_price(wisp, proxy):
    done = wisp.cli("run", "go", "--max-cost", "0.5")
    assert "modelPrices" in done.stderr
    assert not proxy.requests


def test_a_cut_answer_has_a_warning_and_is_no_success(wisp, proxy):
    proxy.script(say("Half", finish="length"))
    done = wisp.cli("run", "go")
    assert (done.returncode, done.stdout) == (1, "Half\n")
    assert "the answer is not whole" in done.stderr


def test_an_earlier_remark_is_no_part_of_a_submitted_answer(wisp, proxy):
    proxy.script(say("Let me look.", ("fs_list", {})), call("submit_output", a=1))
    output = wisp.run(outputSchema={"type": "object"})["output"]
    assert (output["text"], output["structured"]) == ("", {"a": 1})
