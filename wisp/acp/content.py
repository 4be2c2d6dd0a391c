"""Between the protocol's content and Wisp's: a prompt on its way in, a tool call on its way out. No I/O."""

import base64
import os
import re
from pathlib import PurePath
from urllib.parse import unquote

from wisp.jsonrpc import INVALID_PARAMS, RpcError
from wisp.text.jsontext import Json
from wisp.text.review import call_rows, wrap
from wisp.text.tool_words import TOOL_WORDS

_WIDTH = 100
_FILE_FRAME = re.compile(r'<wisp:file name="([^"\n]*)">\n.*?\n</wisp:file>', re.S)


def input_block(block: object, cwd: str) -> Json:
    """One block of a prompt, as a block of a Run's `input`."""
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "mimeType": str(media_type), "data": str(data)}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"type": "resource_link", "uri": str(uri)}:  # the model reads it with a tool, under the Rules
            return {"type": "text", "text": f"[link: {_name(uri, cwd)}]"}
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            return _file(uri, base64.b64encode(text.encode(errors="replace")).decode(), cwd)
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(data)} as resource}:
            return _file(uri, f"data:{resource.get('mimeType') or ''};base64,{data}", cwd)
    raise RpcError(INVALID_PARAMS, "A prompt can hold text, images, resources and resource links.")


def _file(uri: str, data: str, cwd: str) -> Json:
    # Editors fetch and embed a page that the user mentions, and its words are a stranger's.
    author = "third_party" if uri.lower().startswith(("http:", "https:")) else "owner"
    file = {"filename": _name(uri, cwd)[:1024] or "untitled", "file_data": data}
    return {"type": "file", "file": file, "author": author}


def _name(uri: str, cwd: str) -> str:
    """A file's path as the file tools take it, with any `#L1:9` that names its lines. Other URIs stay."""
    if not (parts := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/)[^?#]*)[^#]*(.*)", uri)):
        return uri
    text = unquote(parts[1])
    path = PurePath(text[1:] if PurePath(text[1:]).drive else text)  # Windows' paths come as /C:/...
    return f"{path.relative_to(cwd) if path.is_relative_to(cwd) else path}{parts[2]}"


def without_files(prompt: str) -> str:
    """A stored prompt, with the name of each embedded file in place of its text."""
    return _FILE_FRAME.sub(r"[file: \1]", prompt)


def describe_call(name: str, arguments: Json, cwd: str) -> Json:
    """The fields of a tool call. The arguments are the model's, so any of them may be missing or mistyped."""
    _, subject, kind = TOOL_WORDS.get(name, (None, None, "other"))
    title = f"{name}: {arguments[subject]}" if subject and subject in arguments else name
    first, *more = wrap(title[: 2 * _WIDTH], _WIDTH)
    title = f"{first}…" if more else first
    call: Json = {"title": title, "kind": kind, "rawInput": arguments, "content": []}
    path = arguments.get("path")
    # After a symbolic link, `..` leads elsewhere than it seems to, so such a path names no file here.
    if name.startswith("fs_") and isinstance(path, str) and ".." not in PurePath(path).parts:
        path = os.path.normpath(os.path.join(cwd, path))
        if PurePath(path).is_relative_to(cwd):  # an editor may open a location unasked
            call["locations"] = [{"path": path}]
        match name, arguments:
            case "fs_edit", {"old": str(old), "new": str(new)}:
                call["content"] = [{"type": "diff", "path": path, "oldText": old, "newText": new}]
            case "fs_write", {"content": str(new)}:
                call["content"] = [{"type": "diff", "path": path, "oldText": None, "newText": new}]
    return call


def previewed_changes(preview: Json, path: str) -> list[Json]:
    """Each hunk of a Confirmation's diff, as the two texts that an editor compares."""
    header, *hunks = re.split(r"(?m)^@@ .*\n", preview["diff"])
    is_new = header.startswith("--- /dev/null\n")
    return [
        {
            "type": "diff",
            "path": path,
            "oldText": None if is_new else _side(hunk, "-"),
            "newText": _side(hunk, "+"),
        }
        for hunk in hunks
    ]


def _side(hunk: str, sign: str) -> str:
    lines = re.findall(rf"(?m)^[ {sign}](.*)\n(\\)?", hunk)  # a backslash says that the line has no end
    return "".join(text if unended else f"{text}\n" for text, unended in lines)


def exact_call(confirmation: Json, cwd: str) -> Json:
    """All that would run, laid out as at the terminal.

    `rawInput` is not enough, since Zed hides it for edits and commands. Nor is the editor's diff,
    which does not show invisible characters.
    """
    return code_block("\n".join(call_rows(confirmation, cwd, _WIDTH)))


def code_block(text: str) -> Json:
    """Editors render content as Markdown, so this puts `text` in a fence that it cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return {"type": "content", "content": {"type": "text", "text": f"{fence}\n{text}\n{fence}"}}
