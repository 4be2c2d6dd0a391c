"""A Project's bounds as lists of absolute paths, for the shell's sandbox. Everything here blocks.

A Folder checks each path as it is used. A sandbox cannot, so it needs all the paths before a command starts.
"""

import os
from collections.abc import Iterable

from wisp.project import bounds, hiding, survey
from wisp.project.folder import Folder
from wisp.project.programs import Programs
from wisp.system import install
from wisp.text.jsontext import fix_surrogates


def unreadable(folder: Folder) -> list[str]:
    """The private paths that exist in the Project."""
    return [*filter(os.path.lexists, _within_root(folder.root, folder.hidden().paths))]


def hidden_files(folder: Folder) -> list[str]:
    """The secrets that are in the Project now, relative to it, for the owner to see."""
    found = survey.glance(folder.hidden())
    configs = (path for entry in found.git_entries for path in folder.git_control_paths(entry))
    inside = _within_root(folder.root, [*filter(hiding.git_config_without_credentials, configs)])
    paths = {*found.secrets, *folder.hidden_among(os.path.relpath(path, folder.root) for path in inside)}
    return sorted(map(fix_surrogates, paths))


def read_only(folder: Folder, git_entries: Iterable[str], repository: str | None = None) -> list[str]:
    """What may be neither written nor created in the Project, or in its git folder outside it.

    The Project's own instructions and skills are not among them, since trust.py watches those. It does not
    watch `skillPaths`, which other Projects obey.
    """
    root = folder.root
    with folder.translate_errors("inspect", "the Project"):
        paths = bounds.skill_sources(folder.skill_paths) + install.code_places(root)
        paths += Programs(root, folder.programs).places()
        for entry in git_entries:
            paths += folder.git_control_paths(entry)
        if bounds.is_within_any(root, paths):  # the Project is itself a skill, say, or a folder of skills
            paths.append(root)
        hidden = folder.hidden()
        names = _within_root(root, paths)
        if repository:
            paths += bounds.git_control_paths(repository)
            names = _within_root(root, paths) + _within_root(repository, paths)
        return [name for name in names if not hidden.is_private(name) or not os.path.lexists(name)]


def _within_root(root: str, paths: list[str]) -> list[str]:
    """The paths that lie in `root`. For a link, both the link and its target need protecting."""
    names = {*map(os.path.normpath, paths), *map(os.path.realpath, paths)}
    return sorted(name for name in names if bounds.is_within(name, root))
