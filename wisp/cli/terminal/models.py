"""The proxy's catalog of models, as text."""

from collections.abc import Iterator
from typing import Any

from wisp.cli.terminal.output import table
from wisp.proxy.providers import listed_as


def model_warnings(catalog: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Likely problems with the default model, each with its fix."""
    default = _default_model(catalog)
    if not catalog["defaultModel"]:
        yield "No model is chosen.", "Choose one of `wisp models` with `wisp use --model MODEL`."
    elif not default:
        yield f"The catalog does not list {catalog['defaultModel']}.", "Check the name with `wisp models`."
    elif default["contextWindowGuessed"] and not default.get("contextWindowAsked"):
        yield (
            f"The context window of {default['contextWindowTokens']} tokens is a guess.",
            "If you know the real one, run `wisp config set contextWindowTokens N` and `wisp restart`."
            " Until then, Wisp notices a smaller one only when a request overflows it.",
        )


def _default_model(catalog: dict[str, Any]) -> Any:
    by_id = {model["id"]: model for model in catalog["models"]}
    return by_id.get(listed_as(catalog["defaultModel"] or "", by_id))


def _window(model: dict[str, Any]) -> str:
    if not model["contextWindowGuessed"]:
        return f"{model['contextWindowTokens']} tokens"
    if model.get("contextWindowAsked"):
        return "asked at each Run"
    return f"{model['contextWindowTokens']} tokens (a guess)"


def format_models(catalog: dict[str, Any]) -> str:
    default = _default_model(catalog)
    return table(
        (
            model["id"],
            _window(model),
            "tools" if model["supportsTools"] else "no tools",
            "default" if model is default else "",
        )
        for model in catalog["models"]
    )
