"""The code of Connectors' programs in a Project. It runs outside the sandbox, so the agent may not write it.

A script loads what lies beside it, so its whole folder is protected. That cannot be done for one at the top
of the Project, or nothing could be written at all. There, the names that Python would import are protected,
new ones too, since a new `json.py` would run in place of the standard library's. Everything here blocks.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from wisp.project import bounds
from wisp.system import nofollow
from wisp.system.paths import resolved

_NODE_ENDINGS = (".js", ".mjs", ".cjs", ".ts")
_SCRIPT_ENDINGS = (".py", *_NODE_ENDINGS, ".sh", ".rb", ".php", ".pl", ".jar")
_MODULE_ENDINGS = (".py", ".pyc", ".pyw", ".pyd", ".so")
_FIRST_LINE_BYTES = 256


class Programs:
    def __init__(self, root: str, paths: Iterable[str]) -> None:
        """`paths` are what Connectors' commands may name. They are absolute, and need not exist."""
        self._root = root
        self._places: list[str] = []
        self.imports_from_top = False
        for path in paths:
            if os.path.isfile(path) or (path.endswith(_SCRIPT_ENDINGS) and not os.path.isdir(path)):
                self._places += [path, *_python_environment(path)]
                self._add_what_it_loads(resolved(path))

    def places(self) -> list[str]:
        """They need not exist. A module that is added later is not among them."""
        return [*self._places, *(self.modules_at_top() if self.imports_from_top else ())]

    def covers(self, real: str) -> bool:
        """For a resolved path in the Project, which need not exist."""
        if self.imports_from_top and _is_module(os.path.relpath(real, self._root)):
            return True
        return bounds.is_within_any(real, self.places())

    def modules_at_top(self) -> list[str]:
        """The files and packages that Python would find there now."""
        paths = {name: os.path.join(self._root, name) for name in _names_in(self._root)}
        return [path for name, path in paths.items() if _is_module(name) or _may_be_package(path)]

    def init_files(self) -> list[str]:
        """Those that make folders at the top into packages."""
        packages = (path for path in self.modules_at_top() if not os.path.islink(path))
        return [os.path.join(path, name) for path in packages for name in _names_in(path) if _is_init(name)]

    def _add_what_it_loads(self, script: str) -> None:
        if not bounds.is_within(folder := os.path.dirname(script), self._root):
            return
        interpreter = _interpreter(script)
        if script.endswith(_NODE_ENDINGS) or b"node" in interpreter:
            names = os.path.relpath(script, self._root).split(os.sep)
            self._places += [os.path.join(self._root, *names[:n], "node_modules") for n in range(len(names))]
        if folder == self._root:
            self.imports_from_top |= script.endswith(".py") or b"python" in interpreter
        elif interpreter or script.endswith(_SCRIPT_ENDINGS):
            self._places.append(folder)


def _python_environment(program: str) -> Iterator[str]:
    parent, folder = os.path.split(os.path.dirname(program))
    if folder in ("bin", "Scripts") and os.path.isfile(os.path.join(parent, "pyvenv.cfg")):
        yield from (os.path.join(parent, name) for name in (folder, "lib", "lib64", "pyvenv.cfg"))


def _interpreter(path: str) -> bytes:
    """A script's `#!` line, or nothing."""
    parent, name = os.path.split(path)
    with suppress(OSError), nofollow.open_folder(parent) as folder, nofollow.open_file(folder, name) as file:
        if (line := file.readline(_FIRST_LINE_BYTES)).startswith(b"#!"):
            return line
    return b""


def _is_module(relative: str) -> bool:
    """Whether a file there would be a module, its compiled copy, or what makes its folder a package."""
    top, _, rest = relative.casefold().partition(os.sep)
    return top == "__pycache__" or top.endswith(_MODULE_ENDINGS) or (top.isidentifier() and _is_init(rest))


def _may_be_package(path: str) -> bool:
    """A link counts, since it could lead to one later, and so does a folder that cannot be listed."""
    if not os.path.basename(path).isidentifier():
        return False
    is_closed = os.path.isdir(path) and not os.access(path, os.R_OK)
    return is_closed or os.path.islink(path) or any(map(_is_init, _names_in(path)))


def _is_init(name: str) -> bool:
    return name.casefold().startswith("__init__.") and name.casefold().endswith(_MODULE_ENDINGS)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
