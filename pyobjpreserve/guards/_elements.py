"""Comparing the elements of two arrays that have one dtype and shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALL = 4096  # bytes; below it, copying them out is the quickest comparison


def same_elements(expected: NDArray[Any], found: NDArray[Any]) -> bool:
    if expected.nbytes <= _SMALL and expected.tobytes() == found.tobytes():
        return True
    return not differences(expected, found).any()


def differences(expected: NDArray[Any], found: NDArray[Any]) -> NDArray[np.bool]:
    """Where they differ. Any NaN equals any other, -0.0 is not 0.0, and padding is ignored."""
    kind = expected.dtype.kind
    differ: Any
    if expected.dtype.names is not None:
        differ = np.zeros(expected.shape, bool)
        for name in expected.dtype.names:
            field = differences(expected[name], found[name])
            differ |= field.any(axis=tuple(range(expected.ndim, field.ndim)))
    elif kind == "c":
        differ = differences(expected.real, found.real) | differences(expected.imag, found.imag)
    elif kind == "f":
        with np.errstate(invalid="ignore"):  # signalling NaNs
            differ = (expected != found) | (np.signbit(expected) != np.signbit(found))
            differ &= ~(np.isnan(expected) & np.isnan(found))
    elif kind in "mM":
        differ = (expected != found) & ~(np.isnat(expected) & np.isnat(found))
    else:
        differ = expected != found
    return np.asarray(differ)
