"""What `localModel` can name, and where its weights are kept."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from wisp import home
from wisp.failures import ConfigError

TINY = "tiny"
TINY_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95}):(\w[\w.-]{0,31})", re.ASCII)


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def id(self) -> str:
        return self.path.stem

    def find(self) -> Path | None:
        return self.path


@dataclass(frozen=True)
class HubModel:
    id: str
    repo: str
    quant: str

    @property
    def folder(self) -> Path:
        """A finished download is renamed to this, so a file in it is never partial."""
        name = f"{self.repo}/{self.quant}".replace("/", "--").lower()
        return platformdirs.user_cache_path("wisp", appauthor=False).absolute() / "models" / name

    def find(self) -> Path | None:
        """The cached file; of a model in several parts the first, from which llama.cpp finds the rest."""
        return min(self.folder.glob("*.gguf"), default=None)


Source = LocalFile | HubModel


def parse(name: str) -> Source:
    """Raises ConfigError."""
    if name == TINY:
        return HubModel(TINY_REPO.partition("/")[2], TINY_REPO, "Q8_0")
    if name.lower().endswith(".gguf") or name.startswith(("/", ".", "~")):
        return _local_file(home.absolute(name))
    if match := _HUB_NAME.fullmatch(name):
        return HubModel(name.partition("/")[2], match[1], match[2])
    raise ConfigError(
        "localModel must be a .gguf file, tiny, or a Hugging Face repo:quant like Qwen/Qwen3-4B-GGUF:Q4_K_M"
    )


def _local_file(path: str) -> LocalFile:
    if not os.path.isfile(path):
        fault = "is not a file" if os.path.exists(path) else "does not exist"
        raise ConfigError(f"localModel names {path}, which {fault}")
    return LocalFile(Path(path))
