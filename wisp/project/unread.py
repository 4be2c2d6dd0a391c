"""Instructions that other agents would read in a Project, and Wisp does not. For `wisp doctor`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from wisp.project import bounds
from wisp.project.instructions import Project
from wisp.text.jsontext import fix_surrogates

_ELSEWHERE = (".claude/CLAUDE.md", "CLAUDE.local.md", "AGENTS.override.md")
_CODE = r"(?s)```.*?```|`[^`\n]*`"
_IMPORT = r"(?<!\S)@([\w~./-]*\w)"


def unread_instructions(project: Project) -> Iterator[str]:
    """Blocks."""
    folder = project.folder
    for path in dict.fromkeys(re.findall(_IMPORT, re.sub(_CODE, "", project.instructions))):
        if folder.exists(os.path.expanduser(path)):  # or it is a person's handle
            yield f"@{path}"
    yield from filter(folder.exists, _ELSEWHERE)
    for above in Path(folder.root).parents:
        yield from (fix_surrogates(str(above / name)) for name in bounds.instruction_files(str(above)))
