"""Finding, for each tensor that a first run saved, the one that stands in for it in backward."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np

from .._storage import Storage
from .._tensor import Tensor
from ._fingerprints import Fingerprint, fingerprint


class Saved(NamedTuple):
    """A tensor of a second run, or one that has outlived the first."""

    tensor: Tensor
    version: int
    values: Fingerprint | None = None
    recipe: int | None = None
    is_held: bool = False  # it is from outside the function


class Wanted(NamedTuple):
    """What is remembered of a tensor that the first run saved."""

    form: Tensor  # a released alias
    storage: weakref.ref[Storage] | None
    version: int
    values: Fingerprint | None  # None for one from outside the function, which is held
    recipe: int | None

    def survivor(self) -> Saved | None:
        """The tensor itself, if something else has kept its data, as a cache does."""
        storage = None if self.storage is None else self.storage()
        if storage is None:
            return None
        tensor = self.form._alias()
        tensor._refill(storage)
        return Saved(tensor, self.version)

    def is_met_by(self, found: Saved) -> bool:
        assert self.values is not None
        if self.recipe is not None and self.recipe == found.recipe:
            return True
        values = found.values
        if values is None or values.order != self.values.order:
            values = values_of(found.tensor, self.values)
        return self.values.agrees(values)


def values_of(tensor: Tensor, like: Fingerprint | None = None) -> Fingerprint:
    return fingerprint(tensor._peek_array() if tensor.has_data else np.zeros(0), like)


def match(wanted: list[Wanted], found: list[Saved]) -> dict[int, Saved] | None:
    """The stand-ins by their numbers, or None if one is lacking.

    The runs usually save alike. If only one did some work, such as filling a cache, the other's
    tensors are looked for in their order, and what the second run lacks must have survived.
    """
    alike, start, chosen = len(wanted) == len(found), 0, {}
    for number, want in enumerate(wanted):
        stand_in = want.survivor() if want.values is None or not alike else None
        if stand_in is None and want.values is not None:
            places = (
                [number] if alike else (i for i in range(start, len(found)) if not found[i].is_held)
            )
            place = next((i for i in places if want.is_met_by(found[i])), None)
            if place is not None:
                stand_in, start = found[place], place + 1
        if stand_in is None:
            return None
        chosen[number] = stand_in
    return chosen
