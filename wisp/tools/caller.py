"""The caller's own functions, as tools. Wisp checks a call, and hands it over to be carried out."""

from wisp.failures import ToolError
from wisp.records.calls import Handover, WaitReason
from wisp.records.clock import new_id
from wisp.records.rules import Decision, Rule
from wisp.records.runs import CALLER_PREFIX, CallerTool
from wisp.text.jsontext import Json, dumps
from wisp.text.sanitize import sanitize
from wisp.tools.output.checker import accepted_parameters, faults_of
from wisp.tools.tool import Rehearsal, Tool, Workspace


async def caller_tool(declared: CallerTool, caller_id: str) -> Tool:
    async def check(_: Workspace, arguments: Json, __: Rehearsal | None = None) -> None:
        if faults := await faults_of(declared.input_schema, arguments, caller_id):
            raise ToolError("\n".join(["not run. The arguments are invalid:", *faults]))

    async def hand_over(workspace: Workspace, arguments: Json) -> Handover:
        await check(workspace, arguments)
        return Handover(new_id("call"), WaitReason.CALLER, dumps(arguments))

    parameters = await accepted_parameters(declared.input_schema, caller_id, "a tool's inputSchema")
    name = CALLER_PREFIX + declared.name
    return Tool(
        name,
        sanitize(declared.description),
        parameters,
        hand_over,
        checks_arguments=True,
        hands_over=True,
        check=check,
        read_only=declared.read_only,
        sends=not declared.read_only,
        own_rule=Rule(name, Decision.ALLOW, trusted_only=declared.trusted_only),
    )
