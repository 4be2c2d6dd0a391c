"""The weights of the model `tiny`, for the tests that run a real one."""

import sys
from importlib.util import find_spec

from tests.support.counterparts import need
from wisp.failures import WispError
from wisp.proxy.local import model as local
from wisp.proxy.local import sources


def fetch_weights():
    need(find_spec("xllamacpp") and sys.platform == "linux", "the extra `local` is not installed")
    try:
        local.fetch("tiny")
    except WispError as error:
        need(False, str(error))
    return sources.parse("tiny").find()
