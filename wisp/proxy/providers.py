"""Providers, and how they name models. Client commands import this, so it uses the standard library only."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit


class Quirks(NamedTuple):
    """Where a provider's `chat` departs from OpenAI's."""

    limit_field: str = "max_completion_tokens"  # the field that limits an answer
    # Set where a request without a limit gets a low one: what to ask for if the catalog states none.
    output_tokens: int | None = None
    pdf_part: str = "file"  # the type of content part that carries a PDF


NO_QUIRKS = Quirks()


class Provider(NamedTuple):
    url: str
    api: str
    key_variable: str | None  # where its own documentation tells users to keep their key
    attestation: str = "off"
    quirks: Quirks = NO_QUIRKS

    @property
    def settings(self) -> dict[str, str]:
        """What its name stands for, by the config's keys."""
        return {"proxyUrl": self.url, "proxyApi": self.api, "attestationMode": self.attestation}


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "responses", "OPENAI_API_KEY"),
    "anthropic": Provider("https://api.anthropic.com/v1", "messages", "ANTHROPIC_API_KEY"),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "chat",
        "GEMINI_API_KEY",
        quirks=Quirks(pdf_part="image_url"),
    ),
    "openrouter": Provider("https://openrouter.ai/api/v1", "chat", "OPENROUTER_API_KEY"),
    "deepseek": Provider(
        "https://api.deepseek.com", "chat", "DEEPSEEK_API_KEY", quirks=Quirks("max_tokens", 32_000)
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1", "chat", "GROQ_API_KEY", quirks=Quirks(output_tokens=8192)
    ),
    "mistral": Provider(
        "https://api.mistral.ai/v1",
        "chat",
        "MISTRAL_API_KEY",
        quirks=Quirks("max_tokens", 32_000, "document_url"),
    ),
    "xai": Provider("https://api.x.ai/v1", "responses", "XAI_API_KEY"),
    "ollama": Provider("http://127.0.0.1:11434/v1", "chat", None),
}


def name_at(url: str | None) -> str | None:
    return next((name for name, each in PROVIDERS.items() if each.url == url), None)


_QUIRKS_BY_HOST = {urlsplit(each.url).hostname: each.quirks for each in PROVIDERS.values()}


def quirks_at(url: str | None) -> Quirks:
    """Those of the provider at `url`. Its host decides, since an owner may spell the rest in another way."""
    return _QUIRKS_BY_HOST.get(urlsplit(url or "").hostname, NO_QUIRKS)


def listed_as(model: str, catalog: Collection[str]) -> str | None:
    """The catalog's id for `model`. Gemini adds `models/`, Ollama a tag, and Anthropic a date."""
    if model in catalog:
        return model
    spelling = re.compile(rf"(models/)?{re.escape(model)}(:latest|-[0-9]{{8}})?")
    return next(filter(spelling.fullmatch, catalog), None)
