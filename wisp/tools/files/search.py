"""`fs_list`, `fs_glob` and `fs_grep`, with the limits on their time and output."""

import os
import re
from bisect import bisect
from itertools import accumulate

import anyio
from anyio.from_thread import check_cancelled

from wisp.concurrency import workers
from wisp.concurrency.threads import in_thread, search_in_thread
from wisp.failures import ToolError
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.listing import DirEntry, Kind
from wisp.records.calls import Result
from wisp.text.jsontext import Json, fix_surrogates
from wisp.tools.files import globs, paths
from wisp.tools.files.read import page_size
from wisp.tools.tool import Workspace

MAX_ENTRIES = 2000
MAX_PATTERN_CHARS = 1024
TIMEOUT_SECONDS = 10

_INDICATORS = {Kind.FOLDER: "/", Kind.LINK: "@", Kind.FILE: "", Kind.OTHER: ""}  # as in `ls -F`


async def list_folder(workspace: Workspace, arguments: Json) -> Result:
    path = arguments.get("path", "")
    first: list[tuple[str, str]] = []  # the MAX_ENTRIES names that sort first so far, with their indicators

    notes: list[str] = []

    def work() -> int:
        total, secrets = 0, set[str]()
        folder = paths.place_of(workspace.project, path).folder._replace(passed_over=secrets)
        for batch in folder.list_in_batches(path):
            total += len(batch)
            first.extend((entry.name, _INDICATORS[entry.kind]) for entry in batch)
            first.sort()
            del first[MAX_ENTRIES:]
            check_cancelled()
        notes.extend(f"[{note}]" for note in folder.hidden_notes(secrets))
        return total

    async with paths.with_advice(workspace.project, path):
        total = await in_thread(workspace.project.folder.root, work)
    lines = [name + indicator for name, indicator in first]
    del lines[bisect([*accumulate(len(line) + 1 for line in lines)], page_size(workspace)) :]
    if total > len(lines):
        lines.append(f"[{total - len(lines)} more entries. Use fs_glob to narrow them.]")
    lines += notes
    # A model cannot see these, and macOS puts one in the name of every screenshot.
    if odd := sorted({f"U+{ord(space):04X}" for space in re.findall(r"[^\S\x00-\x7f]", "".join(lines))}):
        lines.append(
            f"[What looks like a space in some names is {' or '.join(odd)}. Copy those names exactly.]"
        )
    return Result(fix_surrogates("\n".join(lines)) or "The folder is empty.")


async def glob_paths(workspace: Workspace, arguments: Json) -> Result:
    project, pattern = workspace.project, _glob(arguments["pattern"])
    base, rest = globs.split(pattern, [project.folder.root, *(skill.folder for skill in project.skills)])
    found: list[str] = []

    def work() -> list[str]:
        folder, prefix = paths.place_of(project, base)
        secrets: set[str] = set()
        folder, room = folder.for_batch()._replace(passed_over=secrets), page_size(workspace)
        selection = globs.Selection(folder, folder.resolve(base), globs.parse(rest))
        try:
            for entry in folder.walk(base, selection.enters):
                if selection.wants(entry) and (entry.kind is Kind.FOLDER or pattern[-1] != "/"):
                    line = prefix + entry.path + _INDICATORS[entry.kind]
                    if len(found) == MAX_ENTRIES or (room := room - len(line) - 1) < 0:
                        found.append(f"[Stopped at {len(found)} paths. Narrow the pattern.]")
                        break
                    found.append(line)
                check_cancelled()
        except FolderError as error:
            # A pattern that starts in a missing folder just has no matches, unless the Project is gone.
            if not (error.missing and project.folder.exists(".")):
                raise
        wanted = (DirEntry(path, os.path.basename(path), Kind.FILE) for path in secrets)
        hidden = folder.hidden_notes(entry.path for entry in wanted if selection.wants(entry))
        return [*selection.ignored.notes(), *(f"[{note}]" for note in hidden)]

    async with paths.with_advice(project, base):
        with anyio.move_on_after(TIMEOUT_SECONDS):
            notes = await search_in_thread(project.folder.root, work)
            return Result(fix_surrogates("\n".join([*(found or ["No matches."]), *notes])))
    raise _timeout_error(fix_surrogates("\n".join(found)))


async def grep_lines(workspace: Workspace, arguments: Json) -> Result:
    async with paths.with_advice(workspace.project, arguments.get("path", "")):
        return await _run_grep(workspace, arguments)


async def _run_grep(workspace: Workspace, arguments: Json) -> Result:
    from wisp.tools.files import grep  # imported late, because most Runtimes never need it

    root, path = workspace.project.folder.root, arguments.get("path", "")

    def find_place() -> tuple[Folder, str]:
        folder, prefix = paths.place_of(workspace.project, path)
        folder.resolve(path)  # refusing here keeps the advice
        return folder, prefix

    folder, prefix = await in_thread(root, find_place)
    request = grep.Request(
        folder.root,
        [*folder.wisp_paths],
        folder.globs,
        prefix,
        _pattern(arguments["pattern"]),
        path,
        _glob(arguments.get("glob", "")),
        int(arguments.get("context", 0)),
        page_size(workspace),
        arguments.get("encoding"),
    )
    lines: list[str] = []
    errors: list[ToolError] = []

    def take(answer: Json) -> None:
        if "line" in answer:
            lines.append(answer["line"])
        elif "seconds" in answer:
            timeout.deadline += answer["seconds"]
        elif answer["missing"]:
            errors.append(FolderError(answer["error"], missing=True))
        else:
            errors.append(ToolError(answer["error"]))

    try:
        # By Project too, so that a disk that hangs holds up no other.
        async with workers.borrow(grep.__name__, (workspace.caller_id, root)) as worker:
            with anyio.move_on_after(TIMEOUT_SECONDS) as timeout:
                if not await worker.run(request, take):
                    raise ToolError("The search broke off. Try a simpler pattern.")
    except OSError as error:
        raise ToolError(f"The search could not start: {error.strerror}. Try again, or use fs_read.") from None
    if timeout.cancelled_caught:
        raise _timeout_error("\n".join(lines))
    if errors:
        raise errors[0]
    return Result("\n".join(lines))


def _pattern(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ToolError(f"A pattern has at most {MAX_PATTERN_CHARS} characters. Split it over several calls.")
    return pattern


def _glob(pattern: str) -> str:
    return _pattern(pattern).replace(os.sep, "/")


def _timeout_error(found: str) -> ToolError:
    advice = "The search was stopped, as it took too long. Use a simpler pattern or a smaller folder."
    return ToolError(f"{advice} Found so far:\n{found}" if found else advice)
