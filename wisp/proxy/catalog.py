"""The proxy's list of models, and which of them a Run gets. No I/O."""

from typing import Any, NamedTuple

from wisp import jsontext
from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.proxy.errors import ProxyError

GUESSED_WINDOW = 131072
ADVICE = "does proxyUrl end in /v1?"


class Model(NamedTuple):
    id: str
    window: int
    window_guessed: bool
    supports_tools: bool


class Catalog:
    def __init__(self, config: Config, windows: dict[str, int | None], supports_tools: bool = True) -> None:
        self._config = config
        self._windows = windows
        self._supports_tools = supports_tools
        self.default = config.model or (next(iter(windows)) if len(windows) == 1 else None)

    @property
    def models(self) -> list[Model]:
        return [self.choose(name) for name in sorted(self._windows)]

    def choose(self, preference: str | None) -> Model:
        """A model that the catalog does not list is still asked for: the proxy has the last word."""
        name = preference or self.default
        if not name:
            advice = "set `model` in the config to one of `wisp models`, or send modelPreference"
            raise RunFailure(Reason.NOT_ENTITLED, f"the proxy offers {len(self._windows)} models: {advice}")
        window = self._config.context_window_tokens or self._windows.get(name)
        return Model(name, window or GUESSED_WINDOW, not window, self._supports_tools)


def parse(body: bytes) -> dict[str, int | None]:
    """Each model's id and, where the proxy states it, its context window."""
    try:
        document = jsontext.loads(body)
        entries = document if isinstance(document, list) else document["data"] or []  # Ollama's none is null
        named = [entry for entry in entries if isinstance(entry.get("id"), str) and entry["id"]]
    except (ValueError, TypeError, AttributeError, LookupError):
        raise ProxyError(Reason.SERVER_ERROR, f"its catalog cannot be read: {ADVICE}") from None
    return {entry["id"]: _window(entry) for entry in named}


def _window(entry: Any) -> int | None:
    meta = entry.get("meta")
    stated = (
        entry.get("context_length"),
        entry.get("max_model_len"),
        isinstance(meta, dict) and meta.get("n_ctx"),
    )
    return next((size for size in stated if type(size) is int and size > 0), None)
