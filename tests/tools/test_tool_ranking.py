import random

import pytest

from wisp.tools import search
from wisp.tools.tool import Tool


def tool(connector, name, description=""):
    return Tool(f"mcp__{connector}__{name}", description, {"properties": {}}, None, connector=connector)


TOOLS = [
    tool("post", "listInboxLabels", "Lists the labels."),
    tool("post", "send_email", "Delivers a letter to its recipients."),
    tool("post", "search", "Looks through letters. To send one, or to create an issue, use another tool."),
    tool("tracker", "create_issue_link", "Creates a link between two issues."),
    tool("tracker", "create_issue", "Creates an issue."),
    tool("tracker", "search", "Looks through what is open."),
    tool("tracker", "get-HTTPHeaders"),
]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("sending mail", "post__send_email"),
        ("make a new ticket", "tracker__create_issue"),
        ("link issues", "tracker__create_issue_link"),
        ("search the tracker", "tracker__search"),
        ("recipient", "post__send_email"),
        ("list_inbox_labels", "post__listInboxLabels"),
        ("http header", "tracker__get-HTTPHeaders"),
    ],
)
def test_the_best_match_comes_first(query, best):
    assert search.find(TOOLS, query).described[0].name == f"mcp__{best}"


def test_whole_names_find_those_tools_alone():
    assert search.find(TOOLS, "mcp__post__search, mcp__tracker__search") == ([TOOLS[2], TOOLS[5]], [], ())


@pytest.mark.parametrize("query", ["post", " Post ", "mcp__post__*"])
def test_a_connectors_name_lists_its_tools(query):
    assert search.find(TOOLS, query).listed == TOOLS[:3]


def test_the_best_match_is_described_however_large_and_then_no_other_is():
    large = [tool("big", f"report_{n}", "word " * 2000) for n in range(30)]
    found = search.find(large, "report")
    assert (found.described, found.runners_up) == (large[:1], large[1 : 1 + search.MAX_RUNNERS_UP])


def test_the_index_has_names_where_they_fit_and_stays_small_with_thousands_of_tools():
    many = [tool(f"shop{n % 10}", f"get_order_{n}") for n in range(5000)]
    index = search.index([*many, tool("clock", "now"), tool("clock", "zones")])
    assert index.startswith("clock: now, zones\nshop0 (500): order ")
    assert len(index) <= search.INDEX_CHARS


def test_any_query_gets_an_answer_that_names_no_tool_twice():
    rng = random.Random(1)
    pieces = ["", " ", "_", "*", "(", "\\", "mcp__", "post", "issue", "É", "检索", "\n", "mcp__post__search"]
    for _ in range(300):
        tools = rng.sample(TOOLS, rng.randrange(len(TOOLS)))
        found = search.find(tools, "".join(rng.choices(pieces, k=rng.randrange(6))))
        shown = [*found.described, *found.runners_up, *found.listed]
        assert len(shown) == len(set(shown))
        assert all(each.name in search.render(found) for each in shown)
