"""What NumPy, DLPack and ``repr`` see of a tensor."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native, _warning
from ._convert import as_operands, as_tensor, is_tensor
from ._graph._modes import is_recomputing
from ._graph._packing import RECORDED, this_pass
from ._layers._running import is_a_layers_business
from ._layout import whole
from ._nests import flatten, rebuild, tensors_in, walk
from ._ops._table import BY_UFUNC

if TYPE_CHECKING:
    from ._tensor import Tensor


def _values(tensor: Tensor) -> NDArray[Any]:
    return whole(tensor)._export(False)


def warn_if_in_backward(tensor: Tensor) -> bool:
    """A layer may take values, except while its backward is recorded for a second derivative."""
    if (
        _native.running_layer() is None
        or RECORDED not in (this_pass.scratch or ())
        or not (tensor.requires_grad and _native.is_grad_enabled())
        or is_recomputing()
    ):
        return False
    _warning.warn(
        "a layer's backward is taking the values of a tensor under create_graph=True, so a second "
        "derivative will lack that term: use tensor ops, or mark it @once_differentiable"
    )
    return True


def _warn_if_recording(tensor: Tensor) -> None:
    if warn_if_in_backward(tensor):
        return
    # A layer may hand its work to other threads, and those record.
    if tensor.requires_grad and _native.is_grad_enabled() and not is_a_layers_business(tensor):
        _warning.warn(
            "another library is taking the values of a tensor that needs a gradient, and none "
            "will flow back through it: use the tensor's own ops, or call numpy() or detach() on "
            "it first"
        )


def array(tensor: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
    values = _values(tensor)
    _warn_if_recording(tensor)
    return np.array(values, dtype, copy=copy)


def array_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """A ufunc that is one of our ops gives a recorded tensor; any other works on the values."""
    op = BY_UFUNC.get(ufunc) if method == "__call__" and not kwargs else None
    if op is not None:
        return op(*as_operands(*inputs)) if len(inputs) == 2 else op(as_tensor(*inputs))
    if any(map(is_tensor, kwargs.get("out", ()))) or (method == "at" and is_tensor(inputs[0])):
        raise TypeError(f"numpy.{ufunc.__name__} cannot write to a tensor: use copy_()")
    tracked = _native.is_grad_enabled() and any(is_tensor(v) and v.requires_grad for v in inputs)
    if tracked and not _gives_bools(ufunc):
        raise _loses_gradient(ufunc)
    values = [_values(value) if is_tensor(value) else value for value in inputs]
    options = {key: _values(value) if is_tensor(value) else value for key, value in kwargs.items()}
    return getattr(ufunc, method)(*values, **options)


def array_function(_: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions work on the values; left alone, some would call our methods wrongly."""
    args = [list(arg) if isinstance(arg, deque) else arg for arg in args]
    tracked = _native.is_grad_enabled() and any(t.requires_grad for t in tensors_in([args, kwargs]))
    result = function(*map(_as_arrays, args), **{k: _as_arrays(v) for k, v in kwargs.items()})
    if tracked and _holds_floats(result):
        raise _loses_gradient(function)
    return result


def _holds_floats(result: Any) -> bool:
    return any(
        isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind in "fc"
        for item in walk(result)
    )


def _as_arrays(value: Any) -> Any:
    nest, tensors = flatten(value, "an argument")
    return rebuild(nest, [_values(tensor) for tensor in tensors])


def _loses_gradient(function: Any) -> TypeError:
    return TypeError(
        f"this call of numpy.{function.__name__} would lose a tensor's gradient: use the tensor's "
        "own ops, or detach() it first"
    )


def _gives_bools(ufunc: np.ufunc) -> bool:
    return all(types.endswith(("?", "O")) for types in ufunc.types)


def dlpack(tensor: Tensor, **options: Any) -> Any:
    # Before version 1.0, DLPack has no way to say that memory is read-only.
    legacy = (options.get("max_version") or (0, 0))[0] < 1
    values = whole(tensor)._export(legacy)
    _warn_if_recording(tensor)
    return values.__dlpack__(**options)


def describe(tensor: Tensor) -> str:
    kind = type(tensor).__name__
    try:
        facts = [f"shape={tensor.shape}", f"dtype={tensor.dtype}"]
    except RuntimeError:
        return f"<uninitialised {kind}>"
    facts.append(f"stop_gradient={tensor.stop_gradient}")
    if (node := tensor.grad_fn) is not None:
        facts.append(f"grad_fn={node._node_name()}")
    if (layout := tensor._layout) is not None:  # only this rank's part: repr never communicates
        facts.append(f"placements={list(layout.placements)}")
    try:
        text = np.array2string(tensor._array(), separator=", ", prefix=f"{kind}(")
    except RuntimeError:
        text = "<data released>"
    separator = ",\n" + " " * (len(kind) + 1) if "\n" in text else ", "
    return f"{kind}({text}{separator}{', '.join(facts)})"
