"""Guards on the form of a tensor or an array. None of them reads an element."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..distributed import DistInfo
from ..tensor import Tensor
from ._guard import Guard, Notes, as_count, show, show_type

type Size = int | str | None
_ARRAYS = (Tensor, np.ndarray)


def is_array(value: object) -> bool:
    """Unlike ``isinstance``, this does not believe an object's ``__class__``."""
    return issubclass(type(value), _ARRAYS)


def is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)


class DtypeMatchGuard(Guard):
    """The value is a tensor or an array of this dtype."""

    __slots__ = ("_dtype",)

    def __init__(self, dtype: DTypeLike) -> None:
        try:
            found = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            found = None
        if found is None:
            raise TypeError(f"DtypeMatchGuard needs a dtype or its name, not {show(dtype)}")
        self._dtype = found if found.names is None else copy.deepcopy(found)  # names are writable

    def _match(self, value: Any, notes: Notes) -> bool:
        return issubclass(type(value), _ARRAYS) and bool(self._dtype == value.dtype)

    def _expected(self) -> str:
        return str(self._dtype)

    def _found(self, value: Any, notes: Notes) -> str:
        return str(value.dtype) if is_array(value) else show_type(type(value))


class ShapeMatchGuard(Guard):
    """The value is a tensor or an array of this shape.

    None or -1 is any size of at least ``min_size``. So is a string, which also has to be the same
    size wherever it appears in one check.
    """

    __slots__ = ("_exact", "_min_size", "_sizes")

    def __init__(self, shape: Sequence[Size], min_size: int = 1) -> None:
        if not isinstance(shape, list | tuple):
            raise TypeError(f"a shape must be a list or a tuple, not {show(shape)}")
        self._min_size = as_count(min_size, "min_size")
        self._sizes = tuple(map(_as_size, shape))
        self._exact = all(type(size) is int for size in self._sizes)

    def _match(self, value: Any, notes: Notes) -> bool:
        return issubclass(type(value), _ARRAYS) and self._fits(value.shape, notes)

    def _fits(self, shape: tuple[int, ...], notes: Notes) -> bool:
        sizes = self._sizes
        if self._exact:
            return sizes == shape
        if len(shape) != len(sizes):
            return False
        axis = 0
        for size in sizes:
            found = shape[axis]
            axis += 1  # noqa: SIM113 (enumerate and zip cost as much as the loop)
            if type(size) is int:
                if found != size:
                    return False
            elif found < self._min_size or (
                size is not None and notes.setdefault(size, found) != found
            ):
                return False
        return True

    def _expected(self) -> str:
        least = "" if self._exact else f" with dynamic sizes of at least {self._min_size}"
        return f"shape {self._sizes}{least}"

    def _found(self, value: Any, notes: Notes) -> str:
        if not is_array(value):
            return show_type(type(value))
        for size, found in zip(self._sizes, value.shape, strict=False):
            if isinstance(size, str) and notes.get(size, found) != found:
                return f"shape {value.shape} where {size!r} is already {notes[size]}"
        return f"shape {value.shape}"


def _as_size(size: Any) -> Size:
    if size is None:
        return None
    if isinstance(size, str):
        return str.__str__(size)
    size = as_count(size, "a size that is not None or a name", -1)
    return None if size == -1 else size


class StopGradientMatchGuard(Guard):
    """The value is a tensor whose ``stop_gradient`` is ``flag``."""

    __slots__ = ("_flag",)

    def __init__(self, flag: bool) -> None:
        if not isinstance(flag, bool | np.bool):
            raise TypeError(f"stop_gradient is True or False, not {show(flag)}")
        self._flag = bool(flag)

    def _match(self, value: Any, notes: Notes) -> bool:
        return issubclass(type(value), Tensor) and value.stop_gradient is self._flag

    def _expected(self) -> str:
        return f"stop_gradient={self._flag}"

    def _found(self, value: Any, notes: Notes) -> str:
        # Not read again: another thread may have flipped it back.
        return f"stop_gradient={not self._flag}" if is_tensor(value) else show_type(type(value))


class TensorDistMetaMatchGuard(Guard):
    """The value is a tensor distributed as ``dist_info`` says, or a plain one if that is None.

    It compares the mesh's shape and process ids, the placements (and so ``dims_mapping``), and the
    local shape, in which ``dynamic_axes`` may have any size. It never communicates.
    """

    __slots__ = ("_form", "_local", "_plain", "_text")

    def __init__(self, dist_info: DistInfo | None, dynamic_axes: Iterable[int] = ()) -> None:
        self._plain = dist_info is None
        self._text = "a plain tensor"
        if dist_info is None:
            return
        if not isinstance(dist_info, DistInfo):
            raise TypeError(
                f"TensorDistMetaMatchGuard needs a DistInfo or None, not {show(dist_info)}"
            )
        local: list[Size] = list(dist_info.local_shape)
        for axis in as_axes(dynamic_axes, len(dist_info.dims_mapping)):
            local[axis] = None
        self._form = _form(dist_info)
        self._local = ShapeMatchGuard(local, min_size=0)  # a short axis leaves some shards empty
        self._text = _describe(dist_info, local)

    def _match(self, value: Any, notes: Notes) -> bool:
        if not issubclass(type(value), Tensor):
            return False
        if self._plain:
            return value._layout is None
        info = DistInfo.from_tensor(value)
        return (
            info is not None
            and _form(info) == self._form
            and self._local._fits(info.local_shape, notes)
        )

    def _expected(self) -> str:
        return self._text

    def _found(self, value: Any, notes: Notes) -> str:
        if not is_tensor(value):
            return show_type(type(value))
        info = DistInfo.from_tensor(value)
        return "a plain tensor" if info is None else _describe(info, info.local_shape)


def _form(info: DistInfo) -> tuple[object, ...]:
    layout = info._layout
    return layout.mesh.shape, layout.mesh.process_ids, layout.placements, len(layout.shape)


def _describe(info: DistInfo, local: Sequence[Size]) -> str:
    return (
        f"{info.placements} on ranks {info.mesh.process_ids} in a mesh of shape {info.mesh.shape} "
        f"with dims_mapping {info.dims_mapping} and local shape {tuple(local)}"
    )


def as_axes(axes: Iterable[int], ndim: int) -> list[int]:
    if not isinstance(axes, Iterable):
        raise TypeError(f"dynamic_axes must be a list of axes, not {show(axes)}")
    found = [as_count(axis, f"an axis of {ndim}", -ndim) for axis in axes]
    if any(axis >= ndim for axis in found):
        raise ValueError(f"an axis of {ndim} must be less than {ndim}, not {max(found)}")
    found = [axis % ndim for axis in found]
    if len(set(found)) < len(found):
        raise ValueError(f"dynamic_axes lists an axis twice: {found}")
    return found
