"""What one search skips because git would ignore it, and the note that says so."""

import posixpath
from contextlib import suppress
from itertools import accumulate

from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.gitignore import IgnoreFile, Rule
from wisp.project.listing import DirEntry, Kind

MAX_IGNORE_BYTES = 128 * 2**10
MAX_NOTED_CHARS = 200


class Ignored:
    """Ask it about a folder before the entries in it. Everything here blocks."""

    def __init__(self, folder: Folder, start: str, patterns: list[tuple[str, ...]]) -> None:
        self._folder = folder
        self._skipped = 0
        self._examples: list[str] = []
        # What was asked for, as plain paths: `logs/**/*.txt` gives `logs` and `logs/*.txt`.
        asked = ([part for part in (*start.split("/"), *each) if part not in ("", "**")] for each in patterns)
        self._asked = {path for parts in asked for path in accumulate(parts, posixpath.join)}
        # The files that apply in each folder, the nearest first. None inside a folder that is ignored.
        self._files_in: dict[str, list[IgnoreFile] | None] = {"": self._read_files("", [])}
        for path in accumulate(filter(None, start.split("/")), posixpath.join):
            self.skips(DirEntry(path, posixpath.basename(path), Kind.FOLDER), named=True)

    def skips(self, entry: DirEntry, *, named: bool) -> bool:
        files, is_folder = self._files_in[entry.path.rpartition("/")[0]], entry.kind is Kind.FOLDER
        for file in files or ():
            if rule := file.last_match(entry.path, is_folder):
                if rule.negated:
                    break
                if not (named or self._asks_for(file, rule)):
                    self._skipped += 1
                    noted_chars = sum(map(len, self._examples)) + len(entry.path)
                    if self._skipped <= 5 and noted_chars < MAX_NOTED_CHARS:
                        self._examples.append(entry.path + "/" * is_folder)
                    return True
                files = None
                break
        if is_folder:
            self._files_in[entry.path] = None if files is None else self._read_files(entry.path + "/", files)
        return False

    def notes(self) -> list[str]:
        if not self._skipped:
            return []
        more = [f"{count} more"] if (count := self._skipped - len(self._examples)) else []
        skipped = ", ".join(self._examples + more)
        return [f"[Skipped because of .gitignore: {skipped}. To search one, name it in the path or pattern.]"]

    def _asks_for(self, file: IgnoreFile, rule: Rule) -> bool:
        """Whether the rule covers the request itself, as `*.log` covers a search for `**/*.log`."""
        paths = [path.removeprefix(file.prefix) for path in self._asked if path.startswith(file.prefix)]
        # The rule `?` matches the text of a request for `*`, but covers far less.
        if posixpath.basename(rule.pattern).strip(b"*"):
            paths = [path for path in paths if posixpath.basename(path) != "*"]
        # A `*` at the top covers every request, and is followed by the exceptions that are wanted.
        covers_all = not (file.prefix or rule.pattern.strip(b"*/"))
        return not covers_all and any(map(rule.matches, paths))

    def _read_files(self, prefix: str, above: list[IgnoreFile]) -> list[IgnoreFile]:
        if self._folder.exists(prefix + ".git"):  # a repository takes no rules from the folders around it
            above = self._read(prefix, ".git/info/exclude")
        return self._read(prefix, ".gitignore") + above

    def _read(self, prefix: str, name: str) -> list[IgnoreFile]:
        if self._folder.exists(prefix + name):
            with suppress(FolderError):
                file = IgnoreFile(prefix, self._folder.read_bytes("./" + prefix + name, MAX_IGNORE_BYTES))
                return [file] if file.has_rules else []  # git's own `exclude` has only comments
        return []
