"""Lets pickles that name a function by its module in version 0.1 load.

A model that keeps ``pt.tanh`` as an attribute is pickled with ``tensor._math.tanh`` in it. Each of
these names stands for the package itself, which has all the public functions.
"""

import sys

_NAMES = (
    "_anomaly _creation _engine _gradcheck _inplace _math _modes _offload _pylayer _random "
    "_recompute _reductions _shapes"
)

for _name in _NAMES.split():
    sys.modules[f"{__package__}.{_name}"] = sys.modules[str(__package__)]
