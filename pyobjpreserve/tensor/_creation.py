"""Making tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._convert import (
    MAX_DIMS,
    as_array,
    as_copy,
    as_dtype,
    as_integers,
    as_tensor,
    dtype_or_default,
)
from ._native import adopt, adopt_view, tensor_at
from ._storage import Storage
from ._tensor import Tensor

type ShapeLike = int | Iterable[int]


def to_tensor(data: Any, dtype: DTypeLike | None = None, stop_gradient: bool = True) -> Tensor:
    """A new leaf with a copy of the data. Python floats give float32; arrays keep their dtype."""
    tensor = adopt(as_copy(data, dtype))
    tensor.stop_gradient = stop_gradient
    return tensor


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A tensor on the array's own memory. Writes through the array are not noticed by autograd."""
    if isinstance(array, np.generic):
        return to_tensor(array)
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"from_numpy() needs a NumPy array, not {type(array).__name__}")
    as_dtype(array.dtype)
    view = np.asarray(array).view()  # the user's array could be reshaped in place
    base: object = view.base
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return adopt_view(view, base) if isinstance(base, Storage) else adopt(view)


def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of an object that has ``__dlpack__``."""
    if isinstance(source, Tensor):
        source.storage()  # refuses a released one
        return source.detach()
    if not hasattr(source, "__dlpack__"):
        raise TypeError(
            f"from_dlpack() needs an object with __dlpack__, not {type(source).__name__}"
        )
    return from_numpy(np.from_dlpack(source))


def from_storage(
    storage: Storage,
    shape: ShapeLike,
    dtype: DTypeLike,
    strides: Iterable[int] | None = None,
    offset: int = 0,
) -> Tensor:
    """A stopped tensor on that very storage. ``strides`` and ``offset`` count bytes."""
    if not isinstance(storage, Storage):
        raise TypeError(f"from_storage() needs a Storage, not {type(storage).__name__}")
    as_dtype(dtype)
    model, sizes, start = np.empty(0, dtype), as_integers(shape, "shape"), operator.index(offset)
    steps = None if strides is None else as_integers(strides, "strides")
    if steps is not None and len(steps) != len(sizes):
        raise ValueError(f"the shape {sizes} needs {len(sizes)} strides, not {steps}")
    if len(sizes) > MAX_DIMS or min(sizes, default=0) < 0:
        raise ValueError(f"a shape has at most {MAX_DIMS} sizes, none negative, unlike {sizes}")
    in_range = all(abs(number) < 1 << 63 for number in (*sizes, *(steps or ()), start))
    tensor = tensor_at(storage, model, sizes, steps, start) if in_range else None
    if tensor is None:
        raise ValueError(
            f"a {model.dtype} tensor of shape {sizes}, with strides {steps or 'in C order'} and "
            f"offset {start}, is out of bounds for a storage of {storage.nbytes} bytes"
        )
    return tensor.detach()


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros, in float32 by default."""
    return adopt(np.zeros(as_integers(shape, "shape"), dtype_or_default(dtype)))


def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """Ones, in float32 by default."""
    return adopt(np.ones(as_integers(shape, "shape"), dtype_or_default(dtype)))


def empty(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """Elements with no particular values, in float32 by default."""
    return zeros(shape, dtype)  # stray bits would differ between the two runs of a recompute


def full(shape: ShapeLike, fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """One value everywhere. By default a Python int gives float32, like a Python float."""
    if dtype is None and type(fill_value) is int:
        dtype = "float32"
    return adopt(np.full(as_integers(shape, "shape"), as_array(fill_value, dtype)))


def arange(
    start: Any = 0, end: Any = None, step: Any = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """From ``start`` up to but not including ``end``: int64 for integers, else float32."""
    bounds = [0, start, step] if end is None else [start, end, step]
    if dtype is None:
        dtype = as_array(bounds).dtype
    first, last, stride = (v.item() if isinstance(v, Tensor) else v for v in bounds)
    if stride == 0:
        raise ValueError("arange() needs a step that is not zero")
    values, wanted = np.arange(first, last, stride), as_dtype(dtype)
    if values.size and wanted.kind in "iu":
        as_array([int(values[0]), int(values[-1])], wanted)  # refuses an end that does not fit
    return adopt(values.astype(wanted, copy=False))


def _like(x: Any, value: int, dtype: DTypeLike | None) -> Tensor:
    model = as_tensor(x)
    result = full(model.shape, value, model.dtype if dtype is None else dtype)
    return result if model._layout is None else model._layout.arrange(result)


def zeros_like(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape and dtype of ``x``, whose data may have been released."""
    return _like(x, 0, dtype)


def ones_like(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape and dtype of ``x``, whose data may have been released."""
    return _like(x, 1, dtype)


def empty_like(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Elements with no particular values, with the shape and dtype of ``x``."""
    return zeros_like(x, dtype)
