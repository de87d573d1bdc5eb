"""Derivatives on large arrays, in fewer passes than their rules make. Arrays in, arrays out.

Each has a rule in ``_rules.py`` that gives the same values on anything else.
"""

from typing import Any

import numpy as np

from . import _kernels
from ._kernels import Array, Ints, blocks, in_front, masked, row_sums


def relu(g: Array, out: Array) -> Array:
    return masked(g, out > 0, np.empty_like(g))


def sigmoid(g: Array, out: Array) -> Array:
    result = np.empty_like(g)
    for _, (given, y, into) in blocks(None, g, out, result):
        np.multiply(given, y, into)
        into *= 1 - y
    return result


def power(g: Array, x: Array, exponent: Any) -> Array:
    result = np.empty_like(g)
    for _, (given, base, into) in blocks(None, g, x, result):
        np.multiply(given, exponent * _kernels.power(base, exponent - 1), into)
    return result


def softmax(g: Array, out: Array, axis: int) -> Array:
    result = np.empty_like(g)
    for along, (given, y, into) in blocks(axis, g, out, result):
        np.subtract(given, row_sums(given * y, along), into)
        into *= y
    return result


def log_softmax(g: Array, out: Array, axis: int) -> Array:
    result = np.empty_like(g)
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
