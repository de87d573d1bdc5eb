"""Tensors, autograd and PyLayer over NumPy, safe on threads with no GIL.

The dtypes are NumPy's: ``bool``, ``int8`` to ``int64``, ``uint8`` to ``uint64``, ``float16`` to
``float64``, ``complex64`` and ``complex128``.
"""

import numpy as _np

from . import _former_modules as _former_modules
from . import autograd
from ._convert import is_tensor
from ._creation import (
    arange,
    empty,
    empty_like,
    from_dlpack,
    from_numpy,
    from_storage,
    full,
    ones,
    ones_like,
    to_tensor,
    zeros,
    zeros_like,
)
from ._engine import backward, grad
from ._gradcheck import gradcheck
from ._graph import _watch as _watch
from ._graph._anomaly import detect_anomaly
from ._graph._modes import (
    enable_grad,
    is_recomputing,
    no_grad,
    saved_tensors_hooks,
    set_grad_enabled,
)
from ._graph._node import Node
from ._inplace import add_, copy_, multiply_, subtract_, zero_
from ._layers._context import PyLayerContext
from ._layers._pylayer import PyLayer, once_differentiable
from ._native import is_grad_enabled
from ._ops import _public
from ._ops._public import *  # noqa: F403
from ._saved._offload import offload_saved
from ._saved._recompute import recompute
from ._storage import Storage
from ._tensor import Tensor
from ._warning import GradientWarning

bool = _np.dtype("bool")
int8 = _np.dtype("int8")
int16 = _np.dtype("int16")
int32 = _np.dtype("int32")
int64 = _np.dtype("int64")
uint8 = _np.dtype("uint8")
uint16 = _np.dtype("uint16")
uint32 = _np.dtype("uint32")
uint64 = _np.dtype("uint64")
float16 = _np.dtype("float16")
float32 = _np.dtype("float32")
float64 = _np.dtype("float64")
complex64 = _np.dtype("complex64")
complex128 = _np.dtype("complex128")

__all__ = [
    "GradientWarning",
    "Node",
    "PyLayer",
    "PyLayerContext",
    "Storage",
    "Tensor",
    "add_",
    "arange",
    "autograd",
    "backward",
    "bool",
    "complex64",
    "complex128",
    "copy_",
    "detect_anomaly",
    "empty",
    "empty_like",
    "enable_grad",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "from_numpy",
    "from_storage",
    "full",
    "grad",
    "gradcheck",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "is_recomputing",
    "is_tensor",
    "multiply_",
    "no_grad",
    "offload_saved",
    "once_differentiable",
    "ones",
    "ones_like",
    "recompute",
    "saved_tensors_hooks",
    "set_grad_enabled",
    "subtract_",
    "to_tensor",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "zero_",
    "zeros",
    "zeros_like",
]
__all__ += _public.__all__
