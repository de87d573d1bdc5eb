"""Opens stored pickles that name a public function by the private module that it was in.

A model that keeps ``pt.tanh`` as an attribute was pickled by 0.1 with ``tensor._math.tanh`` in it.
Each of these names stands for the package itself, which has all the public functions. A public
function that moves again adds its old module here.
"""

import sys

# The _creation, _engine, _gradcheck and _inplace of 0.1 are where they were.
_IN_0_1 = "_anomaly _math _modes _offload _pylayer _random _recompute _reductions _shapes"
_IN_0_2 = "_graph._engine _graph._gradcheck _graph._inplace _ops._creation"
NAMES = (*_IN_0_1.split(), *_IN_0_2.split())

for _name in NAMES:
    sys.modules[f"{__package__}.{_name}"] = sys.modules[str(__package__)]
