"""Checking and converting what users pass: data, dtypes, shapes, axes and indexes."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._layout import values_of
from ._native import TensorBase, adopt, call_with_grad, is_grad_enabled
from ._nests import PYTHON_SCALARS, SEQUENCES, tensors_in, walk
from ._warning import warn

if TYPE_CHECKING:
    from ._tensor import Tensor

type Axes = int | Iterable[int] | None

MAX_DIMS = 64
_LISTS = (list, tuple, deque)
_NARROWED = {"d": np.dtype("float32"), "D": np.dtype("complex64")}  # by the wider one's code


def is_tensor(x: object) -> TypeIs[Tensor]:
    """Whether ``x`` is a Tensor."""
    return isinstance(x, TensorBase)


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or found.kind not in "biufc" or found.char == "G":
        raise TypeError(f"a tensor's dtype must be a NumPy bool or number type, not {dtype!r}")
    return found.newbyteorder("=")


def dtype_or_default(dtype: DTypeLike | None) -> np.dtype[Any]:
    return as_dtype("float32" if dtype is None else dtype)


def as_array(data: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A new array of the data. Python floats give float32; arrays keep their dtype."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask in a tensor: pass its filled() values")
    try:
        _check_depth(data)
        # Not recording, since NumPy would warn of tensors in a list: see as_constant.
        array = call_with_grad(False, np.asarray, values_of(data) if is_tensor(data) else data)
    except ValueError as error:
        raise ValueError(f"a tensor needs a rectangular block of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        found = {"O": "Python objects", "U": "strings", "S": "strings"}.get(array.dtype.kind)
        raise TypeError(f"a tensor holds bools or numbers, not {found or array.dtype}")
    if dtype is None:
        dtype = array.dtype
        if dtype.char in _NARROWED and _is_plain_python(data):
            dtype = _NARROWED[dtype.char]
    dtype = as_dtype(dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"complex data would lose its imaginary part as {dtype}")
    if dtype.kind in "iu" and array.dtype.kind in "iu" and _is_plain_python(data):
        return np.array(data, dtype)  # refuses an integer that does not fit
    return np.array(array, dtype, order="C")


def as_copy(data: Any, dtype: DTypeLike | None) -> NDArray[Any]:
    """Like ``as_array``, for a new leaf. A list of losses was probably meant to be stacked."""
    array = as_array(data, dtype)
    if isinstance(data, _LISTS) and is_grad_enabled() and _needs_gradient(data):
        warn(
            f"a tensor made of a {type(data).__name__} of tensors is a new leaf, and no gradient "
            "will flow back to them: stack() them, or detach() them first"
        )
    return array


def _needs_gradient(data: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(data, _LISTS))


def _check_depth(data: Any) -> None:
    """NumPy would take for ever to refuse a list that contains itself twice."""
    for _ in range(MAX_DIMS + 1):
        if not isinstance(data, (list, tuple)) or not data:
            return
        data = data[0]
    raise ValueError(f"the lists are nested more than {MAX_DIMS} deep")


def _is_plain_python(data: Any) -> bool:
    return all(isinstance(item, SEQUENCES) for item in walk(data, SEQUENCES))


def as_constant(data: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Like ``as_array``, for an op's argument that is not a tensor."""
    array = as_array(data, dtype)
    if is_grad_enabled() and _needs_gradient(data):
        raise TypeError(
            f"a {type(data).__name__} of tensors would lose their gradients: stack() them, or "
            "detach() them first"
        )
    return array


def as_tensor(value: Any) -> Tensor:
    return value if is_tensor(value) else adopt(as_constant(value))


def as_operand(value: Any, partner: Any) -> Any:
    """A tensor, or a Python scalar if the partner is a tensor or will be one."""
    if type(value) in PYTHON_SCALARS or is_tensor(value):
        return value
    if isinstance(value, (list, tuple)) and is_tensor(partner) and partner.dtype == np.float64:
        return adopt(as_constant(value, np.result_type(as_array(value), np.float64)))
    return adopt(as_constant(value))


def as_operands(x: Any, y: Any) -> tuple[Any, Any]:
    """Two operands, of which at least one is a tensor."""
    x, y = as_operand(x, y), as_operand(y, x)
    return (x, y) if is_tensor(x) or is_tensor(y) else (as_tensor(x), y)


def as_integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        if is_tensor(values):
            values = values_of(values).tolist()
        if isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0:
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(f"{what} must be an integer or a list of them, not {values!r}") from None


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, (int, np.bool, np.integer)):  # Paddle's sum has a dtype for keepdim
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def as_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """None means every axis."""
    if axis is None:
        return tuple(range(ndim))
    return np.lib.array_utils.normalize_axis_tuple(as_integers(axis, "axis"), ndim)


def as_axis(axis: int, ndim: int) -> int:
    return np.lib.array_utils.normalize_axis_index(operator.index(axis), ndim)


def as_ids(ids: Any) -> Any:
    """Integers that nothing can change later: an array, or a tensor if they are distributed."""
    if is_tensor(ids) and ids._layout is not None:
        found: Any = call_with_grad(False, ids.clone)
    else:
        found = np.array(values_of(ids) if is_tensor(ids) else ids)
    if found.dtype.kind not in "iu":
        raise TypeError(f"indices need an integer dtype, not {found.dtype}")
    return found


def as_index(index: Any) -> tuple[Any, ...]:
    """A NumPy index that nothing can change later, and that never selects a bare scalar."""
    items = [_index_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    return tuple(items) if any(item is ... for item in items) else (*items, ...)


def _index_item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, bool):
        return item
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    array = np.array(values_of(item) if is_tensor(item) else item)
    if array.size == 0 and isinstance(item, (list, tuple, range)):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be integers, booleans, slices, ... or None, not {item!r}")
    return array.item() if array.ndim == 0 else array
