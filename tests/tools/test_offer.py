from wisp.records.rules import Decision
from wisp.tools.offer import MAX_TOOLS, make_offer
from wisp.tools.tool import Tool


def tools(connector, number, words=1, decision=Decision.ASK):
    return {
        Tool(
            f"{connector}_{decision}_{n}", "word " * words, {"type": "object"}, None, connector=connector
        ): decision
        for n in range(number)
    }


def names(offer):
    return [tool.name for tool in offer.tools]


def test_a_wordy_connector_crowds_out_neither_a_modest_one_nor_its_own_allowed_tool():
    wordy = tools("wordy", 50, words=200) | tools("wordy", 1, words=200, decision=Decision.ALLOW)
    offer = make_offer(tools(None, 1) | wordy | tools("modest", 2), 2000)
    assert names(offer) == ["None_ask_0", "wordy_allow_0", "modest_ask_0", "modest_ask_1"]
    assert offer.omitted == ["wordy"]


def test_no_more_tools_are_offered_than_providers_take_and_denied_ones_take_no_room():
    assert len(names(make_offer(tools(None, 8) | tools("many", 500), 10**6))) == MAX_TOOLS
    offer = make_offer(tools("many", 500, decision=Decision.DENY) | tools("many", 3), 10**6)
    assert (len(names(offer)), offer.omitted) == (3, [])


def test_built_in_tools_are_offered_however_little_room_there_is():
    assert names(make_offer(tools(None, 2) | tools("other", 1), 0)) == ["None_ask_0", "None_ask_1"]
