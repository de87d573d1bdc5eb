"""Every op's function, and a base class with every op's method.

Type checkers read ``_public.pyi``, which ``tests/tensor/test_op_table.py`` writes and checks.
"""

from . import _contraction as _contraction
from . import _math as _math
from . import _random as _random
from . import _reductions as _reductions
from . import _selection as _selection
from . import _shapes as _shapes
from ._table import FUNCTIONS, METHODS

__all__ = sorted(FUNCTIONS)
globals().update(FUNCTIONS)
TableMethods = type("TableMethods", (), {"__slots__": (), **METHODS})
