"""Real providers' answers. They belong to other projects, so they are kept beside the checkout."""

import json

import pytest

from tests.support.runtime import CHECKOUT

FOLDER = CHECKOUT.parent / "shared" / "recordings"


def recordings():
    """Each as the parameters `api` and `recording`. There are none where the folder is missing."""
    for api in ("chat", "responses", "messages") if FOLDER.is_dir() else ():
        for number, line in enumerate((FOLDER / f"{api}.jsonl").read_text().split("\n")):
            if line:
                yield pytest.param(api, json.loads(line), id=f"{api}-{number}")
