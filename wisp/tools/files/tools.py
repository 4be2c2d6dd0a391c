"""The file tools and `skill_load`. They reach the disk only through the Project's Folder."""

from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

from wisp.failures import ToolError
from wisp.records.calls import Result
from wisp.text.jsontext import Json
from wisp.tools.files import paths, read, search, write
from wisp.tools.files.globs import SKIPPED
from wisp.tools.tool import Tool, Workspace, parameters

P = ParamSpec("P")
T = TypeVar("T")


def _tainting(
    function: Callable[Concatenate[Workspace, Json, P], Awaitable[T]], *, shows_files: bool = False
) -> Callable[Concatenate[Workspace, Json, P], Awaitable[T]]:
    """Taints a Session that is shown a marked file. An error may show one too, or name one that is near."""

    async def call(workspace: Workspace, arguments: Json, /, *args: P.args, **kwargs: P.kwargs) -> T:
        path = arguments.get("path", "")
        try:
            result = await function(workspace, arguments, *args, **kwargs)
        except ToolError as error:
            await workspace.taint.shown(path, str(error))
            raise
        if shows_files and isinstance(result, Result):
            await workspace.taint.shown(path, "" if function is read.read_file else result.text)
        return result

    return call


async def _load_skill(workspace: Workspace, arguments: Json) -> Result:
    skills = {skill.name: skill for skill in workspace.project.skills if skill.for_model}
    if skill := skills.get(arguments["name"]):
        return Result(skill.text)
    raise ToolError(f"There is no such skill. This Project has: {', '.join(skills)}.")


# These have no maxLength, because llama.cpp expands it into grammar rules and fails if it is large. The tools
# check the lengths themselves.
_FILE = {"type": "string", "description": "Such as src/app.py."}
_PATTERN = {"type": "string", "minLength": 1}
_ENCODING = {"type": "string", "description": "Only if not UTF-8, such as cp1252."}

FILE_TOOLS = (
    Tool(
        "fs_read",
        "Read a text file, or look at an image or a PDF. Usually path is all you need. "
        "A long file comes in parts, and each says how to go on.",
        parameters(
            {"path": _FILE},
            offset={"type": "integer", "description": "The first line, from 1. -20 gives the last 20 lines."},
            limit={"type": "integer", "minimum": 1, "description": "Only this many lines."},
            column={"type": "integer", "minimum": 0, "description": "Only when a result tells you to."},
            encoding=_ENCODING,
        ),
        _tainting(read.read_file, shows_files=True),
        check=_tainting(paths.check_readable),
        read_only=True,
    ),
    Tool(
        "fs_list",
        "List what is in a folder. Folders end in / and links in @.",
        parameters({}, path={"type": "string", "description": "Such as src. Leave out for the top folder."}),
        _tainting(search.list_folder, shows_files=True),
        check=_tainting(paths.check_readable),
        read_only=True,
    ),
    Tool(
        "fs_glob",
        "Find files by name, with a pattern such as **/*.py or src/*.{js,ts}. Only ** goes into subfolders. "
        "Skips what fs_grep skips.",
        parameters({"pattern": _PATTERN}),
        _tainting(search.glob_paths, shows_files=True),
        read_only=True,
    ),
    Tool(
        "fs_grep",
        f"Search inside files, and get path:line:text. Skips {', '.join(SKIPPED)} "
        "and what .gitignore lists, unless you name it.",
        parameters(
            {"pattern": _PATTERN | {"description": "A Python regular expression. (?i) first ignores case."}},
            path={"type": "string", "description": "A file or folder. Leave out to search all."},
            glob={"type": "string", "description": "Only files like this, such as *.py."},
            context={"type": "integer", "minimum": 0, "description": "Lines to show around each match."},
            encoding=_ENCODING,
        ),
        _tainting(search.grep_lines, shows_files=True),
        check=_tainting(paths.check_readable),
        read_only=True,
    ),
    Tool(
        "fs_write",
        "Create a file, or replace all of one that you have read. Missing folders are created.",
        parameters({"path": _FILE, "content": {"type": "string"}}, encoding=_ENCODING),
        _tainting(write.write_file),
        check=_tainting(write.check_write),
    ),
    Tool(
        "fs_edit",
        "Replace the exact text old with new in a file. old must occur once, unless replaceAll is true.",
        parameters(
            {"path": _FILE, "old": {"type": "string", "minLength": 1}, "new": {"type": "string"}},
            replaceAll={"type": "boolean"},
            encoding=_ENCODING,
        ),
        _tainting(write.edit_file),
        check=_tainting(write.check_edit),
    ),
)

SKILL_LOAD = Tool(
    "skill_load",
    "Get the instructions of one of the Project's skills.",
    parameters({"name": {"type": "string"}}),
    _load_skill,
    read_only=True,
)
