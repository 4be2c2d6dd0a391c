"""Keeps a Connector's credentials out of its results. Servers often quote one in an error."""

import re
from collections.abc import Sequence

from wisp.connectors.connector import Endpoint, Program
from wisp.text.jsontext import dumps

# Masking any other value, such as a folder or a time zone, would make results wrong.
_CREDENTIAL_NAME = re.compile(
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|auth(?:orization)?|cookie|_pat|_session)$", re.IGNORECASE
)
_MIN_CHARS = 8


def credentials_of(target: Program | Endpoint) -> list[str]:
    """As they are and as JSON spells them. The longest come first, since one may hold another."""
    given = target.env if isinstance(target, Program) else target.headers
    values = [
        re.sub(r"(?i)^(?:bearer|basic|token) +", "", value.strip())
        for name, value in given.items()
        if _CREDENTIAL_NAME.search(name)
    ]
    forms = {form for value in values if len(value) >= _MIN_CHARS for form in (value, dumps(value)[1:-1])}
    return sorted(forms, key=len, reverse=True)


def mask(text: str, credentials: Sequence[str]) -> str:
    for credential in credentials:
        text = text.replace(credential, "[a secret]")
    return text
