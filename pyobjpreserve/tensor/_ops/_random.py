"""Random tensors. Each thread draws from a stream of its own, so none disturbs another."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .._convert import as_dtype, as_integers, as_tensor, dtype_or_default
from .._graph import _modes
from .._native import adopt
from ._rules import WHERE
from ._table import public, public_function

if TYPE_CHECKING:
    from .._tensor import Tensor


class _Family:
    """The streams of one seed. Threads that have not been seeded take the next unused one."""

    def __init__(self, entropy: int | None) -> None:
        self.entropy = np.random.SeedSequence(entropy).entropy
        self._takers: dict[int, object] = {0: None}

    def stream(self, number: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=(number,)))

    def unused_stream(self) -> np.random.Generator:
        number, claim = len(self._takers), object()
        while self._takers.setdefault(number, claim) is not claim:
            number += 1
        return self.stream(number)


class _Stream(threading.local):
    generator: np.random.Generator | None = None
    borrowed = False  # it stands in for the thread's own, in a rank or in a second run


_family = _Family(None)
_own = _Stream()


@public_function
def seed(value: int) -> None:
    """Restart this thread's random draws. No thread that has drawn already is affected.

    A thread that draws without a seed gets a distinct stream from the main thread's latest.
    """
    global _family
    if operator.index(value) < 0:
        raise ValueError(f"a seed must not be negative, and {value} is")
    family = _Family(operator.index(value))
    if threading.current_thread() is threading.main_thread() and not _own.borrowed:
        _family = family
    _own.generator = family.stream(0)


def _generator() -> np.random.Generator:
    if _own.generator is None:
        _own.generator = _family.unused_stream()
    return _own.generator


def _source(*form: Any) -> np.random.Generator:
    """The generator, about to draw numbers of this kind and shape."""
    generator = _generator()
    for reader in _modes.current().readers:
        reader.draws(form, generator)
    return generator


def position() -> Any:
    """Where this thread's stream stands."""
    return _generator().bit_generator.state


def move_to(start: Any) -> None:
    """Go on from a position."""
    _generator().bit_generator.state = start


@public_function
def get_rng_state() -> dict[str, Any]:
    """Where this thread's random stream stands, as plain data that can be pickled."""
    return dict(position())


@public_function
def set_rng_state(state: dict[str, Any]) -> None:
    """Make this thread draw on from a ``get_rng_state()``."""
    bits = np.random.PCG64(0)
    try:
        bits.state = state  # type: ignore[assignment]
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        kind = ValueError if isinstance(state, dict) else TypeError
        raise kind(f"set_rng_state() needs what get_rng_state() gave, not {state!r:.80}") from error
    _own.generator = np.random.Generator(bits)


def drawing_from[T](start: Any, function: Callable[..., T], /, *args: Any) -> tuple[T, Any]:
    """Call a function that draws from a position, and leave the thread's own stream where it is.

    Gives its result, and the position that it reached, or None if it chose a stream of its own.
    """
    bits, generator, borrowed = np.random.PCG64(0), _own.generator, _own.borrowed
    bits.state = start
    try:
        _own.generator, _own.borrowed = np.random.Generator(bits), True
        return function(*args), bits.state if _generator().bit_generator is bits else None
    finally:
        _own.generator, _own.borrowed = generator, borrowed


def _form(shape: Any, dtype: DTypeLike | None) -> tuple[tuple[int, ...], np.dtype[Any], Any]:
    wanted = dtype_or_default(dtype)
    if wanted.kind != "f":
        raise TypeError(f"random tensors need a floating-point dtype, not {wanted}")
    return as_integers(shape, "shape"), wanted, np.float32 if wanted.itemsize <= 4 else np.float64


@public_function
def randn(shape: int | Iterable[int], dtype: DTypeLike | None = None) -> Tensor:
    """Draws from the standard normal distribution."""
    sizes, wanted, drawn = _form(shape, dtype)
    return adopt(_source("randn", sizes).standard_normal(sizes, drawn).astype(wanted, copy=False))


@public_function
def rand(shape: int | Iterable[int], dtype: DTypeLike | None = None) -> Tensor:
    """Uniform draws from [0, 1)."""
    sizes, wanted, drawn = _form(shape, dtype)
    values = _source("rand", sizes).random(sizes, drawn).astype(wanted, copy=False)
    if wanted.char == "e":  # rounding to float16 can reach 1
        values = np.minimum(values, 1 - np.finfo(np.float16).epsneg)
    return adopt(values)


@public_function
def randint(
    low: int = 0,
    high: int | None = None,
    shape: int | Iterable[int] = (1,),
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Uniform integers from [low, high), or from [0, low) with no ``high``; int64 by default."""
    start, end = map(operator.index, (0, low) if high is None else (low, high))
    wanted = as_dtype("int64" if dtype is None else dtype)
    if wanted.kind not in "iu":
        raise TypeError(f"randint() needs an integer dtype, not {wanted}")
    if start >= end:
        raise ValueError(f"randint() has nothing to draw from [{start}, {end})")
    sizes = as_integers(shape, "shape")
    return adopt(_source("randint", sizes).integers(start, end, sizes, wanted))


@public
def dropout(x: Any, p: float = 0.5, *, training: bool = True) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest to keep the mean."""
    tensor = as_tensor(x)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be a probability, not {p!r}")
    if not training or p == 0:
        return tensor
    mask = np.asarray(_source("dropout", tensor.shape).random(tensor.shape) >= p)
    kept = adopt(mask if tensor._layout is None else tensor._layout.agree(mask))
    return WHERE(kept, tensor * (1 / (1 - float(p)) if p < 1 else 0.0), 0)
