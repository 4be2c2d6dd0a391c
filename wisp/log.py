"""The log. It holds no conversation content, and writing to it never waits for a reader.

A line is an event name and plain fields. An exception gives its type and frames, never its text.

Stderr may be a pipe or socket that nobody reads, or a terminal stopped with Ctrl-S, and an ordinary write
to it would freeze the event loop. It cannot be made non-blocking, because the parent process shares that
flag. So every line goes into a queue, and a thread writes it out. Once the queue is full, new lines are
dropped until it has emptied, and then one `log.dropped` line says how many are missing.

A regular file has no reader to wait for, so its lines skip the queue unless the disk is full. That spares
each Run the waking of a thread, and a killed process has written its last line.
"""

import atexit
import io
import json
import logging
import os
import stat
import sys
import threading
import time
import traceback
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from queue import SimpleQueue
from typing import Any, cast

from wisp import metrics
from wisp.failures import first_cause
from wisp.system import disk

Field = str | int | float | bool | None

MAX_FILE_BYTES = 5 * 2**20
MAX_BACKLOG_BYTES = 2**20
EXIT_TIMEOUT_SECONDS = 2  # how long an exiting process waits for its backlog to be read
_RETRY_SECONDS = 1
_MAX_FRAMES = 64  # keeps a line short enough for a pipe to take it in one piece

run_id: ContextVar[str | None] = ContextVar("run_id", default=None)
_logger = logging.getLogger("wisp")


def setup(level: str, log_format: str, file: str | None = None) -> None:
    """Log to stderr, or to `file` and one older `file.1`, each of at most MAX_FILE_BYTES."""
    _formatter.as_json = log_format == "json"
    backlog = _Backlog(_LogFile(file, maxBytes=MAX_FILE_BYTES, backupCount=1)) if file else _stderr_backlog()
    handler = QueueHandler(cast(Any, backlog))
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.raiseExceptions = False  # it would print the record that it could not write
    logging.captureWarnings(True)
    # Python's own hooks would print these exceptions with their text.
    threading.excepthook = lambda failure: error("thread.crashed", failure.exc_value)
    sys.unraisablehook = lambda failure: error("cleanup.failed", failure.exc_value)
    _logger.setLevel(level.upper())


def make_stderr_nonblocking() -> None:
    """Send whatever is printed to `sys.stderr`, such as a fatal error, through the backlog as well."""
    raw: Any = _QueuedStderr()  # TextIOWrapper needs less of a buffer than its annotation asks for
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, "backslashreplace", line_buffering=True)


def debug(event: str, **fields: Field) -> None:
    _write(logging.DEBUG, event, fields)


def info(event: str, **fields: Field) -> None:
    _write(logging.INFO, event, fields)


def warning(event: str, **fields: Field) -> None:
    _write(logging.WARNING, event, fields)


def error(event: str, cause: BaseException | None = None, **fields: Field) -> None:
    _write(logging.ERROR, event, fields | _diagnostics(cause))


def _write(level: int, event: str, fields: dict[str, Field]) -> None:
    _logger.log(level, event, extra={"fields": {"runId": run_id.get(), **fields}})


def _diagnostics(cause: BaseException | None) -> dict[str, Field]:
    if cause is None:
        return {}
    cause = first_cause(cause)
    frames = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}:{frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(cause.__traceback__)
    ]
    return {"exception": type(cause).__name__, "frames": " ".join(frames[-_MAX_FRAMES:])}


class _Formatter(logging.Formatter):
    as_json = False

    def format(self, record: logging.LogRecord) -> str:
        if record.name == _logger.name:
            return self.line(record.created, record.levelname.lower(), record.msg, vars(record)["fields"])
        # A library's message is left out, because it may quote anything.
        fields = {"logger": record.name, **_diagnostics(record.exc_info[1] if record.exc_info else None)}
        return self.line(record.created, record.levelname.lower(), "library.message", fields)

    def line(self, created: float, level: str, event: str, fields: dict[str, Field]) -> str:
        fields = {name: value for name, value in fields.items() if value is not None}
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
        if self.as_json:
            text = json.dumps({"at": at, "level": level, "event": event, **fields})
        else:
            text = " ".join([at, level, event, *(f"{name}={_quote(v)}" for name, v in fields.items())])
        return f"{text}\n"


_formatter = _Formatter()


def _quote(value: Field) -> str:
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value)


class _Backlog(QueueListener):
    """Takes records from any thread, and gives them to `output` in order. Each `msg` is whole lines."""

    def __init__(self, output: "logging.StreamHandler[Any]") -> None:
        super().__init__(SimpleQueue(), output)
        output.terminator = ""
        output.handleError = lambda record: metrics.LOG_LINES_DROPPED.add()  # type: ignore[method-assign]
        self._output = output
        self._is_file = stat.S_ISREG(os.fstat(output.stream.fileno()).st_mode)
        self._records = 0  # those that are queued or being written
        self._size = 0  # of those
        self._dropped = 0  # lines since the backlog became full
        self._changed = threading.Condition()
        self.start()
        atexit.unregister(logging.shutdown)  # it would wait for a stalled write without limit
        atexit.register(self._wait_until_empty)

    def put_nowait(self, record: logging.LogRecord) -> None:
        with self._changed:
            if self._dropped or self._size >= MAX_BACKLOG_BYTES:
                count = record.msg.count("\n")
                self._dropped += count
                metrics.LOG_LINES_DROPPED.add(amount=count)
            elif self._records or not self._is_file:
                self._enqueue(record)
            else:
                self._output.handle(record)
                if self._is_disk_full():  # the thread will finish the line
                    self._enqueue(logging.makeLogRecord({"msg": ""}))

    def put_text(self, lines: str) -> None:
        self.put_nowait(logging.makeLogRecord({"msg": lines}))

    def handle(self, record: logging.LogRecord) -> None:
        """Runs in the listener's thread."""
        self._output.handle(record)
        while self._is_disk_full():
            time.sleep(_RETRY_SECONDS)
            with suppress(OSError):
                self._output.stream.write("")
        with self._changed:
            self._records -= 1
            self._size -= len(record.msg)
            if self._dropped and not self._records:
                count, self._dropped = self._dropped, 0
                self.put_text(_formatter.line(time.time(), "warning", "log.dropped", {"lines": count}))
            self._changed.notify_all()

    def _enqueue(self, record: logging.LogRecord) -> None:
        self._records += 1
        self._size += len(record.msg)
        self.queue.put_nowait(record)

    def _is_disk_full(self) -> bool:
        return bool(self._output.stream and self._output.stream.unwritten)

    def _wait_until_empty(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._records, EXIT_TIMEOUT_SECONDS)


class _LineFile(io.FileIO):
    """Takes text. What a full disk refuses is kept in `unwritten`, and goes first in the next write.

    Python's own text files would lose it, and they abort an exit while a write is stalled.
    """

    unwritten = b""

    def write(self, text: Any) -> int:
        rest, self.unwritten = self.unwritten + text.encode(errors="surrogateescape"), b""
        while rest:
            try:
                rest = rest[os.write(self.fileno(), rest) :]
            except BlockingIOError:  # the parent has made the descriptor non-blocking
                disk.wait_writable(self.fileno())
            except OSError as failure:
                if failure.errno not in disk.NO_ROOM:
                    raise
                self.unwritten = rest
                break
        return len(text)


class _LogFile(RotatingFileHandler):
    def _open(self) -> Any:
        return _LineFile(self.baseFilename, "a", opener=disk.private_opener)


class _QueuedStderr(io.RawIOBase):
    def __init__(self) -> None:
        self._descriptor = sys.stderr.fileno()
        self._backlog = _stderr_backlog()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, lines: Any) -> int:
        self._backlog.put_text(bytes(lines).decode(errors="surrogateescape"))
        return len(lines)


@cache
def _stderr_backlog() -> _Backlog:
    stream: Any = _LineFile(sys.stderr.fileno(), "w", closefd=False)
    return _Backlog(logging.StreamHandler(stream))
