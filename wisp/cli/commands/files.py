"""`wisp files`: send a file to a Session's Project, or fetch one from it."""

import hashlib
import os
import shutil
import stat
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import BinaryIO

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import Actions, add_operand, nonempty
from wisp.cli.terminal.output import print_result
from wisp.client.api import MAX_FILE_BYTES, Client, quote_segment
from wisp.client.errors import ApiError
from wisp.system import disk, shutdown


def define_files(parser: ArgumentParser) -> None:
    actions = Actions(parser)
    put = actions.add("put", _put, "send a file to a Session's Project")
    get = actions.add("get", _get, "fetch a file from a Session's Project")
    for action in (put, get):
        add_operand(action, "session", "the Session's id")

    add_operand(put, "file", "the file to send")
    add_operand(put, "path", "its path in the Project (default: its name)", nargs="?")
    replacing = put.add_mutually_exclusive_group()
    replacing.add_argument("--if-match", type=nonempty, metavar="ETAG", help="replace a file with this ETag")
    replacing.add_argument("--force", action="store_true", help="replace whatever file is there")

    add_operand(get, "path", "its path in the Project")
    add_operand(get, "file", "where to save it, or - for stdout (default: its name)", nargs="?")
    get.add_argument("--force", action="store_true", help="replace whatever file is there")


def _route(session: str, path: str) -> str:
    return f"/v1/sessions/{quote_segment(session)}/files/{quote_segment(path)}"


def _put(args: Namespace) -> None:
    if args.file == "-" or not stat.S_ISREG(os.stat(args.file).st_mode):
        raise Exit(USAGE, f"{args.file} must be a regular file")
    if os.path.getsize(args.file) > MAX_FILE_BYTES:
        raise Exit(USAGE, f"{args.file} is over {MAX_FILE_BYTES // 2**20} MiB")
    if not ((args.if_match or "").isascii() and (args.if_match or "").isprintable()):
        raise Exit(USAGE, "--if-match takes an ETag, as `wisp files get --json` prints it")
    path = args.path or ""
    if not path or path.endswith("/"):
        path += os.path.basename(args.file)
    with open(args.file, "rb") as file:
        answer = _send(connect(args), args, _route(args.session, path), file)
    print_result(args, answer, str(answer["path"]))


def _send(client: Client, args: Namespace, route: str, file: BinaryIO) -> dict[str, object]:
    try:
        return client.upload(route, file, args.if_match)
    except ApiError as error:
        if error.status != 412 or args.if_match:
            raise
        if not args.force:
            raise Exit(FAILED, "the Project has that file already: --force replaces it") from None
    return client.upload(route, file, "*")


def _get(args: Namespace) -> None:
    if args.file == "-" and args.json:
        raise Exit(USAGE, "--json and - would both write to stdout")
    with closing(connect(args).download(_route(args.session, args.path))) as pieces:
        if args.file == "-":
            sys.stdout.buffer.writelines(pieces)
            return
        target = args.file or os.curdir
        if os.path.isdir(target):
            target = os.path.normpath(os.path.join(target, os.path.basename(args.path)))
        digest = hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for piece in pieces:
                digest.update(piece)
                yield piece

        save(hashed(), target, replace=args.force)
    saved = {"file": target, "bytes": os.path.getsize(target), "etag": f'"{digest.hexdigest()}"'}
    print_result(args, saved, target)


def save(pieces: Iterable[bytes], target: str, replace: bool) -> None:
    """The file appears whole or not at all."""
    path = os.path.realpath(target)
    folder = os.path.dirname(path)
    if target.endswith(("/", os.sep)) or not os.path.isdir(folder):
        raise Exit(USAGE, f"{target} must name a file, in a folder that exists")
    _check_room(target, replace)
    shutdown.exit_on_stop_signals(FAILED)  # so that the unfinished file is removed
    temporary = os.path.join(folder, f".wisp-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            file.writelines(pieces)
            file.flush()
            disk.sync(file.fileno())
        _check_room(target, replace)  # again, as a download takes time
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _check_room(target: str, replace: bool) -> None:
    if os.path.exists(target) and not os.path.isfile(target):
        raise Exit(USAGE, f"{target} is not a regular file")
    if os.path.lexists(target) and not replace:
        raise Exit(FAILED, f"{target} exists already: --force replaces it")
