"""Where the code of the Runtime and its children is installed.

That code runs outside the sandbox, so an agent that could write to it could escape.
"""

import os
import sys

from wisp import PACKAGE_DIR

_PACKAGE_PARENT = os.path.dirname(PACKAGE_DIR)
# An installed package holds its schemas. A checkout has them beside it, among files that are not Wisp's code.
_CHECKOUT = None if os.path.isdir(os.path.join(PACKAGE_DIR, "schemas")) else os.path.realpath(_PACKAGE_PARENT)


def leave_checkout() -> None:
    """Take a checkout's root off the import path, now that the package has been found there.

    The checkout may be a Project, where the agent can write. Moving it to the end of the path is not enough:
    libraries try to import optional modules, and would run a file of that name.
    """
    sys.path[:] = _import_path()


def code_places(root: str) -> list[str]:
    """The paths that the Project at `root` must not write. They need not exist, and may be links."""
    places = [PACKAGE_DIR, sys.executable]
    entries = _import_path()
    if sys.executable.lower().endswith(".exe"):  # it loads DLLs and settings from its own folder
        entries.append(os.path.dirname(sys.executable))
    places += [os.path.abspath(entry) for entry in entries if not _is_unrelated_ancestor(entry, root)]
    if _CHECKOUT:
        places += [os.path.join(_PACKAGE_PARENT, name) for name in ("schemas", "wisp.py")]
    elif os.path.basename(_PACKAGE_PARENT) == "vendor":
        places.append(os.path.join(os.path.dirname(_PACKAGE_PARENT), "wisp.py"))
    for prefix in {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}:
        # A Project may lie under the prefix, as /usr/src/app does. Then protect only Python's own parts.
        if _below(prefix, root) is not None:
            places += [os.path.join(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
        else:
            places.append(prefix)
    return places


def _is_unrelated_ancestor(entry: str, root: str) -> bool:
    """Whether an import path entry is two or more levels above the Project, with no package leading to it.

    A stray colon in PYTHONPATH adds `/`, and protecting that would make every Project read-only.
    """
    top, _, rest = (_below(entry, root) or "").rstrip(os.sep).partition(os.sep)
    return bool(rest) and not os.path.exists(os.path.join(entry, top, "__init__.py"))


def _below(folder: str, root: str) -> str | None:
    """The way from `folder` down to `root`, if there is one. `relpath` would raise for another drive."""
    above, path = os.path.join(os.path.realpath(folder), ""), os.path.join(root, "")
    return path[len(above) :] if path.startswith(above) else None


def _import_path() -> list[str]:
    return [entry for entry in sys.path if os.path.realpath(entry) != _CHECKOUT]
