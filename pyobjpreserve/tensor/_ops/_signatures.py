"""The functions that follow from the table of ops: a template for each list of arguments."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from .._convert import Axes, as_axes, as_axis, as_flag, as_operands, as_tensor
from .._native import Op, TensorBase

if TYPE_CHECKING:
    from .._tensor import Tensor

OP = cast(Op, None)  # each copy of a template has its own


def _unary(x: Any) -> Tensor:
    return OP(x if isinstance(x, TensorBase) else as_tensor(x))


def _binary(x: Any, y: Any) -> Tensor:
    return OP(*as_operands(x, y))


def _rounding(x: Any, decimals: int = 0) -> Tensor:
    return OP(as_tensor(x), operator.index(decimals))


def _reduction(x: Any, axis: Axes = None, keepdim: bool = False) -> Tensor:
    tensor = as_tensor(x)
    shape = tensor.shape
    return OP(tensor, as_axes(axis, len(shape)), as_flag(keepdim, "keepdim"), shape)


def _dispersion(x: Any, axis: Axes = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    tensor = as_tensor(x)
    axes = as_axes(axis, tensor.ndim)
    return OP(tensor, axes, as_flag(keepdim, "keepdim"), as_flag(unbiased, "unbiased"))


def _search(x: Any, axis: int | None = None, keepdim: bool = False) -> Tensor:
    tensor = as_tensor(x)
    along = None if axis is None else as_axis(axis, tensor.ndim)
    return OP(tensor, along, as_flag(keepdim, "keepdim"))


def _along_axis(x: Any, axis: int = -1) -> Tensor:
    tensor = as_tensor(x)
    return OP(tensor, as_axis(axis, tensor.ndim))


def _triangle(x: Any, diagonal: int = 0) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < 2:
        raise ValueError(f"{OP.name}() needs at least two axes, not the shape {tensor.shape}")
    rows, columns = tensor.shape[-2:]
    return OP(tensor, max(-rows, min(operator.index(diagonal), columns)))


_TEMPLATES: dict[str, Callable[..., Tensor]] = {
    "x": _unary,
    "x y": _binary,
    "x decimals": _rounding,
    "x axes keep shape": _reduction,
    "x axes keep unbiased": _dispersion,
    "x axis keep": _search,
    "x axis": _along_axis,
    "x diagonal": _triangle,
}


def function_of(op: Op, arguments: str, doc: str) -> Callable[..., Tensor]:
    """A copy of a template. With a closure instead, all threads would count one cell."""
    if arguments not in _TEMPLATES:
        raise TypeError(
            f"no signature follows from the arguments {arguments!r} of {op.name}: write its "
            "function, and mark it @public"
        )
    template = _TEMPLATES[arguments]
    code = template.__code__.replace(co_name=op.name, co_qualname=op.name)
    function = types.FunctionType(code, globals() | {"OP": op}, None, template.__defaults__)
    function.__doc__, function.__annotations__ = doc, template.__annotations__
    return function
