"""Where the code lies that the Runtime and its children run. It runs unconfined, so no agent may write it."""

import os
import sys

from wisp import PACKAGE_DIR

_BESIDE = os.path.dirname(PACKAGE_DIR)
# An installed package holds its schemas. A checkout has them beside it, among files that are not Wisp's code.
_CHECKOUT = None if os.path.isdir(os.path.join(PACKAGE_DIR, "schemas")) else os.path.realpath(_BESIDE)


def leave_checkout() -> None:
    """Take a checkout's root off the import path, now that the package has been found there.

    Last on the path would not do: libraries try to import modules that are not installed.
    """
    sys.path[:] = _import_path()


def code_places(root: str) -> list[str]:
    """What the Project at `root` must not write, whether or not it exists. Any may be a link."""
    places = [PACKAGE_DIR, sys.executable]
    places += [os.path.abspath(entry) for entry in _import_path() if not _is_far_above(entry, root)]
    if _CHECKOUT:
        places += [os.path.join(_BESIDE, name) for name in ("schemas", "wisp.py")]
    elif os.path.basename(_BESIDE) == "vendor":
        places.append(os.path.join(os.path.dirname(_BESIDE), "wisp.py"))
    for prefix in {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}:
        if os.path.commonpath([root, real := os.path.realpath(prefix)]) == real:  # /usr/src/app is not Python
            places += [os.path.join(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
        else:
            places.append(prefix)
    return places


def _is_far_above(entry: str, root: str) -> bool:
    """Whether no package leads down to the Project, as from the `/` that a stray colon in PYTHONPATH adds."""
    top, _, rest = os.path.relpath(root, os.path.realpath(entry)).partition("/")
    return bool(rest) and top != os.pardir and not os.path.exists(os.path.join(entry, top, "__init__.py"))


def _import_path() -> list[str]:
    return [entry for entry in sys.path if os.path.realpath(entry) != _CHECKOUT]
