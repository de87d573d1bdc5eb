import layer_kit
import pytest


@pytest.fixture(autouse=True)
def empty_what_is_immortal():
    """Free-threaded 3.13 never frees a class or a function's globals, nor so what they capture."""
    layer_kit.undo.clear()  # the layers that modules define are to stay
    yield
    while layer_kit.undo:
        layer_kit.undo.pop()()
