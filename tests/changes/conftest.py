import pytest


@pytest.fixture
def settings():
    """Override this for other settings."""
    return {}


@pytest.fixture
def wisp(start, settings):
    """A Runtime whose agent may write. Its shell has no sandbox, so that it can do anything."""
    runtime = start(bashSandbox="off", confirmationModes=["policy", "interactive"], **settings)
    for tool in "bash_run", "fs_write", "fs_edit":
        runtime.rule(tool)
    return runtime
