"""Settings that hold for one thread or asyncio task: grad mode, and what watches the ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast, overload

from .. import _native
from .._native import is_grad_enabled

if TYPE_CHECKING:
    from numpy.random import Generator as Random

    from .._tensor import Tensor

type Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Any]]


class Reader(Protocol):
    """Hears of the data that a stretch of code uses."""

    def read(self, tensor: Tensor, as_values: bool) -> None:
        """``as_values``: not for an op, an alias or a saved record, so they could go anywhere."""

    def derived(self, result: Tensor, operands: Iterable[Any]) -> None:
        """An op or a write has computed ``result`` from the operands, its name first."""

    def draws(self, form: Any, generator: Random) -> None:
        """Random numbers of this kind and shape are about to be drawn."""


class Replay(Protocol):
    """The second run of a recomputed function."""

    began: _native.Moment

    def skips_write(self, tensor: Tensor, recorded: bool) -> bool:
        """Whether the first run has made this write already."""


class State(NamedTuple):
    """The stacks are kept here, not in the context managers, so threads can share those."""

    hooks: tuple[Hooks, ...] = ()
    anomaly: tuple[Any, ...] = ()
    inside_node: bool = False  # a layer or a rule is running, and answers for its own ops
    readers: tuple[Reader, ...] = ()
    replay: Replay | None = None

    @property
    def watched(self) -> bool:
        """Whether Python must hear of each op."""
        return bool(self.hooks or self.anomaly or self.readers)


_DEFAULT = _native.constant(State())


def current() -> State:
    return _native.get_state() or _DEFAULT


def change(**settings: Any) -> None:
    state = current()._replace(**settings)
    _native.set_state(state, state.watched)


def call_with[T](settings: dict[str, Any], function: Callable[..., T], /, *args: Any) -> T:
    before = current()
    watched = before.watched
    try:
        change(**settings)
        return function(*args)
    finally:
        _native.set_state(before, watched)  # one native call, which no Ctrl-C can cut short


def is_recomputing() -> bool:
    """Whether ``recompute`` is running a function for the second time, on this thread or task."""
    return current().replay is not None


def _set_grad(enabled: bool) -> None:
    _native.set_grad((enabled, _native.get_grad()[1]))


class _GradMode(_native.GradSwitch):
    _enabled: bool

    @overload
    def __new__(cls, /) -> Self: ...
    @overload
    def __new__[F: Callable[..., Any]](cls, function: F, /) -> F: ...  # type: ignore[misc]
    def __new__(cls, function: Callable[..., Any] | None = None, /) -> Any:
        mode = super().__new__(cls)
        return mode if function is None else mode(function)  # as a decorator with no parentheses

    def __reduce__(self) -> tuple[Any, ...]:
        return _native.GradSwitch.__new__, (type(self),), vars(self)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"{type(self).__name__} decorates a function, not {function!r}")
        return cast(F, functools.wraps(function)(_in_mode(self._enabled, function)))


def _in_mode(enabled: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.isasyncgenfunction(function):
        raise TypeError("use the grad mode in a with statement inside an async generator")

    def call(*args: Any, **kwargs: Any) -> Any:
        before = _native.get_grad()
        try:
            # As a with block does. A task made here would lose call_with_grad's mode on return.
            _native.set_grad((enabled, (*before, _native.running_layer())))
            return function(*args, **kwargs)
        finally:
            _native.set_grad(before)

    async def run(*args: Any, **kwargs: Any) -> Any:
        with set_grad_enabled(enabled):
            return await function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps = function(*args, **kwargs)
        resume, value = steps.send, None
        own = enabled, None  # it may yield from inside a with block of its own
        while True:
            callers = _native.get_grad()
            try:
                _native.set_grad(own)
                value = resume(value)
                own = _native.get_grad()
            except StopIteration as stop:
                return stop.value
            finally:
                _native.set_grad(callers)
            try:
                resume, value = steps.send, (yield value)
            except BaseException as error:
                resume, value = steps.throw, error

    if inspect.iscoroutinefunction(function):
        return run
    return generate if inspect.isgeneratorfunction(function) else call


class no_grad(_GradMode):
    """Record no ops, in a ``with`` block or a decorated function."""

    _enabled = False


class enable_grad(_GradMode):
    """Record ops again, in a ``with`` block or a decorated function."""

    _enabled = True


class set_grad_enabled(_GradMode):
    """Set the grad mode now. As a ``with`` block or a decorator, only for that code."""

    def __new__(cls, mode: bool) -> Self:
        return _native.GradSwitch.__new__(cls)

    def __init__(self, mode: bool) -> None:
        if mode not in (True, False):
            raise TypeError(f"set_grad_enabled() needs True or False, not {mode!r}")
        self._enabled = bool(mode)
        self._before = [is_grad_enabled()]
        _set_grad(self._enabled)

    def _undo(self) -> None:
        if self._before:
            _set_grad(self._before.pop())

    def __enter__(self) -> Self:
        self._undo()
        return super().__enter__()

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        self._undo()
        return super().__call__(function)


class saved_tensors_hooks:
    """Save ``pack(tensor)`` for backward instead of each tensor, and restore it with ``unpack``."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Any]) -> None:
        if not callable(pack) or not callable(unpack):
            raise TypeError("saved_tensors_hooks() needs two functions, pack and unpack")
        self._hooks = (pack, unpack)

    def __enter__(self) -> Self:
        change(hooks=(*current().hooks, self._hooks))
        return self

    def __exit__(self, *exception: object) -> None:
        change(hooks=current().hooks[:-1])


def _read(tensor: Tensor, as_values: bool) -> None:
    for reader in current().readers:
        reader.read(tensor, as_values)


_native.install("read", _read)
