"""The child that downloads weights from Hugging Face into the cache."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from wisp.failures import WispError
from wisp.proxy.local import child, sources
from wisp.proxy.local.sources import TINY, HubModel
from wisp.system import disk
from wisp.system.lock import try_lock
from wisp.text.jsontext import Json

CONNECT_TIMEOUT = 20
CHUNK_BYTES = 2**18  # small enough that a slow link is not taken for a stalled one

_TINY_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
_SUFFIX = re.compile(r"(-\d{5}-of-(?P<parts>\d{5}))?\.gguf$")

Heartbeat = Callable[[], None]  # reports progress: the parent kills a download that stays silent


def fetch(arguments: Json, report: child.Reporter) -> None:
    heartbeat = partial(report, {})
    model = sources.parse(arguments["name"])
    assert isinstance(model, HubModel)
    try:
        model.folder.parent.mkdir(parents=True, exist_ok=True)
        with _download_lock(Path(f"{model.folder}.lock"), heartbeat):
            if not model.find():
                _install(model, heartbeat, convert=arguments["name"] == TINY)
    except OSError as error:
        raise WispError(f"{model.folder.parent} cannot be written: {error.strerror}") from None
    report({"path": str(model.find())})


def choose(files: list[str], quant: str) -> list[str]:
    """The file of that quantisation, or all the parts of it."""
    models: dict[str, dict[int, list[str]]] = {}  # by name, then by the number of parts
    for file in sorted(files):
        if (suffix := _SUFFIX.search(file)) and "mmproj" not in file.lower():  # a vision adapter, not a model
            forms = models.setdefault(file[: suffix.start()], {})
            forms.setdefault(int(suffix["parts"] or 0), []).append(file)
    # In `model_Q4_K` only the first underscore is a separator, so `K` alone must not match.
    wanted = re.compile(rf"(^|[-./]|_(?=[A-Z]+\d)){re.escape(quant)}$", re.IGNORECASE)
    if matches := list(filter(wanted.search, models)):
        forms = models[min(matches, key=len)]
        return forms[min(forms)]  # some repositories hold a model both whole and in parts
    offered = sorted({found[0] for name in models if (found := re.search(r"\w{1,32}$", name, re.ASCII))})
    if not offered:
        raise WispError("the repository has no GGUF file")
    raise WispError(f"the repository has no {quant}, but it has {', '.join(offered[:40])}")


@contextmanager
def _download_lock(lock: Path, heartbeat: Heartbeat) -> Iterator[None]:
    """Wait for any other download of this model. No timeout is needed: if it stalls, its parent kills it."""
    with open(lock, "a") as file:
        while not try_lock(file.fileno()):
            heartbeat()
            time.sleep(0.2)
        yield


def _install(model: HubModel, heartbeat: Heartbeat, *, convert: bool) -> None:
    staging = Path(f"{model.folder}.partial")
    shutil.rmtree(staging, ignore_errors=True)  # what an interrupted download left
    complete = staging / "complete"
    try:
        complete.mkdir(parents=True)
        if convert:
            from wisp.proxy.local import convert as converter

            _download(model, _TINY_FILES, staging / "hub", heartbeat)
            converter.convert(staging / "hub", complete / f"{model.id}-{model.quant}.gguf", heartbeat)
        else:
            for file in _download(model, None, staging / "hub", heartbeat):
                file.rename(complete / file.name)
        for file in complete.iterdir():
            with open(file, "rb") as weights:
                if weights.read(4) != b"GGUF":
                    raise WispError("what the hub sent is not a GGUF file")
                disk.sync(weights.fileno())
        disk.sync_folder(str(complete))
        shutil.rmtree(model.folder, ignore_errors=True)
        complete.rename(model.folder)  # not synced: a power cut that undoes it only costs a download
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _download(model: HubModel, files: list[str] | None, folder: Path, heartbeat: Heartbeat) -> list[Path]:
    # The library reads these on import. Xet reports progress too seldom to tell slow from stalled.
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import huggingface_hub as hub
    from huggingface_hub import constants
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        def update(self, n: float = 1) -> Any:
            heartbeat()
            return super().update(n)

    constants.DOWNLOAD_CHUNK_SIZE = CHUNK_BYTES
    heartbeat()
    try:
        # Fail early if there is no network: the calls below would retry silently for half a minute.
        hub.get_session().head(constants.ENDPOINT, timeout=CONNECT_TIMEOUT, follow_redirects=False)
        files = files or choose(hub.list_repo_files(model.repo), model.quant)
        return [Path(hub.hf_hub_download(model.repo, f, local_dir=folder, tqdm_class=Bar)) for f in files]
    except WispError:
        raise
    except Exception as error:
        raise WispError(_explain(error, model.repo)) from None


def _explain(error: BaseException, repo: str) -> str:
    """The library's own text runs to many lines, and can hold a signed URL."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        hint = f"; check the name {repo}, and set HF_TOKEN if it is private or gated"
        return f"the hub answered HTTP {status}{hint if status in (401, 403, 404) else ''}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the hub could not be reached, or broke off ({type(error).__name__})"


if __name__ == "__main__":
    child.run(fetch)
