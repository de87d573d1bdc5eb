"""Guards made of guards: on one value, on a call's arguments, and on a whole tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..distributed import DistInfo
from ..tensor import Tensor
from ._arrays import (
    DtypeMatchGuard,
    ShapeMatchGuard,
    Size,
    StopGradientMatchGuard,
    TensorDistMetaMatchGuard,
    as_axes,
    is_array,
)
from ._guard import Guard, Miss, Notes, show, show_type
from ._objects import InstanceCheckGuard

type Step = Callable[[Any, Notes], bool]
_TENSOR_GUARDS = (
    DtypeMatchGuard,
    ShapeMatchGuard,
    StopGradientMatchGuard,
    TensorDistMetaMatchGuard,
)


class GuardGroup(Guard):
    """Every one of ``guards`` hits. They are tried in order, up to the first miss."""

    __slots__ = ("_guards", "_steps")

    def __init__(self, guards: Iterable[Guard]) -> None:
        flat: list[Guard] = []
        for guard in _as_guards(guards, "GuardGroup"):
            flat += guard._guards if isinstance(guard, GuardGroup) else [guard]
        self._guards: tuple[Guard, ...] = tuple(dict.fromkeys(flat))
        self._steps = tuple(_steps(self._guards))

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The members, with those of nested groups in their place."""
        return self._guards

    def check(self, value: object) -> bool:
        """Whether every member hits. An exception on the way is a miss."""
        notes: Notes = {}
        try:
            for step in self._steps:
                if not step(value, notes):
                    return False
        except Exception:
            return False
        return True

    def _match(self, value: Any, notes: Notes) -> bool:
        for step in self._steps:  # noqa: SIM110 (a generator would double the cost)
            if not step(value, notes):
                return False
        return True

    def _expected(self) -> str:
        return ", ".join(guard._expected() for guard in self._guards) or "anything"

    def _expired(self) -> bool:
        return any(guard._expired() for guard in self._guards)

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        return next(filter(None, (g._explain(value, notes, where) for g in self._guards)), None)


def _as_guards(guards: Iterable[Guard], owner: str) -> tuple[Guard, ...]:
    if not isinstance(guards, Iterable):
        raise TypeError(f"{owner} needs a list of guards, not {show(guards)}")
    found = tuple(guards)
    for guard in found:
        if not isinstance(guard, Guard):
            raise TypeError(f"{owner} needs guards, not {show(guard)}")
    return found


def _steps(guards: Sequence[Guard]) -> Iterator[Step]:
    """One step for each guard, but only one for a tensor's four when they stand together."""
    for about_tensors, members in itertools.groupby(guards, lambda g: type(g) in _TENSOR_GUARDS):
        run = list(members)
        by_type: dict[type, Any] = {type(guard): guard for guard in run}
        if about_tensors and len(run) == len(by_type) == len(_TENSOR_GUARDS):
            yield _tensor_step(*(by_type[cls] for cls in _TENSOR_GUARDS))
        else:
            yield from (guard._match for guard in run)


def _tensor_step(
    dtype_guard: DtypeMatchGuard,
    shape_guard: ShapeMatchGuard,
    flag_guard: StopGradientMatchGuard,
    dist_guard: TensorDistMetaMatchGuard,
) -> Step:
    dtype, flag = dtype_guard._dtype, flag_guard._flag
    shape, exact, fits = shape_guard._sizes, shape_guard._exact, shape_guard._fits
    plain, spread = dist_guard._plain, dist_guard._match

    def step(value: Any, notes: Notes) -> bool:
        if type(value) is not Tensor and not issubclass(type(value), Tensor):
            return False
        found = value.dtype
        return (
            (found is dtype or found == dtype)
            and value.stop_gradient is flag
            and (value._layout is None if plain else spread(value, notes))
            and (value.shape == shape if exact else fits(value.shape, notes))
        )

    return step


class CallGuard(Guard):
    """The value is a tuple or list of arguments, and each hits its own guard.

    A named size must be the same in all of them.
    """

    __slots__ = ("_guards",)

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = _as_guards(guards, "CallGuard")

    @property
    def guards(self) -> tuple[Guard, ...]:
        """One for each argument."""
        return self._guards

    def _fits(self, value: Any) -> bool:
        return (type(value) is tuple or type(value) is list) and len(value) == len(self._guards)

    def _match(self, value: Any, notes: Notes) -> bool:
        if not self._fits(value):
            return False
        index = 0
        for guard in self._guards:
            if not guard._match(value[index], notes):
                return False
            index += 1  # noqa: SIM113
        return True

    def _expected(self) -> str:
        return f"a tuple or list of length {len(self._guards)}"

    def _expired(self) -> bool:
        return any(guard._expired() for guard in self._guards)

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        if not self._fits(value):
            return Miss(self, self._expected(), show(value), where)
        return self._blame_among(value, notes, (f"{where}[{i}]" for i in range(len(value))))

    def _blame_among(self, values: Any, notes: Notes, names: Iterable[str]) -> Miss | None:
        for guard, value, name in zip(self._guards, values, names, strict=True):
            if miss := guard._explain(value, notes, name):
                return miss
        return None


def guard_for(
    tensor: Tensor | NDArray[Any], dynamic_axes: Iterable[int] | Mapping[int, str | None] = ()
) -> GuardGroup:
    """The guards on a tensor's dtype, shape, ``stop_gradient`` and distribution, as they are now.

    For an array, those on its being one, its dtype and its shape. ``dynamic_axes`` lists the axes
    that may have any size but 0, or maps them to names. An axis that is empty now must stay so.
    """
    if not is_array(tensor):
        raise TypeError(f"guard_for needs a tensor or an array, not {show_type(type(tensor))}")
    sizes: list[Size] = list(tensor.shape)
    axes = as_axes(dynamic_axes, len(sizes))
    names = list(dynamic_axes.values()) if isinstance(dynamic_axes, Mapping) else [None] * len(axes)
    for axis, name in zip(axes, names, strict=True):
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name of a size must be a str or None, not {show(name)}")
        if sizes[axis] != 0:
            sizes[axis] = name
    form = [DtypeMatchGuard(tensor.dtype), ShapeMatchGuard(sizes)]
    if not isinstance(tensor, Tensor):
        return GuardGroup([InstanceCheckGuard(np.ndarray), *form])
    flag = StopGradientMatchGuard(tensor.stop_gradient)
    dynamic = [axis for axis in axes if sizes[axis] != 0]
    spread = TensorDistMetaMatchGuard(DistInfo.from_tensor(tensor), dynamic)
    return GuardGroup([*form, flag, spread])
