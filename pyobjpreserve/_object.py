"""The Python classes of the runtime's own native types."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple, SupportsIndex

from . import _runtime


class Object(_runtime.Wrapper):
    """The base of every wrapper.

    An instance keeps its identity, class, attributes and weakrefs for as long as either Python or
    native code holds it. ``class Job(Object, native="jobs.Job")`` ties a class to a type that C
    code has declared: objects born in C wrap as that class, and its fields become attributes.

    >>> import pyobjpreserve as po
    >>> class Job(po.Object):
    ...     pass
    >>> job = Job()
    >>> job.title = "report"
    >>> reference = po.Ref(job)  # as C code would hold it
    >>> del job
    >>> reference.get().title
    'report'
    """

    __module__ = "pyobjpreserve"
    __slots__ = ("__weakref__",) if _runtime.Wrapper.__dictoffset__ else ("__dict__", "__weakref__")

    def __init_subclass__(cls, native: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        names = {vars(base).get("__native_name__") for base in cls.__mro__[1:]}
        names.discard(None)
        own = native or getattr(cls, "__native_name__", None)
        if own is not None and not names <= set(_lineage(own)):
            raise TypeError(
                f"{cls.__name__} cannot be several native types at once: "
                f"{sorted(map(str, names | {own}))}"
            )
        # dataclass(slots=True) makes the class again from its namespace, without the keyword and
        # with a slot in place of each annotated Field.
        for name, declared in vars(cls).get("__dataclass_fields__", {}).items():
            if isinstance(declared.default, _runtime.Field | _runtime.WeakField):
                setattr(cls, name, declared.default)
        if native is not None:
            _tie(cls, native)
        elif "__native_name__" in vars(cls):
            _runtime.tie_class(cls, cls.__native_name__)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Python's own recipe knows only __dict__ and __slots__, and would drop the native state.
        cls: Any = type(self)
        later_bases: Any = super(Object, cls)
        if (
            later_bases.__reduce_ex__ is object.__reduce_ex__
            and cls.__reduce__ is object.__reduce__
            and cls.__getstate__ is object.__getstate__
        ):
            raise TypeError(
                f"cannot pickle or copy {cls.__name__!r} object: give its class a __reduce__ or a "
                "__getstate__ that saves its fields"
            )
        return super().__reduce_ex__(protocol)


def _lineage(name: str | None) -> Iterator[str]:
    """Yield the name of a native type, and then those of its bases."""
    while name is not None:
        yield name
        name = _runtime.describe_type(name)[1]


def _tie(cls: type[Object], name: str) -> None:
    tied, _ = _runtime.describe_type(name)
    # The same class statement may run again, as when its module is reloaded.
    place = (cls.__module__, cls.__qualname__)
    if tied is not None and (tied.__module__, tied.__qualname__) != place:
        raise TypeError(
            f"the native type {name!r} is already tied to {tied.__module__}.{tied.__qualname__}: "
            "subclass that instead"
        )
    # A native base that has no class among this one's bases gives its attributes to this one.
    inherited = {vars(base).get("__native_name__") for base in cls.__mro__[1:]}
    attributes: dict[str, object] = {}
    for level in takewhile(lambda level: level == name or level not in inherited, _lineage(name)):
        attributes = _runtime.make_attributes(cls, level) | attributes
    for attribute, descriptor in attributes.items():
        if type(vars(cls).get(attribute, descriptor)) is not type(descriptor):
            raise TypeError(
                f"{cls.__name__}.{attribute} hides a {type(descriptor).__name__} of the native "
                f"type {name!r}: rename one of them"
            )
        setattr(cls, attribute, descriptor)
    cls.__native_name__ = name
    _runtime.tie_class(cls, name)


_runtime.tie_class(Object, "pyobjpreserve.Object")


class RefList(_runtime.ListBase, Object, native="pyobjpreserve.RefList"):
    """A list of native strong edges. Each call is atomic; iteration sees one moment's items."""

    __module__ = "pyobjpreserve"
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._snapshot())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self._snapshot()[::-1])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} at {id(self):#x}>"


class RefSet(_runtime.SetBase, Object, native="pyobjpreserve.RefSet"):
    """A set of native strong edges, by identity.

    Each call is atomic and takes constant time. Iteration sees one moment's items, in no
    particular order.
    """

    __module__ = "pyobjpreserve"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} at {id(self):#x}>"


class Counts(NamedTuple):
    """The parts of an object's count word."""

    strong: int
    weak: int
    has_pyobject: bool


def counts(obj: Object) -> Counts:
    """Return the native counts of ``obj``. A fresh object gives ``(1, 0, True)``."""
    return Counts(*_runtime.counts(obj))
