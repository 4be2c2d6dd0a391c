"""Real programs that some tests need."""

import os

import pytest


def need(condition, reason):
    """Skip on a user's machine. In CI, where everything is installed, a missing counterpart is a failure."""
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason, allow_module_level=True)
