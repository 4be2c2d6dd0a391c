"""MCP with a child process: one JSON message a line, on its stdin and stdout."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from subprocess import PIPE

import anyio

from wisp.concurrency.threads import in_thread
from wisp.connectors import mcp
from wisp.connectors.connector import Program
from wisp.connectors.mcp import McpError, ReplyTooLarge, Undelivered
from wisp.system import paths, process
from wisp.system.process import Child
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize

INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER")
TAIL_BYTES = 4096
EXIT_WAIT = 0.7  # seconds after stdin is closed, and again after SIGTERM

_MAX_QUEUED = 1024
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class StderrTail:
    """The end of what a server wrote on stderr, with the values of its `env` masked."""

    def __init__(self, env: Mapping[str, str]) -> None:
        # Masking a value such as "1" would spoil the text and hide no secret.
        self._secrets = [value.encode() for name, value in env.items() if name != "PATH" and len(value) > 3]
        # Extra bytes are kept, so that a secret which straddles the start of the tail is still masked.
        self._size = TAIL_BYTES + max(map(len, self._secrets), default=0)
        self._kept = b""

    def add(self, chunk: bytes) -> None:
        self._kept = (self._kept + chunk)[-self._size :]

    def text(self) -> str:
        masked = bytearray(self._kept)
        for secret in self._secrets:
            at = -1
            while (at := self._kept.find(secret, at + 1)) >= 0:
                masked[at : at + len(secret)] = b"*" * len(secret)
        return sanitize(masked[-TAIL_BYTES:].decode(errors="replace"))


@asynccontextmanager
async def connect(program: Program, stderr: StderrTail) -> AsyncIterator["StdioTransport"]:
    """Run the server for the length of the block. If it exits first, the block ends with an McpError."""
    env = {name: os.environ[name] for name in INHERITED if name in os.environ} | program.env
    argv = [*await in_thread(program.cwd, _find_program, program, env), *program.args]
    async with AsyncExitStack() as stack:
        try:
            child = await stack.enter_async_context(process.spawn(argv, env=env, cwd=program.cwd, stdin=PIPE))
        except OSError as error:
            raise McpError(f"{argv[0]} cannot be started: {error.strerror}") from None
        stack.push_async_callback(_shut_down, child)
        transport = StdioTransport(child)
        stack.callback(transport.close, "it was stopped")
        # An error in any of these tasks ends the block, and so reaches the caller, who restarts the server.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(transport.read)
            tasks.start_soon(transport.write)
            tasks.start_soon(transport.watch)
            tasks.start_soon(_read_stderr, child, stderr)
            yield transport
            tasks.cancel_scope.cancel()


@dataclass
class _PendingRequest:
    written: bool = False
    reply: Json | None = None
    done: anyio.Event = field(default_factory=anyio.Event)


class StdioTransport:
    """Messages go out through a queue, so that a cancelled caller never leaves half a line behind."""

    def __init__(self, child: Child) -> None:
        self.revision: str | None = None
        self.on_notification: Callable[[Json], None] = lambda _: None
        self._child = child
        self._pending: dict[int, _PendingRequest] = {}
        self._queue, self._queued = anyio.create_memory_object_stream[Json](_MAX_QUEUED)
        self._closed: str | None = None
        self._notified = False  # a notification went out since the last reply, and may draw an error

    async def request(self, message: Json, input_schema: object = None) -> Json:
        if not self._enqueue(message):
            raise Undelivered(self._closed or "it is not reading its input")
        pending = self._pending[message["id"]] = _PendingRequest()
        try:
            await pending.done.wait()
        finally:
            del self._pending[message["id"]]
            if pending.written and not pending.done.is_set() and (notice := mcp.cancellation(message)):
                self._enqueue(notice)
        if pending.reply is None:
            raise (McpError if pending.written else Undelivered)(self._closed)
        return pending.reply

    async def notify(self, message: Json) -> None:
        self._enqueue(message)

    def can_call(self, input_schema: object) -> bool:
        return True

    def close(self, cause: str) -> McpError:
        """Fail every request, present and future, with the first cause given."""
        self._closed = self._closed or cause
        self._queue.close()
        self._queued.close()
        for pending in self._pending.values():
            pending.done.set()
        return McpError(self._closed)

    async def write(self) -> None:
        assert self._child.stdin
        with suppress(*_BROKEN):  # `watch` or a timeout gives a more useful error than a broken pipe
            async for message in self._queued:
                if "method" in message and "id" in message:
                    abandoned = self._closed or message["id"] not in self._pending
                    if abandoned or self._child.returncode is not None:
                        continue
                    self._pending[message["id"]].written = True
                else:
                    self._notified = True
                await self._child.stdin.send(jsontext.dumps(message).encode() + b"\n")

    async def read(self) -> None:
        assert self._child.stdout
        line = bytearray()
        size = count = 0  # since the last answer
        async for chunk in self._child.stdout:
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                size, count = size + len(line), count + 1
                if size <= mcp.MAX_MESSAGE_BYTES and self._handle_line(line.decode(errors="replace")):
                    size = count = 0
                line.clear()
            line += rest
            if size + len(line) > mcp.MAX_MESSAGE_BYTES or count > mcp.MAX_MESSAGES_PER_REPLY:
                raise self.close(str(ReplyTooLarge()))
            await anyio.lowlevel.checkpoint()
        await anyio.sleep(EXIT_WAIT)  # if it is exiting, let `watch` report the exit code
        raise self.close("it closed its output")

    async def watch(self) -> None:
        """Wait for the exit itself: a process that the server started may keep the pipes open after it."""
        code = await self._child.wait()
        await anyio.sleep(0.05)  # time to read its last reply and the rest of stderr
        raise self.close(f"it exited with code {code}" if code >= 0 else f"it was killed by signal {-code}")

    def _handle_line(self, line: str) -> bool:
        """Act on a line, and say whether it answered a request."""
        answered = False
        for message in mcp.parse(line):
            if answer := mcp.answer_request(message):
                self._enqueue(answer)
            elif "method" in message:
                self.on_notification(message)
            elif (pending := self._pending.get(mcp.reply_id(message) or 0)) and pending.reply is None:
                pending.reply, answered, self._notified = message, True, False
                pending.done.set()
            elif message.get("id", 0) is None and isinstance(message.get("error"), dict):
                self._handle_anonymous_error(message["error"])
        return answered

    def _handle_anonymous_error(self, error: Json) -> None:
        """Handle an error that has no id: fail a request with it only if no other can be meant."""
        waiting = [each for each in self._pending.values() if each.written and each.reply is None]
        if len(waiting) == 1 and not self._notified:
            # The match is a guess, so drop the code, which could be taken as proof that the tool has not run.
            waiting[0].reply = {"error": {"message": error.get("message")}}
            waiting[0].done.set()
        self._notified = False

    def _enqueue(self, message: Json) -> bool:
        with suppress(anyio.WouldBlock, *_BROKEN):
            self._queue.send_nowait(message)
            return True
        return False


def _find_program(program: Program, env: dict[str, str]) -> list[str]:
    if not os.path.isdir(program.cwd):  # `spawn` would blame the program
        raise McpError(f"its cwd, {program.cwd}, is not a folder")
    command = program.command
    if command == "wisp":  # this copy, wherever it is installed now: a service has no `wisp` on its PATH
        return process.wisp_command()
    path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(env)))  # never the current folder
    if found := paths.find_program(command, path):
        return [found]
    if os.path.isabs(command):
        raise McpError(f"{command} does not exist or is not executable")
    raise McpError(f"{command} was not found on PATH ({path})")


async def _read_stderr(child: Child, tail: StderrTail) -> None:
    assert child.stderr
    async for chunk in child.stderr:
        tail.add(chunk)
        await anyio.sleep(0.002)  # a server that never stops writing must not keep the event loop busy


async def _shut_down(child: Child) -> None:
    """Close the server's stdin, then send SIGTERM. `process.spawn` kills whatever is left after that."""
    assert child.stdin
    with anyio.move_on_after(EXIT_WAIT, shield=True):
        with suppress(*_BROKEN):
            await child.stdin.aclose()
        await child.wait()
    if child.returncode is None:
        child.terminate()
        with anyio.move_on_after(EXIT_WAIT, shield=True):
            await child.wait()
