"""Derivatives on large arrays, in fewer passes than their rules make. Arrays in, arrays out.

Each has a rule in ``_rules.py`` that gives the same values on anything else. ``spare`` is ``g`` if
it may be overwritten.
"""

from typing import Any

import numpy as np

from . import _kernels
from ._kernels import Array, Ints, blocks, in_front, masked, row_sums


def _room(g: Array, spare: Array | None) -> Array:
    return np.empty_like(g) if spare is None else spare


def relu(g: Array, out: Array, spare: Array | None) -> Array:
    return masked(g, out > 0, _room(g, spare))


def tanh(spare: Array, out: Array) -> Array:
    for _, (given, y) in blocks(None, spare, out):
        damping = y * y
        damping *= given
        given -= damping
    return spare


def sigmoid(g: Array, out: Array, spare: Array | None) -> Array:
    result = _room(g, spare)
    for _, (given, y, into) in blocks(None, g, out, result):
        np.multiply(given, y, into)
        into *= 1 - y
    return result


def power(g: Array, x: Array, exponent: Any, spare: Array | None) -> Array:
    result = _room(g, spare)
    for _, (given, base, into) in blocks(None, g, x, result):
        slope = _kernels.power(base, exponent - 1)
        slope *= exponent
        np.multiply(given, slope, into)
    return result


def softmax(g: Array, out: Array, axis: int, spare: Array | None) -> Array:
    result = _room(g, spare)
    for along, (given, y, into) in blocks(axis, g, out, result):
        is_last = along == y.ndim - 1
        dots = np.vecdot(given, y)[..., None] if is_last else row_sums(given * y, along)
        np.subtract(given, dots, into)
        into *= y
    return result


def log_softmax(g: Array, out: Array, axis: int, spare: Array | None) -> Array:
    result = _room(g, spare)
    for along, (given, y, into) in blocks(axis, g, out, result):
        share = np.exp(y)
        share *= row_sums(given, along)
        np.subtract(given, share, into)
    return result


def extreme(g: Array, x: Array, out: Array, axes: Ints) -> Array:
    """For short axes: one long pass for each position along them."""
    result = np.empty_like(x)
    source, target = in_front(x, axes), in_front(result, axes)
    best = out.reshape(source.shape[len(axes) :])
    has_nan = np.isnan(best).any()
    ties, counts = {}, np.zeros(best.shape, np.uint8)
    for position in np.ndindex(source.shape[: len(axes)]):
        ties[position] = source[position] == best
        if has_nan:
            ties[position] |= np.isnan(source[position])
        counts += ties[position].view(np.uint8)
    share = g.reshape(best.shape) / counts
    for position, chosen in ties.items():
        np.multiply(chosen, share, target[position])
    return result
