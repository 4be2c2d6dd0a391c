"""The pattern of `fs_grep`. It is Python's, but models also write grep's, which would quietly match nothing.

What can only be meant as grep means it is translated. What Python reads in another way, such as `\\|`, may be
meant either way, so a search that finds nothing says how the pattern was read.
"""

import re
from collections.abc import Iterator

from wisp.failures import ToolError

_POSIX_CLASSES = {  # what each is within brackets
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"!-~\xa1-\U0010ffff",
    "print": r" -~\xa0-\U0010ffff",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
# As in a UTF-8 locale, these have the letters of every script, for which Python's brackets have no name.
_LETTER_CLASSES = {"alnum": str.isalnum, "alpha": str.isalpha, "lower": str.islower, "upper": str.isupper}
_END_OF_LETTERS = 0x32400

_NAMED = r"\[(?::[^\]]*:|=[^\]]*=|\.[^\]]*\.)\]"  # as in [[:alpha:]], [[=e=]] and [[.comma.]]
_TOKEN = re.compile(rf"(?s)\\.|\[\^?+\]?+(?:{_NAMED}|\\.|[^\]])*+\]|.")  # an escape, a set or a character
_WORD_EDGES = {"[[:<:]]": r"\b(?=\w)", "[[:>:]]": r"\b(?<=\w)"}
_GREP_ESCAPES = {f"\\{sign}": sign for sign in "|(){}+?"}
_GREP_ESCAPES |= {r"\<": r"\b", r"\>": r"\b", r"\`": "^", r"\'": "$"}
_REGEX_ERRORS = (re.error, OverflowError, RecursionError, ValueError)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises ToolError."""
    try:
        return re.compile("".join(map(_translate, _TOKEN.findall(pattern))))
    except _REGEX_ERRORS as error:
        advice = next(doubts(pattern), "Put \\ before a character that is meant as it is.")
        cause = error.msg if isinstance(error, re.error) else error  # a position would be the translation's
        raise ToolError(f"pattern is not a valid regular expression: {cause}. {advice}") from None


def doubts(pattern: str) -> Iterator[str]:
    """Why a pattern that found nothing may not mean what its writer thinks."""
    tokens = _TOKEN.findall(pattern)
    if escapes := dict.fromkeys(token for token in tokens if token in _GREP_ESCAPES):
        meant = "".join(_GREP_ESCAPES.get(token, token) for token in tokens)
        if _is_valid(meant):
            yield f"Unlike grep, Python reads {' '.join(escapes)} as plain text. For grep's meaning: {meant}"
    if {"\n", "\r", r"\n", r"\r"} & {*tokens}:
        yield "Each line is searched alone, without its line end. Search for one line, and use context."
    if re.fullmatch(r"""(?s)/.+/[gimsux]*|(["']).+\1""", pattern):
        yield "The quotes or slashes around the pattern were searched for too."
    if re.match(r"--?[A-Za-z][\w-]* +\S", pattern):
        yield "The pattern takes no options. (?i) first ignores case, and \\b marks the edge of a word."


def _translate(token: str) -> str:
    if token in _WORD_EDGES:
        return _WORD_EDGES[token]
    if re.fullmatch(r"\[:\w+:\]", token) and token[2:-2] in _POSIX_CLASSES | _LETTER_CLASSES:
        raise ToolError(f"A class goes within brackets: write [{token}].")
    if not token.startswith("["):
        return token
    return "[" + re.sub(rf"(?s)\\.|({_NAMED})", _members, token[1:])


def _members(part: re.Match[str]) -> str:
    if not (named := part[1]):
        return part[0]
    name = named.removeprefix("[:").removesuffix(":]")
    if name in _POSIX_CLASSES:
        return _POSIX_CLASSES[name]
    if name not in _LETTER_CLASSES:
        raise ToolError(f"{named} is no class that fs_grep knows. List the characters, as in [a-z].")
    is_member = bytes(map(_LETTER_CLASSES[name], map(chr, range(_END_OF_LETTERS))))
    return "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in re.finditer(b"\1+", is_member))


def _is_valid(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except _REGEX_ERRORS:
        return False
    return True
