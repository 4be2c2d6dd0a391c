"""The embedded model: llama.cpp's server as a child, which the channel talks to as to any proxy.

Downloading and serving each take a process of their own. That keeps their libraries out of the Runtime,
lets a cancel end them at once, and gives the one that sees conversations no Hugging Face token.
"""

import json
import os
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from wisp import log
from wisp.concurrency.tasks import STEADY_SECONDS, backoff
from wisp.config import Config
from wisp.failures import ConfigError, WispError
from wisp.http.client import Client
from wisp.http.connection import TransportError
from wisp.proxy.channel import Channel, Endpoint
from wisp.proxy.local import sources
from wisp.proxy.local.sources import TINY, Source
from wisp.system import limits, process
from wisp.system.process import Child
from wisp.text.jsontext import Json

STALL_SECONDS = 60
LOAD_SECONDS = 600

_LIBRARIES = ("xllamacpp", "huggingface_hub", "gguf")
# A child inherits the variables whose whole names match these patterns, in any case.
_SYSTEM = "HOME|PATH|LANG|TMPDIR|LD_LIBRARY_PATH|(LC_|PYTHON|DYLD_).*"
_COMPUTE = "(GGML|OMP|CUDA|HIP|ROCR|HSA|VK)_.*"
_DOWNLOAD = "(HF|XDG|SSL_CERT)_.*|(HTTP|HTTPS|ALL|NO)_PROXY"

# ChatML without the messages' time stamps, because so small a model would copy one and call it the answer.
_TINY_TEMPLATE = r"""
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role -}}
  {%- for line in (message.content or '').split('\n') if not line.startswith('<wisp:sent ') -%}
    {{- '\n' + line -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


@dataclass(frozen=True, repr=False)
class LoadedModel:
    """`url` ends in /v1, and `wait()` returns when its process has died."""

    url: str
    key: str
    supports_tools: bool
    wait: Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class _Tuning:
    context: int
    answer_tokens: int
    threads: int
    temperature: float | None = None
    template: str = ""  # in place of the model's own


class LocalModel:
    def __init__(self, config: Config) -> None:
        assert config.local_model
        self._name = config.local_model
        self._source = _parse_source(self._name)
        self._tuning = _tune(self._name, config.context_window_tokens)

    async def run(self, channel: Channel) -> None:
        """Keep the model loaded and the channel pointed at it. A process that dies is started again."""
        failures = 0
        while True:
            began, cause = time.monotonic(), "the embedded model's process ended"
            try:
                async with self.serve() as server:
                    channel.attach(Endpoint(server.url, server.key, server.supports_tools))
                    await server.wait()
            except WispError as error:
                cause = str(error).rstrip(".")
            except Exception as error:  # caught here, so that Runs do not go on waiting for the model
                log.error("local.crashed", error)
                cause = "the embedded model could not be run"
            channel.detach(cause)
            failures = 1 if time.monotonic() - began > STEADY_SECONDS else failures + 1
            await anyio.sleep(backoff(failures))

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[LoadedModel]:
        """Download the weights if need be, and load them. Raises WispError."""
        weights = self._source.find() or await _download(self._name, self._source, show_progress=False)
        key = secrets.token_urlsafe(32)
        job = {"path": str(weights), "id": self._source.id, "key": key, **vars(self._tuning)}
        # llama.cpp's own output can quote a prompt.
        async with _child("server", job, _COMPUTE, DEVNULL) as (child, reports):
            try:
                with anyio.fail_after(LOAD_SECONDS):
                    address = (await _read_report(child, reports))["address"]
                    supports_tools = await _supports_tools(address, key)
            except TimeoutError:
                raise WispError(f"{weights} did not load within {LOAD_SECONDS} seconds.") from None
            except (WispError, TransportError) as error:
                raise WispError(f"{weights} could not be loaded: {error}.") from None
            log.info("local.loaded", model=self._source.id, pid=child.pid, tools=supports_tools)
            yield LoadedModel(f"{address}/v1", key, supports_tools, child.wait)


def fetch(name: str) -> None:
    """Download `name` unless it is cached, with a progress bar on stderr. Raises WispError."""
    source = _parse_source(name)
    if not source.find():
        print(f"Downloading {source.id}, which is needed only once.", file=sys.stderr, flush=True)
        anyio.run(_download, name, source, True)


def _parse_source(name: str) -> Source:
    source = sources.parse(name)
    if not all(map(find_spec, _LIBRARIES)):
        raise ConfigError("localModel needs the extra `local`: pip install 'wisp-runtime[local]'")
    return source


def _tune(name: str, context: int | None) -> _Tuning:
    if name == TINY:
        return _Tuning(context or 8192, answer_tokens=256, threads=1, temperature=0, template=_TINY_TEMPLATE)
    # llama.cpp's threads wait for one another, so one that shares a core slows them all.
    return _Tuning(context or 16384, answer_tokens=4096, threads=min(max(limits.usable_cpus() // 2, 1), 16))


async def _download(name: str, source: Source, show_progress: bool) -> Path:
    if not show_progress:
        log.info("local.downloading", model=source.id)
    stderr = sys.stderr.fileno() if show_progress and sys.stderr.isatty() else DEVNULL
    async with _child("weights", {"name": name}, _DOWNLOAD, stderr) as (child, reports):
        try:
            while True:
                with anyio.fail_after(STALL_SECONDS):
                    if path := (await _read_report(child, reports)).get("path"):
                        return Path(path)
        except TimeoutError:
            cause = f"nothing arrived for {STALL_SECONDS} seconds"
        except WispError as error:
            cause = str(error)
    raise WispError(f"{source.id} could not be downloaded: {cause}.")


@asynccontextmanager
async def _child(
    module: str, job: Json, inherited: str, stderr: int
) -> AsyncIterator[tuple[Child, BufferedByteReceiveStream]]:
    """Start one of this package's child programs. Its job goes by stdin, where `ps` cannot see it."""
    wanted = re.compile(f"{_SYSTEM}|{inherited}", re.IGNORECASE)
    env = {name: value for name, value in os.environ.items() if wanted.fullmatch(name)}
    spawning = process.spawn(process.python(f"wisp.proxy.local.{module}"), env=env, stdin=PIPE, stderr=stderr)
    async with AsyncExitStack() as stack:
        try:
            child = await stack.enter_async_context(spawning)
        except OSError as error:
            raise WispError(f"The embedded model's process could not start: {error.strerror}.") from None
        assert child.stdin and child.stdout
        with suppress(anyio.BrokenResourceError, OSError):  # it has died, which `_read_report` reports
            await child.stdin.send(json.dumps(job).encode() + b"\n")
        yield child, BufferedByteReceiveStream(child.stdout)


async def _read_report(child: Child, reports: BufferedByteReceiveStream) -> Json:
    try:
        report: Json = json.loads(await reports.receive_until(b"\n", 2**16))
    except anyio.IncompleteRead:
        code = await child.wait()
        end = f"signal {-code}" if code < 0 else f"status {code}"
        raise WispError(f"its process ended with {end}") from None
    except (ValueError, anyio.DelimiterNotFound):
        raise WispError("something in this Python prints when it starts") from None
    if "error" in report:
        raise WispError(report["error"])
    return report


async def _supports_tools(address: str, key: str) -> bool:
    """A chat template that cannot call tools drops them without a word, so ask."""
    async with (
        aclosing(Client()) as client,
        client.request("GET", f"{address}/props", {"authorization": f"Bearer {key}"}) as response,
    ):
        body = await response.read(2**24)
    if response.status != 200:
        raise WispError(f"llama.cpp answered HTTP {response.status}")
    abilities = json.loads(body).get("chat_template_caps", {})
    return bool(abilities.get("supports_tools") and abilities.get("supports_tool_calls"))
