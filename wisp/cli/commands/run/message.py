"""Turns the command line of `wisp run` into the body of a request."""

import base64
import os
import sys
from argparse import Namespace
from contextlib import nullcontext
from typing import Any

from wisp.cli.commands.run.grants import grants_of
from wisp.cli.exits import USAGE, Exit
from wisp.cli.terminal.output import note
from wisp.system import pipes
from wisp.text import jsontext
from wisp.text.decoding import as_text, decode

MAX_INPUT_BYTES = 23 * 2**20  # in base64, this is just under the Runtime's limit on a request


def request_of(args: Namespace) -> tuple[str | None, dict[str, Any]]:
    """The id of the Session that is named, if one is, and the Run's request."""
    if [*args.words, *args.file, args.output_schema].count("-") > 1:
        raise Exit(USAGE, "stdin can be read once, so give - only once")
    session_id, prompt = _session_and_prompt(args)
    limits = {
        "maxSteps": args.max_steps,
        "maxTotalTokens": args.max_total_tokens,
        "maxCost": args.max_cost,
        "timeoutMs": args.max_time and max(round(1000 * args.max_time), 1),
    }
    request = _message(args, prompt) | {
        "modelPreference": args.model,
        "idempotencyKey": args.key,
        "confirmationMode": "interactive" if args.interactive else None,
        "whenBusy": "steer" if args.steer else None,
        "outputSchema": _schema(args.output_schema) if args.output_schema else None,
        "grants": grants_of(args),
        "limits": limits if any(limits.values()) else None,
    }
    return session_id, {name: value for name, value in request.items() if value is not None}


def note_unread_stdin(args: Namespace) -> bool:
    """Say so if something was piped in that the command line does not ask for. Returns whether it did."""
    if "-" in (*args.words, *args.file, args.output_schema) or not pipes.has_input(0):
        return False
    note("What is on stdin was not sent. To attach it, add --file -")
    return True


def names_session(words: list[str]) -> bool:
    return bool(words) and words[0].startswith("ses_") and " " not in words[0]


def _session_and_prompt(args: Namespace) -> tuple[str | None, str]:
    words = list(args.words)
    session_id = words.pop(0) if names_session(words) else None
    if len(words) > 1:
        form = 'wisp run [SESSION] "PROMPT"'
        raise Exit(USAGE, f"put the prompt in quotes: {form}; a Session's id starts with ses_")
    if session_id and args.resume:
        raise Exit(USAGE, "name a Session or use --continue, not both")
    if words == ["-"]:
        return session_id, _prompt_on_stdin()
    prompt = words[0] if words else ""
    if jsontext.fix_surrogates(prompt) != prompt:
        note("Some of the prompt is not UTF-8, and was replaced.")
    return session_id, prompt


def _prompt_on_stdin() -> str:
    if (prompt := as_text(_read("-", MAX_INPUT_BYTES))) is None:
        raise Exit(USAGE, 'stdin is not UTF-8 text: convert it, or attach it with wisp run "PROMPT" --file -')
    return prompt


def _message(args: Namespace, prompt: str) -> dict[str, Any]:
    if args.skill and args.file:
        raise Exit(USAGE, "--file cannot go with --skill")
    if args.skill:
        return {"skill": args.skill, "arguments": prompt or None}
    if not (prompt.strip() or args.file):
        raise Exit(USAGE, 'there is no prompt: wisp run "PROMPT"')
    blocks: list[Any] = [{"type": "text", "text": prompt}]
    max_bytes = MAX_INPUT_BYTES - len(prompt)
    for path in args.file:
        max_bytes -= len(data := _read(path, max_bytes))
        name = "stdin" if path == "-" else os.path.basename(path)
        attachment = {"filename": name, "file_data": base64.b64encode(data).decode()}
        blocks.append({"type": "file", "file": attachment})
    return {"input": blocks if args.file else prompt}


def _schema(path: str) -> dict[str, Any]:
    try:
        schema = jsontext.loads(decode(_read(path, MAX_INPUT_BYTES)))
    except UnicodeDecodeError:
        raise Exit(USAGE, f"{path} is not usable JSON: it is not UTF-8") from None
    except ValueError as error:
        raise Exit(USAGE, f"{path} is not usable JSON: {error}") from None
    if not isinstance(schema, dict):
        raise Exit(USAGE, f'{path} must hold a JSON Schema, like {{"type": "object", ...}}')
    return schema


def _read(path: str, max_bytes: int) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(os.path.expanduser(path), "rb") as file:
            data = file.read(max(max_bytes, 0) + 1)
    except OSError as error:
        raise Exit(USAGE, f"{path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise Exit(USAGE, f"the prompt and its files are over {MAX_INPUT_BYTES // 2**20} MiB")
    return data
