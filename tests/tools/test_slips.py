"""Slips are mended, and a model that loops or nears a ceiling is told."""

import pytest

from tests.support.proxy import call, calls, on_every_api
from wisp.tools.slips import mend
from wisp.tools.tool import Tool


def verdicts(outcome):
    return [(made["name"], made["ok"]) for made in outcome["toolCalls"]]


@on_every_api
def test_a_decorated_name_is_mended_before_the_rules_see_it(wisp, proxy, project):
    (project / "a").write_text("one\ntwo\n")
    names = [
        "fs_read<|channel|>commentary",
        "functions.fs_read",
        "default_api:fs_read",
        "functions.fs_read:0",
    ]
    proxy.script(
        calls(*((name, {"path": "a", "offset": "2", "description": "why"}) for name in names)),
        calls(
            ("functions.fs_write", {"path": "b", "content": ""}),
            ("functions.nothing", {}),
            ("my_fs_read", {}),
        ),
    )
    assert verdicts(wisp.run()) == [*[("fs_read", True)] * 4, ("fs_write", False), *[("unknown", False)] * 2]
    assert "two" in proxy.results[0] and "one" not in proxy.results[0] and "Rules" in proxy.results[4]


def test_an_unknown_argument_that_may_matter_is_still_refused(wisp, proxy, project):
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="a", content="b", append=True))
    assert verdicts(wisp.run()) == [("fs_write", False)] and not (project / "a").exists()


@pytest.mark.parametrize(
    ("schema", "given", "mended"),
    [
        ({"type": "integer"}, "2", 2),
        ({"type": "number"}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a"]', ["a"]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "2", 2),
        ({"type": "string"}, "2", "2"),
        ({"type": ["integer", "string"]}, "2", "2"),
        ({"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/a"}]}, "2", "2"),
        ({}, "2", "2"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "a, b", "a, b"),
    ],
)
def test_a_string_becomes_the_declared_type_only_if_it_holds_one(schema, given, mended):
    tool = Tool("t", "", {"properties": {"a": schema}}, None, checks_arguments=True)
    assert repr(mend(tool, {"a": given, "description": None})) == repr({"a": mended, "description": None})


def test_a_repeated_result_is_noticed_and_polling_that_sees_change_is_not(wisp, proxy, project):
    def poll(text):
        return lambda exchange: (project / "a").write_text(text) and exchange.play(call("fs_read", path="a"))

    proxy.script(*map(poll, "12333344"))
    wisp.run()
    assert [index for index, result in enumerate(proxy.results) if "same result" in result] == [4, 5]


def test_three_different_tools_that_do_not_exist_are_no_repeat(wisp, proxy):
    proxy.script(*map(call, ["bash", "shell", "run", "run", "run"]))
    wisp.run()
    assert [index for index, result in enumerate(proxy.results) if "same result" in result] == [4]


@pytest.mark.parametrize("ceiling", ["toolCallLimit", "graphRecursionLimit"])
def test_a_model_that_nears_a_ceiling_is_told_how_much_is_left(start, proxy, ceiling):
    proxy.script(*(call("fs_glob", pattern=str(number)) for number in range(5)))
    assert start(**{ceiling: 6}).run()["status"] == "completed"
    told = [result.partition("you have ")[2][:1] for result in proxy.results]
    assert told == ["", "", "", "2", "1"]


def test_a_listing_points_out_a_space_that_is_none(wisp, proxy, project):
    (project / "at 9\u202fAM.png").touch()
    proxy.script(call("fs_list"))
    wisp.run()
    assert "U+202F" in proxy.results[0]
