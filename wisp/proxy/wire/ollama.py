"""Where Ollama tells a model's context window. No I/O.

Its catalog states none. The window is settled when a model is loaded, from the server's settings, the model's
own and the free memory, and only then does the list of loaded models show it.
"""

from typing import Any

from wisp.proxy.providers import listed_as
from wisp.proxy.wire.request import positive
from wisp.text import jsontext

LOAD_PATH = "/api/generate"
LOADED_PATH = "/api/ps"


def wrote(entries: Any) -> bool:
    """Whether a catalog's `data` is Ollama's, which gives a model's namespace as its owner."""
    return entries is None or any(map(_is_owned_by_its_namespace, entries))


def _is_owned_by_its_namespace(entry: Any) -> bool:
    *_, namespace, name = ["library", *str(entry.get("id")).split("/")]
    return ":" in name and entry.get("owned_by") == namespace


def load_request(model: str) -> bytes:
    """With no prompt, the model is loaded and writes nothing."""
    return jsontext.dumps({"model": model}).encode()


def window(loaded: bytes, model: str) -> int | None:
    """None for a model that runs elsewhere, as Ollama's cloud models do."""
    try:
        windows = {each["name"].lower(): each["context_length"] for each in jsontext.loads(loaded)["models"]}
    except (ValueError, TypeError, AttributeError, LookupError):
        return None
    return positive(windows.get(listed_as(model.lower(), windows)))
