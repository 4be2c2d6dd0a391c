import pytest

from tests.support.shared import pair, running  # noqa: F401


@pytest.fixture
def shared(pair):  # noqa: F811
    """The Runtime that the tests of one file share."""
    return pair[0]
