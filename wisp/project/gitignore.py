"""The rules of one `.gitignore`, as `man gitignore` gives them. No I/O.

Each rule becomes a regular expression over bytes, as git compares bytes. What lies between two stars is
matched at the first place where it fits, in an atomic group that is never tried again. The first place is
always as good as any later one, so nothing is lost, and no rule can take exponential time. The same goes for
the folders between two `**`.
"""

import codecs
import os
import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

_TOKEN = re.compile(rb"\*+|\\.|\[[!^]?+\]?+(?:\[:\w*+:\]|\\.|[^\]\\])*+\]|.")
_MEMBER = re.compile(rb"\[:(\w*+):\]|\\?(.)(?:-\\?(.))?")
_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}


class Rule(NamedTuple):
    line: int
    pattern: bytes
    regex: bytes  # for a path or a name, with a slash at its end
    anchored: bool  # it is matched with the path from the file's folder, and otherwise with the name alone
    folders_only: bool
    negated: bool

    def matches(self, path: str) -> bool:
        subject = path if self.anchored else posixpath.basename(path)
        return bool(re.fullmatch(self.regex, os.fsencode(subject) + b"/"))


class IgnoreFile:
    def __init__(self, prefix: str, data: bytes) -> None:
        self.prefix = prefix  # the folder that it applies to, with a slash, or "" for the top
        self._rules: list[Rule] = []
        for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).split(b"\n")):
            with suppress(ValueError, KeyError):  # in git too, a malformed rule matches nothing
                self._rules.append(_parse(number, line.removesuffix(b"\r")))
        self._by_name, self._by_path = (_Choice(self._rules, anchored) for anchored in (False, True))

    @property
    def has_rules(self) -> bool:
        return bool(self._rules)

    def last_match(self, path: str, is_folder: bool) -> Rule | None:
        subject = os.fsencode(path.removeprefix(self.prefix))
        end = b"/d" if is_folder else b"/f"
        found = self._by_name.match(posixpath.basename(subject) + end), self._by_path.match(subject + end)
        return max(filter(None, found), default=None)


class _Choice:
    """Many rules as one expression, the last first. That is far faster than to try each from Python."""

    def __init__(self, rules: list[Rule], anchored: bool) -> None:
        self._rules = [rule for rule in reversed(rules) if rule.anchored == anchored]
        # The empty groups tell which rule matched.
        branches = [rule.regex + (rb"d\Z()" if rule.folders_only else rb".\Z()") for rule in self._rules]
        self._regex = re.compile(b"|".join(branches))

    def match(self, subject: bytes) -> Rule | None:
        match = self._regex.match(subject)
        return self._rules[match.lastindex - 1] if match and match.lastindex else None


def _parse(number: int, line: bytes) -> Rule:
    if (trimmed := line.rstrip(b" ")) != line:
        backslashes = len(trimmed) - len(trimmed.rstrip(b"\\"))
        line = trimmed + b" " * (backslashes % 2)  # an escaped space stays
    pattern = line.removeprefix(b"!").removesuffix(b"/")
    if not pattern or line.startswith(b"#"):
        raise ValueError("no rule")
    segments: list[list[bytes]] = [[]]
    for token in _TOKEN.finditer(pattern.removeprefix(b"/")):
        if token[0] in (b"[", b"\\"):
            raise ValueError("an open bracket or escape")
        if token[0] in (b"/", b"\\/"):
            segments.append([])
        else:
            segments[-1].append(token[0])
    regex = _path_regex(segments)
    return Rule(number, pattern, regex, b"/" in pattern, line.endswith(b"/"), line.startswith(b"!"))


def _path_regex(segments: list[list[bytes]]) -> bytes:
    runs = [b""]
    for number, tokens in enumerate(segments, 1):
        any_folders = len(tokens) == 1 and tokens[0].startswith(b"**")
        if any_folders:
            runs.append(b"")
        if not any_folders or number == len(segments):  # a last ** needs something to match
            runs[-1] += b"(?>%s/)" % _name_regex(tokens)
    return _join(runs, rb"(?:[^/]*+/)*?")


def _name_regex(tokens: list[bytes]) -> bytes:
    runs = [b""]
    for token in tokens:
        if token.startswith(b"*"):
            runs.append(b"")
        elif token.startswith(b"["):
            runs[-1] += _bracket_regex(token[1:-1])
        else:
            runs[-1] += b"[^/]" if token == b"?" else re.escape(token[-1:])
    return _join(runs, b"[^/]*?")


def _join(runs: list[bytes], gap: bytes) -> bytes:
    first, *rest = runs
    return first + b"".join(b"(?>%s%s)" % (gap, run) for run in rest[:-1]) + (gap + rest[-1] if rest else b"")


def _bracket_regex(body: bytes) -> bytes:
    negated, members = body.startswith((b"!", b"^")), b""
    for name, low, high in _MEMBER.findall(body[negated:]):
        members += rb"\x%02x-\x%02x" % (ord(low), ord(max(low, high))) if low else _CLASSES[name]
    return b"(?!/)[%s%s]" % (b"^" * negated, members)
