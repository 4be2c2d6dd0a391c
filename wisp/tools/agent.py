"""`agent_run`, which hands a task to a child Run. `runs/children.py` carries the call out."""

from collections.abc import Sequence

from wisp.failures import Refusal, ToolError
from wisp.records.calls import Handover, WaitReason
from wisp.records.clock import new_id
from wisp.records.runs import Options
from wisp.text.jsontext import Json, dumps
from wisp.tools.offer import SEARCH_TOOLS
from wisp.tools.output.bounded import is_bounded
from wisp.tools.output.checker import parameters_for
from wisp.tools.tool import Tool, Workspace, parameters

_DESCRIPTION = (
    "Give a sub-agent a task that would fill your context, and get its answer. It sees only `task`."
    " Calls in one step run side by side."
)
_PARAMETERS = parameters(
    {"task": {"type": "string", "minLength": 1}},
    tools={"type": "array", "items": {"type": "string"}},
    outputSchema={
        "type": "object",
        "description": (
            "With only booleans, enums, ranged integers and additionalProperties false, it only reads, and"
            " untrusted text costs you no tools."
        ),
    },
)


async def _hand_over(workspace: Workspace, arguments: Json) -> Handover:
    others = workspace.tools_for_children
    if SEARCH_TOOLS & set(arguments.get("tools", ())):  # the model knows its Connectors' tools by these
        named = [name for name in arguments["tools"] if name not in SEARCH_TOOLS]
        arguments = arguments | {"tools": named + [tool.name for tool in others if tool.connector]}
    if unknown := set(arguments.get("tools", ())) - {tool.name for tool in others}:
        raise ToolError(f"not run. A sub-agent cannot have these tools: {', '.join(sorted(unknown))}")
    if "outputSchema" in arguments:
        try:
            await parameters_for(arguments["outputSchema"], workspace.caller_id)
        except Refusal as refusal:
            raise ToolError(f"not run. {refusal}") from None
    return Handover(new_id("run"), WaitReason.CHILD, dumps(arguments))


AGENT_RUN = Tool("agent_run", _DESCRIPTION, _PARAMETERS, _hand_over, hands_over=True, needs_allow=True)


def for_child(tools: Sequence[Tool], options: Options) -> list[Tool]:
    may_act, named = not is_bounded(options.output_schema), options.only_tools
    return [tool for tool in tools if (named is None or tool.name in named) and (may_act or not tool.acts)]
