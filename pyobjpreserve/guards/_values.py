"""Guards on values.

The expected value is turned into a tree of small guards, which shares nothing mutable with it.
A check walks that tree, so it ends even if the value it is given contains itself.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import math
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tensor import Tensor
from ._elements import differences, same_elements
from ._guard import Guard, Miss, Notes, one_line, show, show_type
from ._objects import ClassRef, IdMatchGuard
from ._parts import BOXED, PICKLED, Anatomy, anatomy_of

MAX_DEPTH = 100
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets


class ValueMatchGuard(Guard):
    """The value has the type of ``value`` and equals it as it was, and so does each part."""

    __slots__ = ("_tree",)

    def __init__(self, value: object) -> None:
        self._tree = Planter().plant(value)

    def _match(self, value: Any, notes: Notes) -> bool:
        return self._tree._match(value, notes)

    def _expected(self) -> str:
        return self._tree._expected()

    def _expired(self) -> bool:
        return self._tree._expired()

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        miss = self._tree._explain(value, notes, where)
        return miss and dataclasses.replace(miss, guard=self)


class AttributeMatchGuard(Guard):
    """The value's attribute ``name`` matches what ``obj``'s was, as in ``ValueMatchGuard``."""

    __slots__ = ("_attribute", "_tree")

    def __init__(self, obj: object, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an attribute's name must be a str, not {show(name)}")
        self._attribute = name
        self._tree = Planter().plant(getattr(obj, name))

    def _match(self, value: Any, notes: Notes) -> bool:
        return self._tree._match(getattr(value, self._attribute), notes)

    def _expected(self) -> str:
        return f".{one_line(self._attribute)} to be {self._tree._expected()}"

    def _expired(self) -> bool:
        return self._tree._expired()

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        where = f"{where}.{one_line(self._attribute)}"
        miss = self._tree._explain(getattr(value, self._attribute), notes, where)
        return miss and dataclasses.replace(miss, guard=self)


class Planter:
    """Makes the tree for one value."""

    def __init__(self) -> None:
        self.depth = 0
        # By address. Holding the value too keeps a temporary's address from being reused.
        self.done: dict[int, tuple[object, Guard]] = {}

    def plant(self, value: Any) -> Guard:
        cls = type(value)
        if value is None or cls is bool or cls is int or cls is str or cls is bytes:
            return _Scalar(value)
        if cls is float:
            return _Float(value)
        if id(value) in self.done:
            guard = self.done[id(value)][1]
            if isinstance(guard, _Container):
                guard.shared = True
            return guard
        if self.depth == MAX_DEPTH:
            raise ValueError(
                f"cannot guard a value that contains itself or is nested over {MAX_DEPTH} deep"
            )
        self.depth += 1
        try:
            guard = self.compound(value)
        finally:
            self.depth -= 1
        self.done[id(value)] = value, guard
        return guard

    def compound(self, value: Any) -> Guard:
        cls: Any = type(value)
        if issubclass(cls, np.ndarray | Tensor):
            return self.array(value)
        if cls is set or cls is frozenset:
            return _Members(value, self.hint, [(item, self.plant(item)) for item in tuple(value)])
        if cls.__eq__ is object.__eq__ or issubclass(cls, enum.Enum):
            return self.identity(value)
        if cls is types.BuiltinMethodType or cls is types.MethodWrapperType:
            return self.built_in(value)
        anatomy = anatomy_of(cls)
        return self.split(value, anatomy) if anatomy else self.opaque(value)

    @staticmethod
    def hint(member: Any) -> int:
        """A number that a set's member is likely to share with those that match its guard."""
        return hash(member)

    def array(self, value: Any) -> Guard:
        if type(value) is not np.ndarray:
            anatomy = anatomy_of(type(value))
            assert anatomy
            return self.split(value, anatomy)
        return self.split(value, BOXED) if value.dtype.hasobject else _Array(value)

    def identity(self, value: Any) -> Guard:
        return IdMatchGuard(value)

    def built_in(self, method: Any) -> Guard:
        """Each look-up of a bound built-in makes a new object, which refers to its owner."""
        owner = method.__self__
        if owner is None or isinstance(owner, types.ModuleType):
            return self.identity(method)
        anatomy = Anatomy(lambda value: [value.__qualname__, value.__self__])
        return _Parts(method, anatomy, [_Scalar(method.__qualname__), self.identity(owner)])

    def split(self, value: Any, anatomy: Anatomy) -> Guard:
        # NumPy's scalars are data even where arrays are guarded by their form only.
        plant = Planter().plant if isinstance(value, np.generic) else self.plant
        return _Parts(value, anatomy, map(plant, anatomy.split(value)))

    def opaque(self, value: Any) -> Guard:
        """Keep a copy for the class's ``==``; if no copy would do, compare what pickle saves."""
        try:
            guard = _Equal(copy.deepcopy(value))
        except Exception:
            pass
        else:
            if guard.copy is value:
                if type(value).__flags__ & IMMUTABLE_TYPE:
                    return guard
            elif guard.check(value) or not _Equal(value).check(value):
                return guard
        try:
            return self.split(value, PICKLED)
        except TypeError as error:
            raise TypeError(
                f"cannot guard the value of {show(value)}, because it cannot be copied ({error}): "
                "guard its identity or its attributes"
            ) from None


class _Node(Guard):
    __slots__ = ()

    @property
    def _name(self) -> str:
        return "ValueMatchGuard"


class _Equal(_Node):
    __slots__ = ("copy",)

    def __init__(self, copy: Any) -> None:
        self.copy = copy

    def _match(self, value: Any, notes: Notes) -> bool:
        if type(value) is not type(self.copy):
            return False
        answer = self.copy == value
        return answer is True or answer is np.True_  # not an array, nor a symbolic expression

    def _expected(self) -> str:
        return show(self.copy)

    def _found(self, value: Any, notes: Notes) -> str:
        same_type = type(value) is type(self.copy)
        return show(value) if same_type else f"{show(value)} of {show_type(type(value))}"


class _Scalar(_Equal):
    __slots__ = ()

    def _match(self, value: Any, notes: Notes) -> bool:
        return type(value) is type(self.copy) and value == self.copy


class _Float(_Equal):
    __slots__ = ()

    def _match(self, value: Any, notes: Notes) -> bool:
        if type(value) is not float:
            return False
        if value == self.copy:
            return value != 0 or math.copysign(1, value) == math.copysign(1, self.copy)
        return math.isnan(value) and math.isnan(self.copy)


class _Array(_Equal):
    __slots__ = ()

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array.copy().view(copy.deepcopy(array.dtype)))

    def _fits(self, value: Any) -> bool:
        mine = self.copy
        return type(value) is np.ndarray and (value.dtype, value.shape) == (mine.dtype, mine.shape)

    def _match(self, value: Any, notes: Notes) -> bool:
        return self._fits(value) and same_elements(self.copy, value)

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        if not self._fits(value):
            return Miss(self, self._expected(), show(value), where)
        differ = differences(self.copy, value)
        if not differ.any():
            return None
        index = tuple(map(int, np.unravel_index(differ.argmax(), differ.shape)))
        step = str(list(index)) if index else ""
        return Miss(self, show(self.copy[index]), show(value[index]), where + step)


class _Container(_Node):
    """Remembers its hits during a check if several paths lead to it, or the paths would add up."""

    __slots__ = ("cls", "mortal", "shared", "text")

    def __init__(self, value: Any, guards: Iterable[Guard]) -> None:
        self.cls = ClassRef(type(value))
        self.shared = False
        self.text = show(value, levels=1)
        # The identities anywhere below, if they are few: a hint, for _expired.
        below = (g.mortal if isinstance(g, _Container) else [g] for g in guards)
        found = {g: None for each in below for g in each if isinstance(g, IdMatchGuard)}
        self.mortal: list[IdMatchGuard] = list(found)[:16]

    def _expected(self) -> str:
        return self.text

    def _found(self, value: Any, notes: Notes) -> str:
        if type(value) is not self.cls():
            return f"{show(value)} of {show_type(type(value))}"
        return show(value)

    def _expired(self) -> bool:
        return self.cls() is None or any(guard._expired() for guard in self.mortal)


class _Parts(_Container):
    __slots__ = ("anatomy", "guards", "length")

    def __init__(self, value: Any, anatomy: Anatomy, guards: Iterable[Guard]) -> None:
        self.anatomy = anatomy
        self.guards = tuple(guards)
        self.length = len(value) if anatomy.sized else None
        super().__init__(value, self.guards)

    def _split(self, value: Any) -> Any:
        if type(value) is not self.cls() or (self.length is not None and len(value) != self.length):
            return None
        parts = self.anatomy.split(value)
        return parts if len(parts) == len(self.guards) else None

    def _match(self, value: Any, notes: Notes) -> bool:
        if self.shared and (self, id(value)) in notes:
            return True
        parts = self._split(value)
        if parts is None:
            return False
        for guard, part in zip(self.guards, parts):  # noqa: B905 (a keyword slows zip down)
            if not guard._match(part, notes):
                return False
        if self.shared:
            notes[self, id(value)] = value
        return True

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        if self.shared and (self, id(value)) in notes:
            return None
        parts = self._split(value)
        if parts is None:
            if type(value) is self.cls() and self.length is not None:
                return Miss(self, f"length {self.length}", f"length {len(value)}", where)
            return Miss(self, self.text, self._found(value, notes), where)
        for index, (guard, part) in enumerate(zip(self.guards, parts, strict=True)):
            if miss := guard._explain(part, notes, ""):
                step = self.anatomy.step(value, parts, index)
                return dataclasses.replace(miss, where=where + step + miss.where)
        notes[self, id(value)] = value
        return None


class _Members(_Container):
    """A set: each member must match a guard of its own."""

    __slots__ = ("by_hint", "hint", "length")

    def __init__(
        self, value: Any, hint: Callable[[Any], int], members: list[tuple[Any, Guard]]
    ) -> None:
        self.hint, self.length = hint, len(members)
        self.by_hint: dict[int, list[Guard]] = {}
        for item, guard in members:
            self.by_hint.setdefault(hint(item), []).append(guard)
        super().__init__(value, [guard for _, guard in members])

    def _match(self, value: Any, notes: Notes) -> bool:
        if type(value) is not self.cls() or len(value) != self.length:
            return False
        # A miss is remembered too, since an enclosing set goes on to try its other guards.
        if (self, id(value)) not in notes:
            notes[self, id(value)] = value, self._pair_off(value, notes)
        return bool(notes[self, id(value)][1])

    def _pair_off(self, value: Any, notes: Notes) -> bool:
        left = {code: list(guards) for code, guards in self.by_hint.items()}
        for item in tuple(value):
            # The hint finds the guard at once, unless it is an address, as a NaN's is.
            if not self._take(left, self.hint(item), item, notes) and not any(
                self._take(left, code, item, notes) for code in left
            ):
                return False
        return not left

    @staticmethod
    def _take(left: dict[int, list[Guard]], code: int, item: Any, notes: Notes) -> bool:
        for guard in left.get(code, ()):
            if guard._match(item, notes):
                left[code].remove(guard)
                if not left[code]:
                    del left[code]
                return True
        return False
