"""Chooses the tools that the model is told of. No I/O.

Without a limit, one server with huge schemas would fail every Run of its Project.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wisp.records.model import ToolSpec
from wisp.records.rules import Decision

MAX_TOOLS = 128  # OpenAI refuses a request with more


class Offer(NamedTuple):
    tools: Sequence[ToolSpec]
    omitted: list[str]  # the Connectors that had tools left out


def make_offer(decisions: Mapping[ToolSpec, Decision], max_chars: int) -> Offer:
    """Every tool that is not denied, as far as there is room.

    Built-in tools always fit. Of the rest, allowed ones come first, and then those of the Connectors that
    take the least room.
    """
    tools = [tool for tool, decision in decisions.items() if decision is not Decision.DENY]
    remote = [tool for tool in tools if tool.connector]
    sizes = Counter[str | None]()
    for tool in tools:
        sizes[tool.connector] += tool.size
    room, places = max_chars - sizes[None], MAX_TOOLS - len(tools) + len(remote)
    omitted = set()
    for tool in sorted(remote, key=lambda t: (decisions[t] is not Decision.ALLOW, sizes[t.connector])):
        if places and tool.size <= room:
            room, places = room - tool.size, places - 1
        else:
            omitted.add(tool)
    return Offer([t for t in tools if t not in omitted], sorted({str(t.connector) for t in omitted}))
