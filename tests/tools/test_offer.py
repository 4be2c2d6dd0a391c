import pytest

from wisp.tools.offer import MAX_TOOLS, make_offer
from wisp.tools.tool import Tool

SEARCH = ["tool_search", "tool_call"]


def tools(connector, number, words=1):
    return [
        Tool(f"{connector}_{n}", "word " * words, {"properties": {}}, None, connector=connector)
        for n in range(number)
    ]


def names(offer):
    return [tool.name for tool in offer]


def test_connectors_may_fill_a_tenth_of_the_window():
    own, remote = tools(None, 1), tools("wordy", 5, words=200)
    size = sum(tool.size for tool in remote)
    assert make_offer(own + remote, 10 * size) == own + remote
    assert names(make_offer(own + remote, 10 * size - 1)) == ["None_0", *SEARCH]


def test_connectors_are_left_to_search_when_the_other_tools_fill_half_of_the_window():
    offer = make_offer(tools(None, 1, words=10_000) + tools("wordy", 5, words=200), 100_000)
    assert names(offer) == ["None_0", *SEARCH]


@pytest.mark.parametrize(("number", "offered"), [(MAX_TOOLS - 8, MAX_TOOLS), (MAX_TOOLS - 7, 10)])
def test_no_more_tools_are_offered_than_providers_take(number, offered):
    assert len(make_offer(tools(None, 8) + tools("many", number), 10**7)) == offered


def test_built_in_tools_and_a_tiny_connector_are_offered_however_little_room_there_is():
    assert names(make_offer(tools(None, 2) + tools("tiny", 1), 0)) == ["None_0", "None_1", "tiny_0"]
