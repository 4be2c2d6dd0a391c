"""A message's images and files on disk: one blob, in the form in which the HTTP API takes them.

SQLite knows a blob's size without reading it, so what will not be sent need not be loaded.
"""

import json
from collections.abc import Sequence

from wisp.records.messages import File, Image, Part
from wisp.text.jsontext import Json, dumps


def encode(parts: Sequence[Part]) -> bytes | None:
    return dumps(as_blocks(parts)).encode() if parts else None


def decode(stored: bytes | None) -> list[Part]:
    return of_blocks(json.loads(stored)) if stored else []


def as_blocks(parts: Sequence[Part]) -> list[Json]:
    return [_block(part) for part in parts]


def of_blocks(blocks: Sequence[Json]) -> list[Part]:
    return [_part(block) for block in blocks]


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    return {"type": "file", "file": {"filename": part.name, "file_data": part.url}}


def _part(block: Json) -> Part:
    if image := block.get("image_url"):
        return Image(image["url"], image.get("detail"))
    if file := block.get("file"):
        return File(file["file_data"], file["filename"])
    return str(block["text"])
