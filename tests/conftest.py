import gc

import pytest


@pytest.fixture(autouse=True)
def no_automatic_collections():
    """A collection on one thread would delay the frees that a test on another thread expects."""
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    if was_enabled:
        gc.enable()
