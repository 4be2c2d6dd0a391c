"""What the module of each API must offer. It renders a request and parses its answer, without I/O."""

from collections.abc import Set
from importlib import import_module
from typing import Protocol, cast

from wisp.proxy.providers import NO_QUIRKS, Quirks
from wisp.proxy.wire.parser import AnswerParser
from wisp.proxy.wire.request import Rendered
from wisp.records.model import ModelRequest
from wisp.text.jsontext import Json


class Api(Protocol):
    PATH: str  # where requests are posted, after proxyUrl

    def headers(self, token: str | None) -> dict[str, str]:
        """Those that every request carries, the login among them."""

    def output_limit(
        self, params: Json, window: int, most: int | None, quirks: Quirks = NO_QUIRKS
    ) -> int | None:
        """The most tokens that an answer will be allowed. `most` is the model's own limit, if it is known."""

    def render(
        self, request: ModelRequest, workarounds: Set[str], quirks: Quirks = NO_QUIRKS
    ) -> Rendered: ...

    def parser(self, request: ModelRequest, rendered: Rendered) -> AnswerParser: ...


def load(name: str) -> Api:
    return cast(Api, import_module(f"{__package__}.{name}"))
