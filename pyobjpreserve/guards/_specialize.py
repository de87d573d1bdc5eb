"""The ``specialize`` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast, overload

from ._arguments import Parameters, Rule
from ._cache import Cache, CacheInfo
from ._guard import Miss, as_count, show

type Builder[R] = Callable[..., Callable[..., R]]


class Specialized[R](Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> R: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...
    def explain(self, *args: Any, **kwargs: Any) -> list[Miss] | None: ...


class Decorator(Protocol):
    def __call__[R](self, builder: Builder[R], /) -> Specialized[R]: ...


@overload
def specialize[R](
    builder: Builder[R], /, *, guards: Mapping[str, Rule] | None = None, maxsize: int = 32
) -> Specialized[R]: ...
@overload
def specialize(*, guards: Mapping[str, Rule] | None = None, maxsize: int = 32) -> Decorator: ...
def specialize(
    builder: Builder[Any] | None = None,
    /,
    *,
    guards: Mapping[str, Rule] | None = None,
    maxsize: int = 32,
) -> Specialized[Any] | Decorator:
    """Decorate a builder, which takes a call's arguments and returns the function to call on them.

    That function is reused for later calls whose arguments hit the same guards. Tensors and arrays
    are guarded by type and ``guard_for``, data by value, and other objects by identity. ``guards``
    overrides this by parameter name: with a guard, a function from the argument to a guard, or
    None for no guard. The ``maxsize`` most recently used functions are kept.
    """
    maxsize = as_count(maxsize, "maxsize", 1)
    if guards is not None and not isinstance(guards, Mapping):
        raise TypeError(f"guards must map parameter names to their rules, not {show(guards)}")
    if builder is None:
        return functools.partial(specialize, guards=guards, maxsize=maxsize)
    if not callable(builder):
        raise TypeError(f"specialize decorates a function, not {show(builder)}")
    parameters = Parameters(builder, guards or {})
    cache, arity = Cache(builder, parameters, maxsize), parameters.arity

    @functools.wraps(builder)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        values = args
        if kwargs or len(args) != arity:
            values, args, kwargs = parameters.bind(args, kwargs)
        return cache.get(values, args, kwargs)(*args, **kwargs)

    def explain(*args: Any, **kwargs: Any) -> list[Miss] | None:
        """None if this call would hit; otherwise why it misses each entry. It builds nothing."""
        values = parameters.bind(args, kwargs)[0]
        misses = []
        for entry in cache.entries:
            miss = parameters.explain(entry.guard, values)
            if miss is None:
                return None
            misses.append(miss)
        return misses

    vars(dispatch).update(cache_info=cache.info, cache_clear=cache.clear, explain=explain)
    return cast("Specialized[Any]", dispatch)
