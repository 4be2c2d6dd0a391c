"""Reads the lists of MCP servers that Claude Desktop, Claude Code, Codex, Cursor and VS Code keep.

All have much the same kind of entry, and differ in where the entries are:

    mcpServers                   Claude Desktop, Claude Code and Cursor
    projects.PATH.mcpServers     Claude Code's ~/.claude.json, for one folder
    servers, with inputs         VS Code's mcp.json; in its settings.json both are under `mcp`
    at the top                   a plugin's .mcp.json
    mcp_servers                  Codex's config.toml, the only one that is not JSON

These files hold secrets, so a message gives a place and never quotes a value.
"""

import json
import os
import re
import tomllib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from wisp.cli.exits import FAILED, Exit
from wisp.text.decoding import decode
from wisp.text.jsontext import STRING, Json

MAX_FILE_BYTES = 64 * 2**20  # Claude Code has kept whole conversations in its file
MAX_SERVERS = 256

_COMMENT = re.compile(rf"({STRING})|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)|\xa0")  # or a space pasted from the web
_TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*+[]}}])")
# By the start of the parser's own message.
_FIXES = {
    "Expecting ','": "add a comma before this, or close the bracket that is still open",
    "Expecting ':'": "put a colon after the name",
    "Expecting property": 'put a name in straight double quotes (") here, or close the bracket',
    "Expecting value": 'put a value here, with text in straight double quotes (")',
    "Extra data": "keep everything inside one pair of braces",
    "Invalid \\": "write each backslash twice",
    "Invalid control": "close the quotes, or write a tab as \\t and a new line as \\n",
    "Unterminated": "close the quotes",
}
_KINDS = {dict: "an object, in { }", list: "a list, in [ ]", str: "text, in quotes", bool: "true or false"}
_TEXT_KEYS = ("type", "command", "cwd", "envFile", "url", "bearer_token_env_var")
_ENV_LINE = re.compile(
    r"""[ \t]*+(?:(?:export[ \t]++)?(?P<name>[\w.-]++)[ \t]*+=[ \t]*+"""
    r"""(?:"(?P<double>(?:[^"\\]|\\[\s\S])*+)"|'(?P<single>[^']*+)'|(?P<bare>(?!["'])(?:[^#\n]|(?<=\S)#)*+))"""
    r""")?[ \t]*+(?:#.*)?\n"""
)


@dataclass(frozen=True)
class Entry:
    name: str
    fields: Json  # as written, with the types checked; `args`, `env` and `headers` are there and hold text
    skipped: str = ""  # why the file itself leaves it out, or what is wrong with it
    is_broken: bool = False


@dataclass(frozen=True)
class ServerList:
    entries: list[Entry]
    inputs: dict[str, Json]  # by id
    workspace: str  # the folder that `${workspaceFolder}` and relative paths stand for
    has_variables: bool
    project: str  # that `${CLAUDE_PROJECT_DIR}` stands for, which a plugin's own folder is not


class _Object(dict[str, Any]):
    """Knows its repeated keys. They are left by pasting, and JSON would drop all but the last in silence."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = {key for key, count in counts.items() if count > 1}


def read(path: str, project: str) -> ServerList:
    """Raises Exit, with the place and the fix, if the file is broken, or each of its entries is."""
    is_toml = path.lower().endswith(".toml")
    try:
        top = _check((_parse_toml if is_toml else _parse)(read_text(path)), dict, "the file")
        holder = _get(top, "mcp", dict, "") or top
        entries = _entries(top, "mcpServers", "") + _entries(top, "mcp_servers", "")
        entries += _entries(holder, "servers", "" if holder is top else "mcp.")
        entries = _with_projects(entries, _get(top, "projects", dict, "") or {}, project)
        if are_at_top := not (entries or is_toml) and any(map(_looks_like_entry, top.values())):
            entries = _entries_of(top, "")
        inputs = [_check(each, dict, "each of inputs") for each in _get(holder, "inputs", list, "") or ()]
        by_id = {_get(each, "id", str, "inputs[]."): each for each in inputs}
        if not entries:
            where = "[mcp_servers.NAME] tables" if is_toml else 'an object under "mcpServers" or "servers"'
            raise ValueError(f"it lists no server: put them in {where}")
        if all(entry.is_broken for entry in entries):
            raise ValueError(entries[0].skipped)
        if len(entries) > MAX_SERVERS:
            raise ValueError(f"it lists more than {MAX_SERVERS} servers: split it")
    except ValueError as error:
        raise Exit(FAILED, f"{path}: {error}. Nothing was added.") from None
    # Claude Desktop and Codex have no variables, so a `${NAME}` there is meant for the server or its shell.
    has_variables = not is_toml and os.path.basename(path) != "claude_desktop_config.json"
    workspace = _workspace(path) or project
    is_plugin = are_at_top or os.path.isdir(os.path.join(workspace, ".claude-plugin"))
    return ServerList(entries, by_id, workspace, has_variables, project if is_plugin else workspace)


def read_text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return re.sub("\r\n?", "\n", decode(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8: save the file as UTF-8") from None


def parse_env(text: str) -> dict[str, str]:
    """The variables of an `envFile`."""
    env, at, text = {}, 0, text + "\n"
    while at < len(text):
        if not (line := _ENV_LINE.match(text, at)):
            number = text.count("\n", 0, at) + 1
            raise ValueError(f"line {number} is not NAME=VALUE, or leaves a quote open")
        if line["double"]:
            env[line["name"]] = re.sub(
                r'\\([n"\\])', lambda found: found[1].replace("n", "\n"), line["double"]
            )
        elif line["name"]:
            env[line["name"]] = line["single"] or (line["bare"] or "").rstrip()
        at = line.end()
    return env


def _parse(text: str) -> object:
    for pattern in (_COMMENT, _TRAILING_COMMA):  # blanked out, so that an error's line and column stay true
        text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
    try:
        # Every number here ends up as text, so it is kept as it was written.
        return json.loads(text, object_pairs_hook=_Object, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        fix = next((fix for start, fix in _FIXES.items() if error.msg.startswith(start)), "this is not JSON")
        if not text.lstrip().startswith("{"):
            fix = "the file must start with { and end with }"
        raise ValueError(f"line {error.lineno}, column {error.colno}: {fix}") from None
    except RecursionError:
        raise ValueError("it nests too deeply to be a list of servers") from None


def _parse_toml(text: str) -> object:
    try:
        return tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:  # its message may quote the file
        place = re.search(r"\(at (line \d+, column \d+)\)$", str(error))
        raise ValueError(f"{place[1] if place else 'its end'}: this is not valid TOML") from None
    except RecursionError:
        raise ValueError("it nests too deeply to be a list of servers") from None


def _looks_like_entry(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("command", "url"))


def _with_projects(entries: list[Entry], projects: Json, project: str) -> list[Entry]:
    """Add the servers that Claude Code keeps for each folder. Those for `project` hide their namesakes."""
    others = []
    for root in projects:
        settings, place = _get(projects, root, dict, "projects.") or {}, f"projects.{_quoted(root)}."
        own = _entries(settings, "mcpServers", place)
        if "\0" not in root and os.path.realpath(root) == project:
            off = _get(settings, "disabledMcpServers", list, place) or ()
            merged = {each.name: each for each in entries + own}.values()
            entries = [Entry(e.name, e.fields, "it is disabled") if e.name in off else e for e in merged]
        else:
            why = f"it is for {root}: import with that as --project"
            others += [Entry(each.name, each.fields, why) for each in own]
    return entries + others


def _entries(parent: Json, key: str, place: str) -> list[Entry]:
    return _entries_of(_get(parent, key, dict, place) or {}, f"{place}{key}.")


def _entries_of(servers: Json, place: str) -> list[Entry]:
    entries = []
    for name, value in servers.items():
        if isinstance(value, str):  # which is how people write a comment in plain JSON
            continue
        try:
            entries.append(_entry(name, _get(servers, name, dict, place) or {}, f"{place}{_quoted(name)}."))
        except ValueError as error:
            entries.append(Entry(name, {}, str(error), is_broken=True))
    return entries


def _entry(name: str, written: Json, place: str) -> Entry:
    if _get(written, "disabled", bool, place) or _get(written, "enabled", bool, place) is False:
        return Entry(name, {}, "it is disabled")
    fields = written | {key: _get(written, key, str, place) for key in _TEXT_KEYS}
    fields["args"] = [
        _text(each, f"each of {place}args") for each in _get(written, "args", list, place) or ()
    ]
    # Each is a name, or a table that also says on which machine Codex should read it.
    fields["env_vars"] = [
        _check(each.get("name") if isinstance(each, dict) else each, str, f"each of {place}env_vars")
        for each in _get(written, "env_vars", list, place) or ()
    ]
    for key in ("env", "headers", "http_headers", "env_http_headers"):
        table = _get(written, key, dict, place) or {}
        values = {each: _get(table, each, object, f"{place}{key}.") for each in table}
        fields[key] = {
            k: v if v is None else _text(v, f"{place}{key}.{_quoted(k)}") for k, v in values.items()
        }
    fields["headers"] |= fields.pop("http_headers")
    if fields["type"] in (None, "stdio", "http") and bool(fields["command"]) == bool(fields["url"]):
        raise ValueError(f'{place[:-1]} needs either a "command" or a "url"')
    return Entry(name, fields)


def _get(parent: Json, key: str, kind: type, place: str) -> Any:
    """The value, or None if it is missing or null."""
    if isinstance(parent, _Object) and key in parent.repeated:
        raise ValueError(f"{place}{_quoted(key)} is there twice: merge the two, or rename one")
    return None if parent.get(key) is None else _check(parent[key], kind, place + _quoted(key))


def _text(value: object, place: str) -> Any:
    return json.dumps(value) if isinstance(value, bool | int) else _check(value, str, place)


def _check(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{place} must be {_KINDS[kind]}")
    if isinstance(value, str) and re.search(r"[\0\ud800-\udfff]", value):
        raise ValueError(f"{place} holds a NUL or half a character: remove it")
    return value


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else repr(key)


def _workspace(path: str) -> str | None:
    """The folder that the file belongs to, unless it is one of the user's own."""
    folder, name = os.path.split(os.path.abspath(path))
    if os.path.basename(folder) in (".vscode", ".cursor", ".codex", ".claude-plugin"):
        folder = os.path.dirname(folder)
    elif name != ".mcp.json":
        return None
    return None if folder == os.path.expanduser("~") else folder
