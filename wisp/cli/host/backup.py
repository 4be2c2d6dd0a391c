"""`wisp backup` and `wisp restore`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from wisp import home
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import add_operand
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import Client
from wisp.failures import WispError
from wisp.store.backup import archive
from wisp.system import disk, shutdown

# One sync of a whole large archive would keep the disk from the Runtime's commits for a second or more.
_PIECES_PER_SYNC = 16 * 2**20 // archive.PIECE_BYTES


def define_backup(parser: ArgumentParser) -> None:
    parser.epilog = "The archive holds conversations and secrets, unencrypted."
    add_operand(parser, "file", "where to save it, outside the home and every Project")
    parser.set_defaults(handler=_backup)


def define_restore(parser: ArgumentParser) -> None:
    add_operand(parser, "file", "an archive from `wisp backup`")
    parser.set_defaults(handler=_restore)


def _backup(args: Namespace) -> None:
    client, path = connect(args), os.path.realpath(home.absolute(args.file))
    folder, name = os.path.split(path)
    if args.file == "-" or (os.path.lexists(path) and not os.path.isfile(path)) or not os.path.isdir(folder):
        raise Exit(USAGE, f"{args.file} must name a file, in a folder that exists")
    shutdown.exit_on_stop_signals(FAILED)  # so that the unfinished file, with its secrets, is removed
    with Spinner("backing up"):
        pieces = _download(client, path)
        first = next(pieces, b"")  # so that nothing is created if the Runtime refuses
        # An earlier backup of this name is replaced only by a whole one.
        temporary = os.path.join(folder, f"{name[:50]}.{os.urandom(8).hex()}.part")
        try:
            with open(temporary, "x+b", opener=disk.private_opener) as file:
                for count, piece in enumerate(chain([first], pieces), 1):
                    file.write(piece)
                    if count % _PIECES_PER_SYNC == 0:
                        disk.sync(file.fileno())
                archive.verify(file)
                disk.sync(file.fileno())
            os.replace(temporary, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
        disk.sync_folder(folder)
    print_result(args, {"file": path, "bytes": os.path.getsize(path)}, path)


def _download(client: Client, path: str) -> Iterator[bytes]:
    with client.open("GET", "/v1/backup", None, None, {"saveTo": path}) as response:
        while piece := response.read(archive.PIECE_BYTES):
            yield piece


def _restore(args: Namespace) -> None:
    from wisp.runs.restore import restore

    home_dir = home.locate(args.home, args.config).home
    had_config = os.path.exists(os.path.join(home_dir, home.CONFIG_FILE))
    with open(home.absolute(args.file), "rb") as file, Spinner("restoring"):
        if not file.seekable():
            raise Exit(USAGE, "the archive is checked before it is used, so it must be a file and not a pipe")
        try:
            cancelled = restore(file, home_dir)
        except WispError as error:
            raise Exit(FAILED, f"nothing was restored: {error}") from None
    print_result(args, {"home": home_dir, "cancelledRuns": cancelled}, f"restored {home_dir}")
    if had_config:
        note(f"The home's own {home.CONFIG_FILE} was kept.")
    note(
        f"Unfinished Runs were cancelled ({cancelled}), failed turns are final, and no old delivery is sent."
    )
    note(
        "All that happened after the backup is forgotten: Rules are as they were, and a key first used since"
        " then would run again. Each Service Token is refused until `wisp tokens enable NAME` or a rotation,"
        " as it may have been revoked meanwhile."
    )
