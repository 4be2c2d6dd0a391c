"""A request's input, or a skill and its arguments, as the content of one message. No I/O."""

import base64
from contextlib import suppress
from urllib.parse import unquote, unquote_to_bytes

from wisp.failures import Refusal, invalid
from wisp.jsontext import Json
from wisp.project import Project
from wisp.records import Content
from wisp.sanitize import drop_invisible, frame, sanitize

_SIGNATURES = {
    b"\x89PNG\r\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
    b"%PDF-": "application/pdf",
}


def of_skill(project: Project, name: str, arguments: str) -> Content:
    for skill in project.skills:
        if skill.name == name.removeprefix("/"):
            return Content(skill.message(arguments))
    raise Refusal(400, "unknown_skill", "skill is not one of this Project's: see `wisp skills list`.")


def of_input(given: str | list[Json]) -> Content:
    blocks = [{"type": "text", "text": given}] if isinstance(given, str) else given
    texts: list[str] = []
    parts: list[Json] = []
    for index, block in enumerate(blocks):
        text, attachment = _read(block, f"input[{index}]")
        if foreign := block.get("author") == "third_party":
            text = drop_invisible(text)  # its frame does the rest of the sanitising
        if not text or text.isspace():
            continue
        texts.append(frame("third_party", text) if foreign else text)
        if attachment is None or foreign:
            parts.append({"type": "text", "text": texts[-1]})
        if attachment:
            parts.append(attachment)
    if not texts:
        raise invalid("input must not be empty.")
    return Content("\n\n".join(texts), parts if any(part["type"] != "text" for part in parts) else ())


def _read(block: Json, field: str) -> tuple[str, Json | None]:
    """A block's text or, for one that goes to the model as it is, a placeholder and the part itself."""
    match block["type"]:
        case "image_url":
            return "[image]", {"type": "image_url", "image_url": block["image_url"]}
        case "file":
            return _read_file(block["file"]["filename"], block["file"]["file_data"], block, field)
        case "pdf_text" if block["text"].strip():
            return _document(block.get("filename", "document.pdf"), block["text"], block), None
    return block["text"], None


def _read_file(name: str, encoded: str, block: Json, field: str) -> tuple[str, Json | None]:
    try:
        declared, data = _decode(encoded)
    except ValueError:
        raise invalid(f"{field}.file.file_data must be base64 or a data: URL.") from None
    media = next((media for start, media in _SIGNATURES.items() if data.startswith(start)), None)
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        media = "image/webp"
    if media is None and b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return _document(name, data.decode("utf-8-sig"), block), None
    media = media or declared or "application/octet-stream"
    url, name = f"data:{media};base64,{base64.b64encode(data).decode()}", sanitize(name)
    if media.startswith("image/"):
        return f"[image: {name}]", {"type": "image_url", "image_url": {"url": url}}
    return f"[file: {name}]", {"type": "file", "file": {"filename": name, "file_data": url}}


def _document(name: str, text: str, block: Json) -> str:
    # A third party's block gets a frame of its own, and frames do not nest.
    foreign = block.get("author") == "third_party"
    return f"[file: {name}]\n{text}" if foreign else frame("file", text, name=name)


def _decode(encoded: str) -> tuple[str, bytes]:
    media = ""
    if encoded.startswith("data:"):
        head, encoded = encoded[5:].split(",", 1)
        media = head.partition(";")[0]
        if not head.endswith(";base64"):
            return media, unquote_to_bytes(encoded)
        encoded = unquote(encoded)
    digits = "".join(encoded.split())
    return media, base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
