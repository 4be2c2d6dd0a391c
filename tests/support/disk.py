"""A folder that behaves as a disk which can fail, fill up or lose power.

Processes write to it as to any folder, but disk.c reports each of their syncs here. So every file and folder
has two contents: the present one, which a kill leaves, and the one at its last sync, which a power cut
leaves. A folder's content is its names, so a creation, a rename or an unlink lasts only once that folder is
synced. That is all that POSIX promises, and less than most file systems give.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from tests.support.counterparts import need

# How a sync goes: it works, it fails with EIO, or it works and later writes fail with ENOSPC.
OK, ERROR, THEN_FULL = b"K", b"E", b"F"

# SQLite's default depends on how it was built, so only a setting that Wisp makes itself may count.
_WEAKEST_SQLITE = """
import sqlite3
def connect(*args, connect=sqlite3.connect, **options):
    connection = connect(*args, **options)
    connection.execute("PRAGMA synchronous = OFF")
    return connection
sqlite3.connect = connect
"""


class Inode:
    """A file, whose content is bytes, or a folder, whose content maps names to Inodes."""

    def __init__(self, is_folder):
        self.empty = {} if is_folder else b""


class Image(NamedTuple):
    """A disk at one moment. `present` and `synced` map each Inode to a content."""

    root: Inode
    present: dict
    synced: dict

    def after_power_cut(self, rng=None):
        """With `rng`, the kernel had written out a random part of what was not synced."""
        left = {}

        def settle(inode):
            content = self.synced.get(inode, inode.empty)
            if rng and (present := self.present.get(inode, content)) != content:
                content = _part_way(content, present, rng)
            left[inode] = content
            if isinstance(content, dict):
                for child in content.values():
                    settle(child)

        settle(self.root)
        return Image(self.root, left, left)


def _part_way(old, new, rng):
    if isinstance(old, dict):
        names = {name: rng.choice([old, new]).get(name) for name in sorted(old | new)}
        return {name: inode for name, inode in names.items() if inode}
    cut = rng.randint(len(old) if new.startswith(old) else 0, len(new))
    return rng.choice([new, new[:cut] + old[cut:]])


class Disk:
    """Use it in a `with`, and start processes with `env`. It starts with all that `root` holds synced.

    `on_sync` is called with a path while the sync of that path waits, and returns how the sync goes.
    """

    def __init__(self, root, scratch):
        need(sys.platform == "linux" and shutil.which("cc"), "needs Linux and a C compiler")
        library, name = scratch / "disk.so", f"wisp-disk-{secrets.token_hex(8)}"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        (scratch / "sitecustomize.py").write_text(_WEAKEST_SQLITE)
        self.root, self.on_sync = root, lambda _: OK
        self.env = {"LD_PRELOAD": library, "DISK_ROOT": root, "DISK_SOCKET": name}
        self.env["PYTHONPATH"] = f"{Path(__file__).parents[2]}:{scratch}"
        self._inodes, self._open, self._synced = {}, [], {}
        self._lock = threading.RLock()
        self._synced = self.image().present
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self._forget()

    def image(self):
        present = {}

        def read(path):
            inode = self._inode(path)
            present[inode] = self._content(path)
            if isinstance(present[inode], dict):
                for name in present[inode]:
                    read(path / name)
            return inode

        with self._lock:
            return Image(read(self.root), present, dict(self._synced))

    def restore(self, image):
        """Go back to that moment. What was not synced then is still not."""

        def write(path, inode):
            if isinstance(content := image.present[inode], dict):
                path.mkdir()
                for name, child in content.items():
                    write(path / name, child)
            else:
                path.write_bytes(content)
            self._inode(path, inode)

        with self._lock:
            self._forget()
            shutil.rmtree(self.root)
            write(self.root, image.root)
            self._synced = dict(image.synced)

    def sync(self, path):
        with self._lock:
            self._synced[self._inode(path)] = self._content(path)

    def _serve(self):
        while True:
            try:
                peer, _ = self._listener.accept()
            except OSError:
                return
            with peer, self._lock, suppress(OSError):  # the process was killed meanwhile
                if report := peer.recv(64).decode():
                    scope, descriptor = report[0], Path(report[1:])
                    if (answer := self.on_sync(descriptor.readlink())) != ERROR:
                        self.sync(descriptor)
                        if scope == "*":
                            self._synced |= self.image().present
                    peer.send(answer)

    def _content(self, path):
        if path.is_dir():
            return {name: self._inode(path / name) for name in os.listdir(path)}
        return path.read_bytes()

    def _inode(self, path, known=None):
        if (status := path.stat()).st_ino not in self._inodes:
            self._open.append(os.open(path, os.O_PATH))  # so that no later file gets its number
            self._inodes[status.st_ino] = known or Inode(S_ISDIR(status.st_mode))
        return self._inodes[status.st_ino]

    def _forget(self):
        while self._open:
            os.close(self._open.pop())
        self._inodes.clear()
