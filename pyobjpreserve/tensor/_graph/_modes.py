"""Settings that hold for one thread or asyncio task: grad mode, and what watches the ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast, overload

from .. import _native
from .._native import is_grad_enabled

if TYPE_CHECKING:
    from .._tensor import Tensor

type Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Any]]


class State(NamedTuple):
    """The stacks are kept here, not in the context managers, so threads can share those."""

    outer_grad: tuple[bool, ...] = ()
    hooks: tuple[Hooks, ...] = ()
    anomaly: tuple[Any, ...] = ()
    inside_node: bool = False  # a layer or a rule is running, and answers for its own ops
    readers: tuple[Callable[[Tensor], None], ...] = ()
    replay_began: int | None = None  # a serial, while recompute runs a function again


_DEFAULT = _native.constant(State())


def current() -> State:
    return _native.get_state() or _DEFAULT


def change(grad: bool | None = None, **settings: Any) -> None:
    state = current()._replace(**settings) if settings else current()
    watched = bool(state.hooks or state.anomaly or state.readers)
    _native.set_mode(is_grad_enabled() if grad is None else grad, watched, state)


def call_with[T](settings: dict[str, Any], function: Callable[..., T], /, *args: Any) -> T:
    before = current()
    change(**settings)
    try:
        return function(*args)
    finally:
        change(**{name: getattr(before, name) for name in settings})


class _GradMode:
    _enabled: bool

    @overload
    def __new__(cls, /) -> Self: ...
    @overload
    def __new__[F: Callable[..., Any]](cls, function: F, /) -> F: ...  # type: ignore[misc]
    def __new__(cls, function: Callable[..., Any] | None = None, /) -> Any:
        mode = super().__new__(cls)
        return mode if function is None else mode(function)  # as a decorator with no parentheses

    def __enter__(self) -> Self:
        change(self._enabled, outer_grad=(*current().outer_grad, is_grad_enabled()))
        return self

    def __exit__(self, *exception: object) -> None:
        stack = current().outer_grad
        if stack:  # empty if a generator is being closed on another thread
            change(stack[-1], outer_grad=stack[:-1])

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"{type(self).__name__} decorates a function, not {function!r}")
        return cast(F, functools.wraps(function)(_in_mode(self._enabled, function)))


type _GradState = tuple[bool, tuple[bool, ...]]


def _swap_grad(new: _GradState) -> _GradState:
    old = is_grad_enabled(), current().outer_grad
    change(new[0], outer_grad=new[1])
    return old


def _in_mode(enabled: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.isasyncgenfunction(function):
        raise TypeError("use the grad mode in a with statement inside an async generator")

    def call(*args: Any, **kwargs: Any) -> Any:
        before = is_grad_enabled()
        change(enabled)  # not call_with_grad, whose mode a task made here would lose on return
        try:
            return function(*args, **kwargs)
        finally:
            change(before)

    async def run(*args: Any, **kwargs: Any) -> Any:
        with set_grad_enabled(enabled):
            return await function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps = function(*args, **kwargs)
        resume, value = steps.send, None
        own: _GradState = enabled, ()  # it may yield from inside a with block of its own
        while True:
            callers = _swap_grad(own)
            try:
                value = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                own = _swap_grad(callers)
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
        return object.__new__(cls)

    def __init__(self, mode: bool) -> None:
        if mode not in (True, False):
            raise TypeError(f"set_grad_enabled() needs True or False, not {mode!r}")
        self._enabled = bool(mode)
        self._before = [is_grad_enabled()]
        change(self._enabled)

    def _undo(self) -> None:
        if self._before:
            change(self._before.pop())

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


def _read(tensor: Tensor) -> None:
    for reader in current().readers:
        reader(tensor)


_native.install("read", _read)
