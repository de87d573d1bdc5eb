"""Comparing two runs whose arguments differ, because a pack hook has rounded them.

The values that follow from those arguments then differ too, by any amount. But how they were
computed must not. So each gets a *recipe*: a hash of its op, its constants, the recipes of its
operands, and the values of the operands that do not follow from the arguments.

Once values have left for NumPy or another thread, what comes back may follow from the arguments
unseen. The recipes are then incomplete, and the second run needs the arguments as they were.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from .. import _native, _nests
from .._convert import is_tensor
from .._storage import Storage
from .._tensor import Tensor
from ._fingerprints import fingerprint
from ._inputs import is_from_another_thread

_PLAIN = _nests.PYTHON_SCALARS | {str}


class Recipes:
    """Follows the arguments through one run."""

    def __init__(self, arguments: Sequence[Tensor], held: Container[int]) -> None:
        self._held = held  # the keys of storages that both runs share, whose places are enough
        self._began, self.is_complete = _native.now(), True
        self._known: dict[int, tuple[weakref.ref[Storage], dict[Any, int]]] = {}  # by their ids
        self._quick: dict[tuple[int, int], int] = {}  # by serial and version, so not for aliases
        for number, tensor in enumerate(arguments):
            self._note(tensor, number)

    def read(self, tensor: Tensor, as_values: bool) -> None:
        leaves = as_values and self.of(tensor) is not None
        if leaves or is_from_another_thread(tensor, self._began):
            self.is_complete = False

    def derived(self, result: Tensor, operands: Iterable[Any]) -> None:
        pairs = [(item, self.of(item) if is_tensor(item) else None) for item in operands]
        if any(digest is not None for _, digest in pairs):
            parts = (self._constant(item) if digest is None else digest for item, digest in pairs)
            self._note(result, hash(tuple(parts)))

    def draws(self, form: Any, generator: np.random.Generator) -> None:
        pass

    def _constant(self, value: Any) -> tuple[Any, ...]:
        if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
            return (repr(value),)
        if is_tensor(value) and value._storage_key in self._held:
            return _place(value)
        items = _nests.walk(value)
        arrays = (
            item._peek_array() if is_tensor(item) and item.has_data else item for item in items
        )
        parts = [fingerprint(array).digest() for array in arrays if isinstance(array, np.ndarray)]
        return *parts, None if isinstance(value, Tensor | np.ndarray) else repr(value)

    def _note(self, tensor: Tensor, digest: int) -> None:
        self._quick[tensor._serial, tensor.inplace_version] = digest
        if (storage := tensor._peek_storage()) is not None:
            places = self._places(storage) or {}
            places[_place(tensor)] = digest
            self._known[id(storage)] = weakref.ref(storage), places

    def _places(self, storage: Storage | None) -> dict[Any, int] | None:
        known = self._known.get(id(storage))
        return known[1] if known and known[0]() is storage else None

    def of(self, tensor: Tensor) -> int | None:
        """Its recipe, or None if it does not follow from the arguments by ops."""
        if (digest := self._quick.get((tensor._serial, tensor.inplace_version))) is not None:
            return digest
        if (places := self._places(tensor._peek_storage())) is None:
            return None
        digest = places.get(_place(tensor))
        if digest is None:  # written to through another view
            self.is_complete = False
        return digest


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """What a tensor has in common with its aliases."""
    array = tensor._peek_array()
    return array.ctypes.data, array.shape, array.strides, tensor.inplace_version
