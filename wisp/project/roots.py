"""Turns a path from a request into the root by which a Project is stored."""

import os

from wisp.concurrency.threads import shared_look
from wisp.failures import forbidden, invalid
from wisp.records.callers import OWNER, Caller
from wisp.system.paths import resolved


async def root_for(caller: Caller, path: str) -> str:
    """A `projectRoot` that the caller may work in. A token does not learn whether any other exists."""
    if caller is OWNER:
        return await resolve_root(path)
    if (root := await resolve_root(path, must_exist=False)) not in caller.projects:
        raise forbidden("projectRoot is not one of this Service Token's projects.")
    await shared_look(root, _require_folder, root, "projectRoot")
    return root


async def resolve_root(path: str, must_exist: bool = True, field: str = "projectRoot") -> str:
    """A Project's path as it is stored."""
    if "\0" in path or not os.path.isabs(path):
        raise invalid(f"{field} must be an absolute path.")
    return await shared_look(path, _resolve_root, path, must_exist, field)


def _resolve_root(path: str, must_exist: bool, field: str) -> str:
    root = resolved(path)
    if not root.isprintable() and root != path:
        raise invalid(f"{field} leads to a folder whose name is not printable UTF-8.")
    if must_exist:
        _require_folder(root, field)
    return root


def _require_folder(root: str, field: str) -> None:
    if not os.path.isdir(root):
        raise invalid(f"{field} must be a folder that exists.")
