"""Which Folder a path is read through, and what the model may have meant by a path that is not there."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from difflib import SequenceMatcher
from itertools import chain, islice
from typing import NamedTuple

import anyio
from anyio.from_thread import check_cancelled

from wisp.concurrency.threads import in_thread, search_in_thread
from wisp.failures import ToolError
from wisp.project import bounds
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.instructions import Project
from wisp.text.jsontext import Json, fix_surrogates
from wisp.tools.files import globs, nearest
from wisp.tools.tool import Rehearsal, Workspace

MAX_COMPARED_ENTRIES = 5000
MIN_SIMILARITY = 0.75
SUGGEST_SECONDS = 2


class Place(NamedTuple):
    folder: Folder
    prefix: str = ""  # goes before the Folder's own paths, to make ones that the model can use


def place_of(project: Project, path: str) -> Place:
    """Blocks. For reading only: the folder of the outside skill that holds `path`, or else the Project."""
    roots = [skill.folder for skill in project.skills if os.path.isabs(skill.folder)]
    if roots and (os.path.isabs(path) or path.startswith("~/")):
        real = project.folder.real_path(path)
        if bounds.is_within(real, project.folder.root) and not project.folder.hidden().is_private(real):
            return Place(project.folder)
        # A Folder opens the private place that it lies in, as a skill in ~/.agents/skills needs. A skill
        # that is such a place itself would open all of it.
        private = bounds.PrivatePaths(project.folder.wisp_paths).targets.values()
        for root in roots:
            if bounds.is_within(real, root) and bounds.normcase(root) not in private:
                return Place(project.folder._replace(root=root), os.path.join(root, ""))
    return Place(project.folder)


async def check_readable(workspace: Workspace, arguments: Json, _: Rehearsal) -> None:
    """Refuses a path that is out of bounds. Whether it exists is not told before the call is approved."""
    project, path = workspace.project, arguments.get("path", "")
    await in_thread(project.folder.root, lambda: place_of(project, path).folder.resolve(path))


@asynccontextmanager
async def with_advice(project: Project, path: str) -> AsyncIterator[None]:
    """Add to a FolderError what the model should do next."""
    try:
        yield
    except FolderError as error:
        advice = error.advice
        if error.missing and not advice:
            with anyio.move_on_after(SUGGEST_SECONDS), suppress(FolderError):
                advice = "Use fs_glob or fs_list to find it."
                suggestion = await search_in_thread(project.folder.root, _suggest, project, path)
                advice = suggestion or advice
        raise ToolError(fix_surrogates(f"{error} {advice}".rstrip())) from None


def _suggest(project: Project, path: str) -> str | None:
    """Names come only from a Folder's listings, which leave out what is hidden."""
    # A skill's text names its files from its own folder.
    for skill in (skill for skill in project.skills if skill.for_model):
        with suppress(FolderError):
            own = os.path.join(skill.folder, path)
            with place_of(project, own).folder.open_file(own):
                return f"The skill {skill.name} has {own}."
        check_cancelled()
    folder, prefix = place_of(project, path)
    wanted = folder.resolve(path)
    with suppress(FolderError):
        if (found := _respell(folder, wanted)) and found != wanted:
            folder.resolve(found)  # a link that leads somewhere closed is no help
            difference = nearest.difference("your path", wanted, "that", found)
            return f"The nearest is {prefix}{found}: {difference}."
    for entry in islice(folder.walk("", lambda e: e.name not in globs.SKIPPED), MAX_COMPARED_ENTRIES):
        if entry.name == os.path.basename(wanted) and entry.path != wanted:
            return f"There is one of that name at {prefix}{entry.path}."
        check_cancelled()
    return None


def _respell(folder: Folder, path: str) -> str | None:
    """`path`, with the most similar name that exists in place of each of its parts."""
    found = ""
    for part in path.split("/"):
        matcher, best = SequenceMatcher(b=nearest.fold(part)), (MIN_SIMILARITY, False, "")
        for entry in islice(chain.from_iterable(folder.list_in_batches(found)), MAX_COMPARED_ENTRIES):
            matcher.set_seq1(nearest.fold(entry.name))
            if matcher.quick_ratio() >= best[0]:
                best = max(best, (matcher.ratio(), entry.name == part, entry.name))
            check_cancelled()
        if not best[2]:
            return None
        found = bounds.with_slash(found) + best[2]
    return found
