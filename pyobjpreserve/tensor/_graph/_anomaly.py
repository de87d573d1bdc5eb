"""Finding the op or layer that first makes a NaN or an infinity."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Self, cast

import numpy as np

from .._convert import is_tensor
from . import _modes

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FINITE, _INFINITE, _NAN = range(3)
_NUMERIC: tuple[type[Any], ...] = (np.ndarray, np.generic, float)


class detect_anomaly:
    """Raise ``RuntimeError`` when an op or layer makes a NaN or an infinity, forward or backward.

    Nodes recorded inside the block keep the stack of their forward call, and are also checked by a
    backward pass outside it.
    """

    def __enter__(self) -> Self:
        quiet = np.errstate(divide="ignore", over="ignore", invalid="ignore")  # we say it better
        quiet.__enter__()
        _modes.change(anomaly=(*_modes.current().anomaly, quiet))
        return self

    def __exit__(self, *exception: Any) -> None:
        stack = _modes.current().anomaly
        if stack:
            _modes.change(anomaly=stack[:-1])
            stack[-1].__exit__(*exception)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("use detect_anomaly() in a with statement inside a generator")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = run if inspect.iscoroutinefunction(function) else call
        return cast(F, functools.wraps(function)(wrapper))


def forward_stack() -> traceback.StackSummary:
    frames = traceback.walk_stack(sys._getframe(1))
    outside = (item for item in frames if not item[0].f_code.co_filename.startswith(PACKAGE))
    stack = traceback.StackSummary.extract(outside, limit=32, lookup_lines=False)
    stack.reverse()
    return stack


def worst(values: Iterable[Any]) -> int:
    found = _FINITE
    for value in values:
        array = value._peek_array() if is_tensor(value) and value.has_data else value
        if isinstance(array, _NUMERIC) and not np.isfinite(array).all():
            found = max(found, _NAN if np.isnan(array).any() else _INFINITE)
    return found


def check(
    name: str, phase: str, given: int, results: Iterable[Any], stack: traceback.StackSummary | None
) -> None:
    """Raise if the results are worse than ``given``, the worst of what they were made from."""
    made = worst(results)
    if made <= given:
        return
    where = (
        "The forward call was at:\n" + "".join(stack.format()).rstrip()
        if stack
        else "Run the forward pass under detect_anomaly() too, to see where it was called."
    )
    what = "a NaN" if made == _NAN else "an infinity"
    raise RuntimeError(f"{name} made {what} in its {phase} pass. {where}")
