"""Hides what looks like a secret in the config, or in a server's command line or URL."""

import re
from typing import Any

from wisp import config
from wisp.text.jsontext import Json

HIDDEN = "***"
_SECRET_NAME = (
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd|auth(?:orization)?|credentials?|cookie|\bpat)"
)
# A credential may have been put into proxyHeaders or modelParams too. `tokens` are a count.
_SECRET_KEY = re.compile(rf"(?!tokens){_SECRET_NAME}", re.IGNORECASE)
_SECRET_FLAG = rf"(?<!\S)(?!--no-)-[\w-]{{0,40}}{_SECRET_NAME}"
# In each, what follows the first group is hidden.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",  # a URL's user and password
        r"([?&][\w.-]++=)[^\s&]+",  # a value in its query
        rf"""({_SECRET_NAME}["']?[=:]\s*+)(?:"[^"]*"|'[^']*'|(?:(?:bearer|basic|token) )?[^\s;&]+)""",
        rf"((?:{_SECRET_FLAG}|bearer) +)\S+",  # within a shell's command
        r"(^|[^a-z\d])(?=[a-z]*+\d)[a-z\d]{16}[\w-]*",  # a long run of letters and digits
        r"(\b)[\da-f]{8}(?:-[\da-f]{4}){4}[\da-f]{8}",  # a UUID
    )
]


def mask(text: str, *, is_script: bool = False) -> str:
    """In a shell's script, what could run a command stays in view, since the person is to agree to it."""

    def hide(found: re.Match[str]) -> str:
        hidden = found[0].removeprefix(found[1])
        return found[0] if is_script and re.search("[$`;|&<>]", hidden) else f"{found[1]}{HIDDEN}"

    for pattern in _SECRETS:
        text = pattern.sub(hide, text)
    return text


def mask_arguments(words: list[str]) -> list[str]:
    return [
        HIDDEN
        if re.fullmatch(_SECRET_FLAG, before, re.IGNORECASE) and word[:2] != "--"
        else mask(word, is_script=bool(re.fullmatch("-[a-z]*c|/[cCkK]", before)))
        for before, word in zip(["", *words], words, strict=False)
    ]


def redact(values: Json) -> Json:
    """`values` as they may be printed. An unknown key is hidden too, since it may be a misspelt secret's."""
    return {
        key: _redact(key, value) if key in config.KEYS or key == "$schema" else HIDDEN
        for key, value in values.items()
    }


def _redact(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_KEY.search(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: _redact(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact(name, item) for item in value]
    if isinstance(value, str) and "://" in value:  # an address's password and query
        return re.sub(r"(?<=://).*(?=@)|(?<=\?).+", HIDDEN, value)
    return value
