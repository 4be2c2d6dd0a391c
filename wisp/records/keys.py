"""What is kept of a key once the Run or the Session that it named has gone."""

import hashlib
import os

_RANDOM_PREFIX = "wisp-run:"
RANDOM_KEY_GLOB = _RANDOM_PREFIX + "[0-9a-f]" * 32


def random_key() -> str:
    """A key that only this process knows. Nobody can send it later, so its hash is not kept for ever."""
    return _RANDOM_PREFIX + os.urandom(16).hex()


def key_digest(caller_id: str, key: str) -> bytes:
    """A key may name a person, so only its hash outlasts an erasure."""
    prefix = caller_id.encode() + b"\xff" if caller_id else b""  # no UTF-8 text holds that byte
    return hashlib.sha256(prefix + key.encode()).digest()
