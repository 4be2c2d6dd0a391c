"""Starting a server, calling it and reading its use of the machine. Linux, standard library only."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter as now
from urllib.parse import urlencode

import mock_model
from peers import PEERS


class Http:
    """One keep-alive connection."""

    def __init__(self, port, headers=()):
        self.conn, self.headers = HTTPConnection("127.0.0.1", int(port), timeout=120), dict(headers)

    def call(self, method, path, body=None, headers=()):
        self.conn.request(method, path, body, {**self.headers, **dict(headers)})
        reply = self.conn.getresponse()
        data = reply.read()
        if reply.status >= 300:
            raise RuntimeError(f"{path}: {reply.status} {data[:300]}")
        return json.loads(data)

    def post(self, path, body, form=False):
        encode, kind = (urlencode, "x-www-form-urlencoded") if form else (json.dumps, "json")
        return self.call("POST", path, encode(body).encode(), {"content-type": f"application/{kind}"})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as s:
        return s.getsockname()[1]


def milliseconds(action):
    start = now()
    action()
    return 1000 * (now() - start)


def status_field(pid, name):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{name}:")[2].split()[0])


def usage(root):
    """(CPU ms, RSS MiB) of a process and its descendants, reaped ones included."""
    table = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            table[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    tree = [root]
    for pid in tree:
        tree += [child for child, stat in table.items() if int(stat[1]) == pid]
    ticks = sum(int(n) for pid in tree for n in table[pid][11:15])
    pages = sum(int(table[pid][21]) for pid in tree)
    return 1000 * ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextmanager
def listening(command, port, ready=lambda: True, **options):
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        deadline = now() + 120
        while True:
            if ready():
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
            if process.poll() is not None or now() > deadline:
                raise RuntimeError(f"did not start (see the log in WORK_DIR): {command}")
            time.sleep(0.005)
        yield process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def timed_run(peer, http, session=None):
    """Milliseconds for one Run; opening the session counts if none is given."""
    start = now()
    text = peer.run(http, session or peer.session(http), "Say hello.")
    if text != mock_model.TEXT:
        raise RuntimeError(f"unexpected answer: {text!r}")
    return 1000 * (now() - start)


@contextmanager
def server(name, work, model_port, state=None, wrapper=(), **settings):
    """A new process, on empty state unless one is given, after its first Run."""
    with tempfile.TemporaryDirectory(dir=work) as scratch, open(work / f"{name}.log", "w") as log:
        state, port = state or Path(scratch), free_port()
        (state / "project").mkdir(exist_ok=True)
        peer = PEERS[name](work, state, port, f"http://127.0.0.1:{model_port}/v1")
        command = [*wrapper, *peer.command()]
        env = {"PATH": os.environ["PATH"], "HOME": str(state), **peer.env, **settings}
        options = {"cwd": state / "project", "env": env, "stdout": log, "stderr": log}
        start = now()
        with listening(
            command, port, lambda: peer.ready_line in Path(log.name).read_text(), **options
        ) as pid:
            timed_run(peer, Http(port, peer.headers))
            yield peer, pid, 1000 * (now() - start)


@contextmanager
def model():
    """The instant model's port."""
    port = free_port()
    with listening([sys.executable, mock_model.__file__, str(port)], port):
        yield port


def report(**row):
    row = {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
    print(json.dumps(row | {"load": round(os.getloadavg()[0], 2)}), flush=True)
