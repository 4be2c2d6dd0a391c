"""A generous guess at how many tokens something takes, since Wisp has no model's tokeniser. No I/O."""

BYTES_PER_TOKEN = 3  # English prose has about four; code, digits and other scripts have fewer
_ATTACHMENT_TOKENS = 1000


def tokens(value: object) -> int:
    """For a text, or a provider's messages."""
    return weight(value) // BYTES_PER_TOKEN


def weight(value: object) -> int:
    """In bytes, which add up without rounding."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    if isinstance(value, dict):
        if len(value) == 2 and "content" in value:  # most messages, by the short way
            return 24 + weight(value["content"])
        if "image_url" in value or "file" in value:
            return _ATTACHMENT_TOKENS * BYTES_PER_TOKEN
        return sum(map(weight, value.values())) + 8 * len(value)
    return sum(map(weight, value)) if isinstance(value, list) else 0
