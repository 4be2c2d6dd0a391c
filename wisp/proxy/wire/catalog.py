"""The list of models at `{proxyUrl}/models`."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from wisp.failures import ProxyError, Reason
from wisp.proxy.wire import ollama
from wisp.proxy.wire.request import positive
from wisp.records.model import Limits
from wisp.text import jsontext

PATH = "/models"
ADVICE = "does proxyUrl end in /v1?"

_WINDOW_FIELDS = (
    "context_length",
    "max_model_len",
    "max_input_tokens",
    "max_context_length",
    "context_window",
)
_OUTPUT_FIELDS = ("max_tokens", "max_completion_tokens")


class Page(NamedTuple):
    models: dict[str, Limits]
    next_path: str | None
    is_ollama: bool = False


def parse(body: bytes) -> Page:
    try:
        document = jsontext.loads(body)
        document = {"data": document} if isinstance(document, list) else document
        entries = document["data"] or []  # Ollama sends null
        models = {e["id"]: _limits(e) for e in entries if isinstance(e.get("id"), str) and e["id"]}
    except (ValueError, TypeError, AttributeError, LookupError):
        raise ProxyError(Reason.SERVER_ERROR, f"its catalog cannot be read: {ADVICE}") from None
    if document.get("has_more") is True and document.get("last_id"):  # Anthropic's comes 20 at a time
        return Page(models, f"{PATH}?{urlencode({'limit': 1000, 'after_id': document['last_id']})}")
    return Page(models, None, ollama.wrote(document["data"]))


def _limits(entry: Any) -> Limits:
    meta = entry.get("meta")
    windows = [*map(entry.get, _WINDOW_FIELDS), isinstance(meta, dict) and meta.get("n_ctx")]
    outputs = map(entry.get, _OUTPUT_FIELDS)
    return Limits(next(filter(positive, windows), None), next(filter(positive, outputs), None))
