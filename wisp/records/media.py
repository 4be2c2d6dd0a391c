"""Images and PDFs. They are known by their first bytes, because a name or a declared type may be wrong."""

import base64

from wisp.failures import ToolError
from wisp.records.messages import File, Image

# Providers refuse a whole request for one attachment that is too large. These fit the strictest, Anthropic.
MAX_IMAGE_BYTES = 3_750_000  # 5 MB as base64
MAX_IMAGE_PIXELS = 8000  # on each side
MAX_PDF_BYTES = 10_000_000  # two still fit in a request of 32 MB

PDF = "application/pdf"
_SIGNATURES = {
    b"\x89PNG\r\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
    b"%PDF-": PDF,
}


def type_of(data: bytes) -> str | None:
    """The media type of an image or a PDF. Twelve bytes are enough."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((media_type for start, media_type in _SIGNATURES.items() if data.startswith(start)), None)


def as_part(media_type: str, data: bytes, name: str) -> Image | File:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return Image(url) if media_type.startswith("image/") else File(url, name)


def check_limits(media_type: str, data: bytes) -> None:
    """Raise a ToolError if providers would refuse this."""
    if media_type == PDF:
        if len(data) > MAX_PDF_BYTES:
            raise ToolError(
                f"A PDF can be shown up to {MAX_PDF_BYTES / 1e6:g} MB, and this one is larger. "
                "Extract its text or a few pages, or ask for that."
            )
    elif len(data) > MAX_IMAGE_BYTES or _longest_side(media_type, data) > MAX_IMAGE_PIXELS:
        raise ToolError(
            f"An image can be shown up to {MAX_IMAGE_BYTES / 1e6:g} MB and {MAX_IMAGE_PIXELS} pixels a side, "
            "and this one is larger. Make a smaller or cropped copy, or ask for one."
        )


def _longest_side(media_type: str, data: bytes) -> int:
    """For the formats of screenshots, since one of a whole web page is often too tall. 0 for the others."""
    if media_type == "image/png":
        return max(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
    at = 2
    while media_type == "image/jpeg" and data[at : at + 1] == b"\xff":  # a segment: its marker, its length
        if data[at + 1 : at + 2] in (b"\xc0", b"\xc1", b"\xc2"):  # the frame's header
            return max(int.from_bytes(data[at + 5 : at + 7]), int.from_bytes(data[at + 7 : at + 9]))
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return 0
