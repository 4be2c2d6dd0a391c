from tests.support.reused import pair, reused, running  # noqa: F401
