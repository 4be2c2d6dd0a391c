"""Finds what the sandbox must show for a program to run. It only reads files, and runs nothing.

A program leads to others: through links, its `#!` line, a venv's base Python, a pyenv shim. The agent can
write the Project, so once the way passes through a file there, all that follows is only suggested.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from wisp.cli.exits import FAILED, Exit
from wisp.system import user
from wisp.system.paths import SYSTEM_BIN, SYSTEM_FOLDERS, has_link_in, is_in, links_to, real_path

# What marks the folder above a `bin` as one installation: a venv, conda, a Python, nvm, a JDK, Go.
_INSTALLATION_MARKS = ("pyvenv.cfg", "conda-meta", "lib", "libexec", "pkg")
_HEAD_BYTES = 4096


def own_folders(project: Any) -> list[Path]:
    """The folders that the agent can write, with the Project first."""
    return [Path(path) for path in (project["projectRoot"], project["bashRepository"]) if path]


class Toolchain:
    """`own` is what `own_folders` gives."""

    def __init__(self, own: list[Path]) -> None:
        self.read: list[Path] = []
        self.suggested: list[Path] = []
        self.search_path: list[Path] = []
        self._own = own
        self._seen: set[tuple[Path, bool]] = set()

    def add(self, name: str) -> None:
        if not self._add_command(name, trusted=True):
            raise Exit(
                FAILED, f"{name!r} is not a program on your PATH: activate its environment, or give its path"
            )

    def _add_command(self, name: str, trusted: bool) -> bool:
        if not (found := shutil.which(name)):
            return False
        program = Path(os.path.abspath(found))
        if program.parent.name == "shims" and (program.parent.parent / "versions").is_dir():
            trusted = trusted and not self._is_agents(program)
            program, chosen_by_owner = self._behind_shim(program)
            trusted = trusted and chosen_by_owner
        if trusted and str(program.parent) not in SYSTEM_BIN and program.parent not in self.search_path:
            self.search_path.append(program.parent)  # by itself, this makes nothing readable
        self._add_file(program, trusted)
        return True

    def _add_file(self, file: Path, trusted: bool) -> None:
        if (file, trusted) in self._seen or not os.path.isfile(file):
            return
        self._seen.add((file, trusted))
        trusted = trusted and not has_link_in(file.parent, self._own)
        for place in self._places(file):
            self._add_place(place, trusted)
        trusted = trusted and not self._is_agents(file)

        # A venv that was made with --copies has no link to its base Python.
        config = file.parent.parent / "pyvenv.cfg"
        if base := re.search(r"(?m)^home *= *(/.*)", _head(config)):
            self._add_file(
                Path(os.path.normpath(base[1]), "python3"), trusted and not self._is_agents(config)
            )
        if file.is_symlink():
            target = os.path.normpath(real_path(file.parent) / file.readlink())
            self._add_file(Path(target), trusted)
        elif line := re.match(r"#![ \t]*(/\S+)(?:[ \t]+-\S+)*[ \t]*(\S*)", _head(file)):
            self._add_file(Path(os.path.normpath(line[1])), trusted)
            if line[1].endswith("/env") and line[2]:
                self._add_command(line[2], trusted)

    def _places(self, file: Path) -> list[Path]:
        """The installation that `file` belongs to, or just the file."""
        for folder in reversed(file.parents):
            if folder.name == "node_modules":
                return [folder]
        prefix = file.parent.parent
        marks = (prefix / mark for mark in _INSTALLATION_MARKS)
        if file.parent.name != "bin" or not any(map(os.path.exists, marks)):
            return [file]
        # A prefix such as ~ or ~/.local holds much else. `pip install --user` needs only its packages there.
        homes = [Path(home, ".local") for home in user.home_folders()]
        if any(other.is_relative_to(real_path(prefix)) for other in (*homes, *self._own)):
            return [
                file,
                *(prefix.glob("lib/python3*") if "python" in _head(file).partition("\n")[0] else ()),
            ]
        return [prefix]

    def _add_place(self, place: Path, trusted: bool) -> None:
        if has_link_in(place, self._own):  # the sandbox would leave it out
            place, trusted = real_path(place), False
        elif is_in(place, SYSTEM_FOLDERS):  # which may be a link out of them
            place = real_path(place)
        places = self.read if trusted else self.suggested
        if not is_in(place, (*SYSTEM_FOLDERS, *self._own, *self.read, *places)):
            places[:] = [*(other for other in places if not other.is_relative_to(place)), place]

    def _behind_shim(self, shim: Path) -> tuple[Path, bool]:
        """The program that pyenv would run in the Project, and whether the owner chose that version."""
        pyenv, root = shim.parent.parent, self._own[0]
        versions, by_owner = os.environ.get("PYENV_VERSION", "").replace(":", " "), True
        for file in (*(folder / ".python-version" for folder in (root, *root.parents)), pyenv / "version"):
            if not versions and (versions := _head(file).strip()):
                by_owner = not self._is_agents(file)
        installed = sorted(
            os.listdir(pyenv / "versions"), key=lambda name: [*map(int, re.findall(r"\d+", name))]
        )
        for version in versions.split():
            for name in reversed(installed):  # 3.12 stands for the newest 3.12.x
                program = pyenv / "versions" / name / "bin" / shim.name
                if f"{name}.".startswith(f"{version}.") and program.exists():
                    return program, by_owner
        raise Exit(
            FAILED, f"{str(shim)!r} is a shim, and no chosen version has the program: give its real path"
        )

    def _is_agents(self, file: Path) -> bool:
        return any(is_in(step, self._own) for step in (real_path(file), *links_to(file)))


def _head(file: Path) -> str:
    """The start of a regular file, up to any NUL. Empty if it cannot be read."""
    with suppress(OSError):
        if file.is_file():
            with open(file, "rb") as opened:
                return os.fsdecode(opened.read(_HEAD_BYTES).partition(b"\0")[0])
    return ""
