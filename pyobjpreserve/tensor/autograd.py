"""Paddle's ``paddle.autograd`` spellings of names in ``pyobjpreserve.tensor``."""

from ._engine import backward
from ._graph._modes import saved_tensors_hooks
from ._layers._context import PyLayerContext
from ._layers._pylayer import PyLayer

__all__ = ["PyLayer", "PyLayerContext", "backward", "saved_tensors_hooks"]
