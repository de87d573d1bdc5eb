"""A small summary of an array to which every element contributes, for comparing two runs.

Floats need not repeat to the last bit, since a threaded sum does not. So each stretch of up to 256
is reduced to a sum with fixed random weights, in one matrix product that runs at the speed of
memory, and those sums are compared up to rounding. Integers and bools also get a checksum.
"""

from __future__ import annotations

import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LONGEST_STRETCH, _FEWEST_SUMS = 256, 32
_ROUNDING = {2: 2e-3, 4: 1e-4}  # relative, by the bytes of a float
_ROUNDING_OF_DOUBLES = 1e-8
_draws = np.random.default_rng(0).uniform(-0.5, 0.5, _LONGEST_STRETCH)
_WEIGHTS = (_draws + np.sign(_draws) * 0.75).astype(np.float32)  # none is near zero


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]  # in which the axes were read; empty for their own
    sums: NDArray[Any]  # of about the size of the elements
    checksum: int  # of integers and bools, or of where the floats are not finite
    rounding: float  # 0 for integers and bools

    def equals(self, other: Fingerprint) -> bool:
        return self.digest() == other.digest()

    def digest(self) -> tuple[Any, ...]:
        return self.shape, self.checksum, self.sums.tobytes()

    def agrees(self, other: Fingerprint) -> bool:
        """Whether the arrays are the same, up to rounding."""
        if self.equals(other):
            return True
        if self.checksum != other.checksum or self._form() != other._form():
            return False
        with np.errstate(all="ignore"):
            margin = self.rounding * float(np.abs(self.sums).mean())
            return np.allclose(other.sums, self.sums, self.rounding, margin)

    def _form(self) -> tuple[Any, ...]:
        return self.shape, self.sums.shape


def fingerprint(array: NDArray[Any], like: Fingerprint | None = None) -> Fingerprint:
    """It reads in the order of memory, unless it is to be compared with ``like``."""
    order: tuple[int, ...] = ()
    if like is not None and like.shape == array.shape:
        order = like.order
    elif not array.flags.c_contiguous:
        order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
    flat = (array.transpose(order) if order else array).ravel()
    if not flat.dtype.isnative:
        flat = flat.astype(flat.dtype.newbyteorder("="))
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    if flat.dtype.kind != "f":
        sums = _sums(flat.astype(np.float32))
        return Fingerprint(array.shape, order, sums, zlib.crc32(flat.data), 0)
    rounding = _ROUNDING.get(flat.itemsize, _ROUNDING_OF_DOUBLES)
    if flat.dtype.char not in "fd":
        flat = flat.astype(np.float32 if flat.itemsize < 4 else np.float64)
    sums, checksum = _sums(flat), 0
    if not np.isfinite(sums).all():  # an infinity would hide the rest of its stretch
        checksum = zlib.crc32(np.packbits([flat == np.inf, flat == -np.inf, flat != flat]).data)
        sums = _sums(np.where(np.isfinite(flat), flat, 0))
    return Fingerprint(array.shape, order, sums, checksum, rounding)


def _sums(flat: NDArray[Any]) -> NDArray[Any]:
    width = min(flat.size // _FEWEST_SUMS, _LONGEST_STRETCH)
    if width < 2:
        return flat.copy()
    weights, rest = _WEIGHTS[:width] / math.sqrt(width), flat.size % width
    with np.errstate(all="ignore"):
        sums: NDArray[Any] = flat[rest:].reshape(-1, width) @ weights
        return np.append(sums, flat[:rest] @ weights[:rest]) if rest else sums
