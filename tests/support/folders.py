"""Small trees of files for tests."""

from pathlib import Path

from wisp.project.folder import Folder

SKILL = "---\ndescription: Does a thing\n---\nDo the thing.\n"


def plant(root, tree, skill_paths=()):
    """Text and bytes become files, a Path a link to it, and None a folder. Returns the root's Folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in tree.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Folder(str(root), (), tuple(map(str, skill_paths)))
