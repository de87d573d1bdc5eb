"""Telling the user that a gradient is probably being lost."""

import os
import warnings

import numpy as np

# With no separator at the end, "pyobjpreserve" would also match a user's "pyobjpreserve_demo.py".
_NOT_THE_USERS = tuple(
    folder + os.sep
    for folder in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(np.__file__))
)


class GradientWarning(UserWarning):
    """The program is legal, but a gradient is probably being lost or rerouted."""

    __module__ = "pyobjpreserve.tensor"


def warn(message: str) -> None:
    """Issue a GradientWarning at the nearest line outside this package and NumPy.

    The message should name the remedy. Call this before changing anything, since a filter may turn
    the warning into an exception.
    """
    warnings.warn(message, GradientWarning, skip_file_prefixes=_NOT_THE_USERS)
