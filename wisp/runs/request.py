"""A request for a Run, and the message with which it opens its turn."""

from typing import NamedTuple

from wisp.concurrency.threads import in_thread
from wisp.failures import Refusal, invalid
from wisp.project.instructions import Project
from wisp.records.callers import Caller
from wisp.records.messages import Content
from wisp.records.runs import Mode, Options
from wisp.records.taint import Taint, TaintKind
from wisp.runs.content import convert
from wisp.runs.sessions import SessionName
from wisp.text.jsontext import Json


class Key(NamedTuple):
    """An `idempotencyKey`."""

    value: str
    fingerprint: str  # of the request, which a repeat must match


class SkillCall(NamedTuple):
    name: str
    arguments: str = ""
    third_party: bool = False  # wrote the arguments


class RunRequest(NamedTuple):
    caller: Caller
    session: str | SessionName  # its id, or what finds or makes it
    input: str | list[Json] | SkillCall  # text, content blocks, or a skill
    key: Key | None = None
    model_preference: str | None = None
    mode: str = Mode.POLICY
    options: Options = Options()


async def read_message(request: RunRequest, project: Project) -> Content:
    """Raises Refusal."""
    if isinstance(request.input, SkillCall):
        message = await _skill_message(request.input, project)
    elif isinstance(request.input, list):
        message = await convert(request.input)
    else:
        message = Content(request.input)
    if not message.text.strip():
        raise invalid("input must not be empty.")
    return (
        message
        if request.caller.trusted
        else message._replace(taint=Taint(TaintKind.TOKEN, request.caller.name))
    )


async def _skill_message(call: SkillCall, project: Project) -> Content:
    skill = next((each for each in project.skills if each.name == call.name.removeprefix("/")), None)
    if skill is None:
        untrusted = any(warning["code"] == "instructions_untrusted" for warning in project.warnings)
        advice = (
            ", or has been changed: see `wisp projects trust`" if untrusted else ": see `wisp skills list`"
        )
        raise Refusal(400, "unknown_skill", f"skill is not one of this Project's{advice}.")
    has_files = await in_thread(project.folder.root, skill.has_files, project.folder.root)
    arguments, third_party = call.arguments, call.third_party and bool(call.arguments)
    if third_party:
        arguments = (await convert([{"type": "text", "text": arguments, "author": "third_party"}])).text
    return Content(
        skill.message(arguments, name_folder=has_files),
        (),
        Taint(TaintKind.THIRD_PARTY, "arguments") if third_party else None,
    )
