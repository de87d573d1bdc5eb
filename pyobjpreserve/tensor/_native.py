"""The tensor layer's native half, from ``c/autograd``. ``_native.pyi`` describes it."""

import sys

from .._runtime import load_autograd

load_autograd(sys.modules[__name__])
