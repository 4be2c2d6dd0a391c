"""Skills: named procedures in the Agent Skills format, from the Project and from `skillPaths`.

Front matter is parsed here, leniently, because much of what authors write there is not valid YAML.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from wisp.failures import invalid
from wisp.project.bounds import SKILL_FILE, is_within, skill_folders
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.listing import Kind
from wisp.system.paths import resolved
from wisp.text.jsontext import fix_surrogates

MAX_SKILL_BYTES = 256 * 2**10
MAX_DESCRIPTION_CHARS = 2048
MAX_MESSAGE_CHARS = 32 * 2**20

_PLACEHOLDER = "$ARGUMENTS"
_FIELD = r"""["']?([\w-]++)["']?[ \t]*+:(.*)"""
_BLOCK_HEADER = r"[|>][-+\d]{0,2}(?:\s++#.*)?"
_QUOTED = r"""("(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')(?:\s++#.*)?"""


class Skill(NamedTuple):
    name: str
    description: str
    path: str  # of its SKILL.md: relative to the Project, or absolute when it lies outside
    body: str
    folder: str  # that holds its own files: relative to the Project, or a real path when it lies outside
    for_model: bool = True  # False if only the owner may start it

    @property
    def text(self) -> str:
        return f"{self.body}\n\n[This skill's own files are in {self.folder}.]"

    def has_files(self, project_root: str) -> bool:
        """Blocks."""
        with suppress(OSError), os.scandir(os.path.join(project_root, self.folder)) as entries:
            return any(entry.name != SKILL_FILE for entry in entries)
        return False

    def message(self, arguments: str, *, name_folder: bool = False) -> str:
        """The body with `arguments` filled in. Raises a Refusal if that would be too large to send."""
        text = self.text if name_folder else self.body
        if not (uses := self.body.count(_PLACEHOLDER)):
            return f"{text}\n\n{arguments}" if arguments else text
        if uses * len(arguments) > MAX_MESSAGE_CHARS:
            raise invalid("arguments is too long for a skill that repeats it so often.")
        return text.replace(_PLACEHOLDER, arguments)


class BrokenSkill(NamedTuple):
    name: str
    path: str
    error: str
    exists: bool = True  # False for a folder with no SKILL.md, which may hold what several skills share


def find_skills(folder: Folder) -> tuple[list[Skill], list[BrokenSkill]]:
    """Blocks. Skills come sorted by name, and of two that share one, the first found is kept."""
    skills: dict[str, Skill] = {}
    broken = []
    folder = folder.for_batch()
    for skill_dir in filter(folder.exists, dict.fromkeys(skill_folders(folder.root, folder.skill_paths))):
        for found in _read_skills(folder, skill_dir):
            if isinstance(found, Skill):
                skills.setdefault(found.name, found)
            else:
                broken.append(found)
    return [skills[name] for name in sorted(skills)], broken


def _read_skills(project: Folder, skill_dir: str) -> Iterator[Skill | BrokenSkill]:
    def confine(path: str) -> tuple[Folder, str]:
        """The Folder to read `path` through, and the path within that Folder."""
        # The agent cannot have made a link outside the Project, so such a link is trusted, and the skill is
        # confined to the link's target instead.
        return (project, path) if inside else (project._replace(root=resolved(path)), "")

    try:
        inside = is_within(skill_dir, project.root) or is_within(resolved(skill_dir), project.root)
        if inside and skill_dir in project.skill_paths and skill_dir in project.hidden():
            inside = False  # such as ~/.agents/skills, when the Project is the user's home
        if inside:
            skill_dir = skill_dir.removeprefix(os.path.join(project.root, ""))
        folder, start = confine(skill_dir)
        entries = [entry for entry in folder.walk(start) if entry.kind in (Kind.FOLDER, Kind.LINK)]
    except FolderError as error:
        yield BrokenSkill(fix_surrogates(os.path.basename(skill_dir)), fix_surrogates(skill_dir), str(error))
        return
    for entry in entries:
        name = fix_surrogates(entry.name)
        path = fix_surrogates(posixpath.join(skill_dir, entry.name, SKILL_FILE))
        folder, start = confine(posixpath.join(skill_dir, entry.name))
        try:
            text = folder.read_text(posixpath.join(start, SKILL_FILE), MAX_SKILL_BYTES)
            yield _parse(name, path, fix_surrogates(start or folder.root), text)
        except FolderError as error:
            if not (error.missing and name.startswith(".")):  # a dot-folder such as `.git` is no skill
                is_plain_folder = error.missing and project.exists(posixpath.join(skill_dir, entry.name, "."))
                yield BrokenSkill(name, path, str(error), exists=not is_plain_folder or project.exists(path))


def _parse(name: str, path: str, own_folder: str, text: str) -> Skill | BrokenSkill:
    try:
        fields, body = split_front_matter(text)
    except ValueError as error:
        return BrokenSkill(name, path, f"{SKILL_FILE} {error}.")
    if not (description := fields.get("description")):
        return BrokenSkill(name, path, f"{SKILL_FILE} has no description in its front matter.")
    if not body:
        return BrokenSkill(name, path, f"{SKILL_FILE} has no text after its front matter.")
    owner_only = re.match(r"(?i)(true|yes|on)\b", fields.get("disable-model-invocation", ""))
    return Skill(
        name, fix_surrogates(description[:MAX_DESCRIPTION_CHARS]), path, body, own_folder, not owner_only
    )


def split_front_matter(text: str) -> tuple[dict[str, str], str]:
    """The top-level fields, each as one line, and the body. A ValueError says what is wrong."""
    first, *lines = text.strip().split("\n")
    if first.rstrip() != "---":
        raise ValueError("does not start with front matter (a line of ---)")
    end = next((index for index, line in enumerate(lines) if line.rstrip() == "---"), None)
    if end is None:
        raise ValueError("has front matter that is never closed (by a line of ---)")
    return _fields(lines[:end]), "\n".join(lines[end + 1 :]).strip()


def _fields(lines: list[str]) -> dict[str, str]:
    fields: dict[str, list[str]] = {}
    value: list[str] = []
    margin = None
    for line in lines:
        content = line.lstrip()
        indent = len(line) - len(content)
        outermost = margin is None or indent <= margin
        if outermost and (field := re.match(_FIELD, content)):
            margin = indent
            value = fields[field[1].lower()] = [field[2].strip()]
        elif not (outermost and content.startswith("#")):
            value.append(content)
    return {name: _scalar(value) for name, value in fields.items()}


def _scalar(lines: list[str]) -> str:
    if re.fullmatch(_BLOCK_HEADER, lines[0]):
        return " ".join(" ".join(lines[1:]).split())
    text = " ".join(lines).strip()
    if quoted := re.fullmatch(_QUOTED, text):
        text = _unquote(quoted[1])
    return " ".join(text.split())


def _unquote(literal: str) -> str:
    if literal[0] == "'":
        return literal[1:-1].replace("''", "'")
    with suppress(ValueError):  # YAML's common escapes are JSON's
        return str(json.loads(literal, strict=False))
    return literal[1:-1]
