"""Taking a value apart, so that each part can be compared by type as well as by ``==``."""

import array as arrays
import dataclasses
import functools
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from ..tensor import Tensor
from ._guard import show


class Anatomy(NamedTuple):
    """How to take apart the values of one type."""

    split: Callable[[Any], Sequence[Any]]
    # The path from the value to one of its parts, given the parts and an index.
    step: Callable[[Any, Sequence[Any], int], str] = lambda value, parts, index: ""
    sized: bool = False  # len() is a cheap first test


def _attributes(*names: str) -> Anatomy:
    return Anatomy(
        lambda value: [getattr(value, name) for name in names],
        lambda value, parts, index: f".{names[index]}",
    )


def _pairs(mapping: Any) -> list[Any]:
    return [part for pair in tuple(mapping.items()) for part in pair]


def _pair_step(value: Any, parts: Sequence[Any], index: int) -> str:
    return f"[{show(parts[index - 1])}]" if index % 2 else f".keys()[{index // 2}]"


def _fields(value: Any) -> list[Any]:
    return [getattr(value, field.name, dataclasses.MISSING) for field in dataclasses.fields(value)]


def _reduce(value: Any) -> list[Any]:
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        raise TypeError(f"{show(value)} is pickled by name")
    # The fourth and fifth are iterators over items.
    return [list(part) if index in (3, 4) and part else part for index, part in enumerate(recipe)]


def _plus(anatomy: Anatomy, extra: Callable[[Any], Any], name: str) -> Anatomy:
    """The same parts, and one more."""
    return Anatomy(
        lambda value: [*anatomy.split(value), extra(value)],
        lambda value, parts, i: name if i == len(parts) - 1 else anatomy.step(value, parts, i),
        anatomy.sized,
    )


def _as(convert: Callable[[Any], Any]) -> Anatomy:
    return Anatomy(lambda value: [convert(value)])


_SEQUENCE = Anatomy(tuple, lambda value, parts, index: f"[{index}]", True)
_MAPPING = Anatomy(_pairs, _pair_step, True)
_DATACLASS = Anatomy(_fields, lambda value, parts, i: f".{dataclasses.fields(value)[i].name}")
PICKLED = Anatomy(_reduce)
# Arrays whose bytes are pointers.
BOXED = Anatomy(lambda array: [array.dtype, array.shape, array.ravel().tolist()])

_BUILT_IN: dict[type, Anatomy] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    deque: _plus(_SEQUENCE, lambda value: value.maxlen, ".maxlen"),
    dict: _MAPPING,
    OrderedDict: _MAPPING,
    defaultdict: _plus(_MAPPING, lambda value: value.default_factory, ".default_factory"),
    UserList: _attributes("data"),
    UserDict: _attributes("data"),
    ChainMap: _attributes("maps"),
    types.MappingProxyType: _MAPPING,
    types.SimpleNamespace: _as(vars),
    types.MethodType: _attributes("__func__", "__self__"),
    slice: _attributes("start", "stop", "step"),
    range: _attributes("start", "stop", "step"),
    complex: _attributes("real", "imag"),
    Decimal: _as(lambda value: tuple(value.as_tuple())),
    bytearray: _as(bytes),
    arrays.array: _as(lambda value: (value.typecode, *value)),
    memoryview: _as(lambda value: (value.format, value.shape, value.tobytes())),
    # Instances of exactly the following never get here; those of their subclasses do.
    int: _as(int.__int__),
    float: _as(float.__float__),
    str: _as(str.__str__),
    bytes: _as(lambda value: bytes(memoryview(value))),
    set: _as(set),
    frozenset: _as(set),
    np.ndarray: _as(np.asarray),
}
_MASKED = Anatomy(lambda array: [np.asarray(array), np.ma.getmaskarray(array)])


def _shard(tensor: Tensor) -> list[Any]:
    """Only this rank's elements: fetching the others would wait for their ranks."""
    layout, where = tensor._layout, None
    if layout is not None:
        where = repr((layout.shape, layout.mesh.shape, layout.mesh.process_ids, layout.placements))
    array = tensor._array()
    return [where, array.astype(array.dtype.newbyteorder("="), copy=False)]


def anatomy_of(cls: type) -> Anatomy | None:
    """None for a class that only its own ``__eq__`` understands."""
    if issubclass(cls, Tensor):
        return Anatomy(_shard)
    if issubclass(cls, np.generic):
        return _as(np.asarray)
    if issubclass(cls, np.ndarray) and issubclass(cls, np.ma.MaskedArray):
        return _MASKED
    for base in cls.__mro__:
        if anatomy := _BUILT_IN.get(base):
            return anatomy if base is cls else _plus(anatomy, object.__getstate__, ".__dict__")
    return _DATACLASS if _compares_its_fields(cls) else None


def _compares_its_fields(cls: type) -> bool:
    """Whether the class's ``==`` does just what ``dataclass`` would have generated."""
    owner: Any = next(base for base in cls.__mro__ if "__eq__" in vars(base))
    if not dataclasses.is_dataclass(owner):
        return False
    names = tuple(field.name for field in dataclasses.fields(owner) if field.compare)
    return bool(_instructions(vars(owner)["__eq__"]) == _generated_eq(names))


@functools.lru_cache(maxsize=256)
def _generated_eq(names: tuple[str, ...]) -> Any:
    return _instructions(dataclasses.make_dataclass("Model", names, init=False, repr=False).__eq__)


def _instructions(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)
