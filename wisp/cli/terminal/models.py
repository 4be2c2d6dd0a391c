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
    elif default["contextWindowGuessed"]:
        yield (
            f"The context window of {default['contextWindowTokens']} tokens is a guess.",
            "Run `wisp config set contextWindowTokens N` and `wisp restart`: some servers, such as Ollama,"
            " cut longer input silently.",
        )


def _default_model(catalog: dict[str, Any]) -> Any:
    by_id = {model["id"]: model for model in catalog["models"]}
    return by_id.get(listed_as(catalog["defaultModel"] or "", by_id))


def format_models(catalog: dict[str, Any]) -> str:
    default = _default_model(catalog)
    return table(
        (
            model["id"],
            f"{model['contextWindowTokens']} tokens" + " (a guess)" * model["contextWindowGuessed"],
            "tools" if model["supportsTools"] else "no tools",
            "default" * (model is default),
        )
        for model in catalog["models"]
    )
