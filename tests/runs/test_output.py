"""A Run with an `outputSchema` completes only with a value that satisfies it."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.support.proxy import call, calls, error, on_every_api, say
from tests.support.runtime import in_background
from wisp.tools.output.validator import parameters, schema_faults, value_faults

SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer"},
        "note": {"enum": [None, "a"], "default": None},
        "none": {"const": None},
    },
    "required": ["count"],
    "additionalProperties": False,
}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
GOOD = {"count": 2, "note": None}
WRITE = "fs_write", {"path": "a", "content": "b"}


def submit(value):
    return "submit_output", value


@on_every_api
def test_the_model_is_told_what_is_wrong_and_only_the_good_value_is_kept(wisp, proxy):
    proxy.script(
        call("fs_list"), calls(submit({"count": "many", "none": 1})), "It is two.", calls(submit(GOOD))
    )
    outcome = wisp.run(outputSchema=SCHEMA)
    assert outcome["output"]["structured"] == GOOD and outcome["usage"]["totalTokens"] == 60
    assert "submit_output" in proxy.offered and "submit_output" in proxy.messages[0]["content"]
    assert "$.count: 'many' is not of type 'integer'" in proxy.results[1] and "$.none" in proxy.results[1]
    assert "not a JSON object" in proxy.messages[-1]["content"]
    assert [made["name"] for made in outcome["toolCalls"]] == ["fs_list"]
    assert [row["tool"] for row in wisp.get("/v1/audit")["entries"]] == ["fs_list"]

    later = wisp.run("And now?", outcome["sessionId"])
    assert "structured" not in later["output"] and "submit_output" not in json.dumps(proxy.bodies[-1])
    assert json.loads(proxy.messages[-2]["content"]) == GOOD


@pytest.mark.parametrize(
    "step", ['{"count": 2}', '```json\n{"count": 2}\n```\n', calls(submit({"count": "2"}))]
)
def test_a_last_answer_that_is_such_json_counts_and_a_quoted_number_is_mended(shared, step):
    wisp, proxy = shared
    proxy.script(step)
    assert wisp.run(outputSchema=SCHEMA)["output"]["structured"] == {"count": 2}


def test_three_misses_are_final_and_quote_nothing(shared):
    wisp, proxy = shared
    proxy.script(
        calls(submit({"count": "zanzibar"})), say(("submit_output", '{"count": '), finish="length"), "[2]"
    )
    session = wisp.session()
    outcome = wisp.run("go", session, outputSchema=SCHEMA, idempotencyKey="misses")
    assert (
        outcome["failure"]["reason"] == "output_schema_unsatisfied" and "structured" not in outcome["output"]
    )
    assert wisp.run("go", session, outputSchema=SCHEMA, idempotencyKey="misses") == outcome
    assert len(proxy.requests) == 3 and "zanzibar" not in json.dumps(outcome) + wisp.log
    assert wisp.run("go", session)["status"] == "completed"


@on_every_api
def test_a_value_beside_other_calls_counts_only_if_they_succeed(wisp, proxy):
    proxy.script(calls(submit(GOOD), WRITE), calls(submit({"count": 0})))
    assert wisp.run(outputSchema=SCHEMA)["output"]["structured"] == {"count": 0}
    assert "refused" in proxy.results[0]

    wisp.rule("fs_write")
    proxy.script(calls(submit(GOOD), WRITE))
    assert wisp.run(outputSchema=SCHEMA)["output"]["structured"] == GOOD
    assert len(proxy.requests) == 3 and (wisp.project / "a").exists()


def test_the_schema_holds_after_a_park_a_restart_and_a_failure(start, proxy):
    wisp = start(confirmationModes=["policy", "interactive"], llmMaxRetries=0)
    proxy.script(calls(WRITE), error(500), "{}", calls(submit(GOOD)))
    parked = wisp.run(outputSchema=SCHEMA, confirmationMode="interactive")
    path = f"/v1/runs/{parked['runId']}"
    wisp.restart().post(f"{path}/confirmations/{parked['confirmations'][0]['id']}", {"decision": "approve"})
    assert "submit_output" in proxy.offered
    assert wisp.post(f"{path}/retry")["output"]["structured"] == GOOD


def test_a_park_does_not_forgive_a_miss(start, proxy):
    wisp = start(confirmationModes=["policy", "interactive"])
    proxy.script("no", "no", calls(WRITE), "no", calls(submit(GOOD)))
    parked = wisp.run(outputSchema=SCHEMA, confirmationMode="interactive")
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    assert wisp.post(path, {"decision": "deny"})["failure"]["reason"] == "output_schema_unsatisfied"


def test_a_ref_to_a_place_that_moves_keeps_its_meaning():
    pair = {"type": "array", "items": [{"type": "number"}, {"$ref": "#/anyOf/0/properties/p/items/0"}]}
    reused = {"properties": {"q": {"$ref": "#/anyOf/0/properties/p"}}}
    offered = Draft202012Validator(
        parameters({"$schema": DRAFT_7, "anyOf": [{"properties": {"p": pair}}, reused]})
    )
    assert [offered.is_valid({name: [1, last]}) for name in "pq" for last in (2, "x")] == [True, False] * 2
    assert parameters({"type": "object"})["additionalProperties"] is True


def test_a_pattern_that_never_ends_costs_a_miss_and_holds_up_nobody(shared):
    wisp, proxy = shared
    proxy.script(calls(submit({"a": "a" * 50 + "!"})), "other", calls(submit({"a": "aa"})))
    slow = in_background(wisp.run, outputSchema={"properties": {"a": {"pattern": "^(a+)+$"}}})
    proxy.wait_for_requests(1)
    assert wisp.run()["output"]["text"] == "other"
    assert slow.result()["output"]["structured"] == {"a": "aa"} and "too much time" in proxy.results[0]


def test_a_bad_schema_starts_nothing_and_no_ref_is_fetched(shared):
    wisp, proxy = shared
    fetched, session = [], wisp.session()
    proxy.catalog_step = lambda exchange: fetched.append(exchange.path) or exchange.answer(200, {})
    try:
        hidden = {"$ref": "#/examples/0", "examples": [{"allOf": [{"$ref": f"{proxy.url}/schema"}]}]}
        for schema in (
            {"properties": {"a": {"$ref": f"{proxy.url}/schema"}}},
            hidden,
            {"title": "x" * 2**16},
            [],
        ):
            answer = wisp.request(
                "POST", f"/v1/sessions/{session}/runs", {"input": "go", "outputSchema": schema}
            )
            assert answer.status == 400 and answer.json["error"].startswith("outputSchema")
    finally:
        proxy.catalog_step = None
    assert "/v1/schema" not in fetched and not proxy.requests and not wisp.history(session)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "objekt"}, "$.type"),
        ({"properties": {"a": {"required": True}}}, "$.properties.a.required"),
        ({"type": "array"}, "must describe an object"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "string"}}}, "must describe an object"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "must describe an object"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "#/$defs/gone"),
        ({"properties": {"a": {"pattern": "^\\p{Emoji}+$"}}}, "\\p{Emoji}"),
        ({"patternProperties": {"(": {}}}, "pattern ("),
        ({"$schema": 7}, "$schema"),
        ({"enum": [1, 2]}, "must describe an object"),
        ({"properties": {"a": {"$ref": "#/required"}}, "required": ["a"]}, "#/required"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "#/properties/a"),
    ],
)
def test_a_schemas_fault_is_named(schema, cause):
    [fault] = schema_faults(schema)
    assert cause in fault


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"pattern": "^a$|^b$"}, "a", "a\n"),
        ({"pattern": r"^\d+[$]\$"}, "1$$", "٣$$"),
        ({"pattern": "^(?<year>1)(?<!0)$"}, "1", "2"),
        ({"pattern": r"^\p{L}+$"}, "Zoë山", "Zoë1"),
        ({"pattern": r"^[\p{Lu}\p{Number}\]$-]+\P{L}$"}, "É٣]$-!", "É٣é"),
        ({"pattern": r"^[^\p{L}]\u{1F600}[^]$"}, "1😀\n", "é😀\n"),
        ({"pattern": r"^(?<quote>['*])a\k<quote>$"}, "*a*", "*a'"),
        ({"uniqueItems": True}, [1, True, [1], [True], "1", {}, []], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"format": "date-time"}, "2026-01-31T09:00:00.123Z", "2026-01-31"),
        ({"format": "date-time"}, "2026-01-31T09:00:00+01:00", "2026-01-31T09:00:00"),
        ({"format": "email"}, "a@example.com", "not an email @"),
        ({"pattern": r"^\S+$"}, "é", "a\xa0b"),
        ({"format": "date"}, "2026-01-31", "31/01/2026"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123"),
        ({"$ref": "#"}, {"a": {"b": "x"}}, {"a": {"b": "x\n"}}),
    ],
)
def test_values_are_judged_as_the_program_that_reads_them_would(rule, good, bad):
    schema = {
        "$schema": DRAFT_7,
        "properties": {"a": rule, "b": {"pattern": "^x$"}},
    }
    assert (
        not schema_faults(schema)
        and not value_faults(schema, {"a": good})
        and value_faults(schema, {"a": bad})
    )


def test_thousands_of_unique_objects_are_checked_in_time(shared):
    wisp, proxy = shared
    value = {"rows": [{"id": number, "name": "same"} for number in range(3000)]}
    proxy.script(call("submit_output", **value))
    outcome = wisp.run(outputSchema={"properties": {"rows": {"uniqueItems": True}}})
    assert outcome["output"]["structured"] == value
