"""Which tensors from outside a recomputed function uses, and which of those its saved ones need."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import _native, _nests
from .._convert import is_tensor
from .._graph import _changes
from .._graph._helpers import GUARD, Run
from .._storage import Storage
from .._tensor import SERIAL_BITS, Tensor

_ACTIVATION = 1  # in a set of reads: an argument, or a tensor from outside that has a history


def is_from_another_thread(tensor: Tensor, since: _native.Moment) -> bool:
    return bool((tensor._serial ^ since[0]) >> SERIAL_BITS) and _native.made_since(tensor, since)


class Read(NamedTuple):
    """A tensor from outside the function, as it was when first read."""

    tensor: Tensor
    storage: Storage
    key: int  # of that storage
    version: int
    stop_gradient: bool
    bit: int  # which stands for it in a set of reads


class FirstRun:
    """Follows each outside tensor through the ops and writes that use it."""

    def __init__(self) -> None:
        self.began = _native.now()
        self.reads: dict[int, Read] = {}  # by the tensor's id
        self.versions: dict[int, int] = {}  # of those tensors' storages by key, as it left them
        self.positions: list[tuple[Any, Any]] = []  # the form of each draw, and where it began
        # Each of these is a set of reads.
        self.needed = 0  # by a saved tensor
        self._escaped = 0  # through values that we cannot follow, so anything later may need them
        self._arguments = 0
        self._sources: dict[int, int] = {}  # of what each storage holds, by its key
        self._bases: dict[int, int] = {}  # by key, the serial of the tensor that it was made for
        # What was computed from parameters and constants alone, and what those ops saved.
        self._of_parameters: list[weakref.ref[Tensor]] = []
        self._saved_for_those: list[Storage | None] = []

    def begin(self, arguments: Iterable[Tensor]) -> None:
        for tensor in arguments:
            self.read(tensor, False)
            key = tensor._storage_key
            self._sources[key] = self._sources.get(key, 0) | _ACTIVATION
        self._arguments = (2 << len(self.reads)) - 1

    def read(self, tensor: Tensor, as_values: bool) -> None:
        key = tensor._storage_key
        if not _native.made_since(tensor, self.began):
            if id(tensor) not in self.reads and (storage := tensor._peek_storage()) is not None:
                bit = 2 << len(self.reads)
                version, stopped = tensor.inplace_version, tensor.stop_gradient
                self.reads[id(tensor)] = Read(tensor, storage, key, version, stopped, bit)
                self._sources[key] = self._sources.get(key, 0) | bit
                if not tensor.is_leaf:
                    self._sources[key] |= _ACTIVATION
                self.versions[key] = version
        elif is_from_another_thread(tensor, self.began):  # we saw nothing of its ops
            self._escaped |= self._arguments
            self._forget_if_reused(tensor)
        else:
            self._forget_if_reused(tensor)
        if as_values:
            self._escaped |= self._sources.get(key, 0)

    def _forget_if_reused(self, tensor: Tensor) -> None:
        """A storage that no op of ours made may have the key of one that has been freed."""
        key = tensor._storage_key
        if not tensor._is_view and self._bases.get(key) != tensor._serial:
            self._bases[key], self._sources[key] = tensor._serial, 0

    def derived(self, result: Tensor, operands: Iterable[Any]) -> None:
        sources = 0
        for operand in operands:
            if is_tensor(operand):
                sources |= self._sources.get(operand._storage_key, 0)
        self._sources[result._storage_key] = sources
        if not (sources | self._escaped) & _ACTIVATION and result.requires_grad:
            self._of_parameters.append(weakref.ref(result))
        if not result._is_view:
            self._bases[result._storage_key] = result._serial

    def draws(self, form: Any, generator: np.random.Generator) -> None:
        self.positions.append((form, generator.bit_generator.state))

    def saved(self, tensor: Tensor) -> None:
        self.read(tensor, False)
        sources = self._escaped | self._sources.get(tensor._storage_key, 0)
        self.needed |= sources
        if not sources & _ACTIVATION:
            self._saved_for_those.append(tensor._peek_storage())

    def end(self, result: Any) -> None:
        """A cache of ``w / w.norm()`` will not be computed again, so what it saved must stay."""
        returned = {id(tensor) for tensor in _nests.tensors_in(result)} | {id(None)}
        if all(id(reference()) in returned for reference in self._of_parameters):
            self._saved_for_those.clear()
        self._of_parameters.clear()
        self._sources.clear()
        self._bases.clear()
        for read in self.reads.values():
            self.versions[read.key] = _changes.version_of(read.storage)

    def restore(self, name: str) -> None:
        """Refill what was read, and check that a second run can give the same saved tensors."""
        for read in self.reads.copy().values():
            tensor, version = read.tensor, _changes.version_of(read.storage)
            tensor._refill(read.storage)
            if version != self.versions[read.key] and read.bit & self.needed:
                raise _changed(name, read)
            if tensor.stop_gradient != read.stop_gradient:
                raise RuntimeError(f"{name} cannot run again: {tensor.name}.stop_gradient changed")


def _changed(name: str, read: Read) -> RuntimeError:
    return RuntimeError(
        f"{name} read {read.tensor.name} at version {read.version}, but it was changed in place"
        f"{_changes.by_whom(read.storage, read.version)} and is now at version "
        f"{_changes.version_of(read.storage)}, and what the function saves depends on it: clone() "
        "it before changing it, or keep the first value to use while pt.is_recomputing()"
    )


class SecondRun:
    """Notes what is read again, and keeps the function from changing the outside a second time."""

    def __init__(self, first: FirstRun, run: Run) -> None:
        self.began, self.run = _native.now(), run
        self.unread = {key: r for key, r in first.reads.copy().items() if r.bit & first.needed}
        # What the first run itself wrote to, by its storage's key. That is fine for a cache.
        self._rewritten = {
            r.key: r for r in self.unread.values() if r.version != first.versions[r.key]
        }
        self._outside: dict[int, Tensor] = {}  # by the key of its storage
        self._positions, self._drawn = first.positions, 0

    def read(self, tensor: Tensor, as_values: bool) -> None:
        self.run.steps += 1
        self.unread.pop(id(tensor), None)
        if not _native.made_since(tensor, self.began):
            self._outside[tensor._storage_key] = tensor

    def derived(self, result: Tensor, operands: Iterable[Any]) -> None:
        pass

    def draws(self, form: Any, generator: np.random.Generator) -> None:
        """Pass over what only the first run drew, as for a parameter that it made."""
        for i in range(self._drawn, len(self._positions)):
            if self._positions[i][0] == form:
                generator.bit_generator.state, self._drawn = self._positions[i][1], i + 1
                return

    def skips_write(self, tensor: Tensor, recorded: bool) -> bool:
        self.read(tensor, False)
        if tensor._storage_key not in self._outside:
            return False
        if (read := self._rewritten.get(tensor._storage_key)) is not None:
            raise _changed(self.run.name, read)
        if recorded:
            raise RuntimeError(
                f"{self.run.name} changed an argument in place, or a tensor that it captured: "
                f"clone() it first, or {GUARD}"
            )
        return True

    def failure(self, counts: tuple[int, int]) -> RuntimeError:
        """The likeliest reason why the runs differ, given how many tensors each saved."""
        for read in self._rewritten.values():
            return _changed(self.run.name, read)
        if counts[0] != counts[1]:
            how = f"saved {counts[1]} tensors, and the first {counts[0]}"
        elif self.unread:
            name = next(iter(self.unread.values())).tensor.name
            how = f"did not read {name} again, and computed other values"
        else:
            how = "computed other values"
        return RuntimeError(
            f"the second run of {self.run.name} {how}: the function must do the same each time, so "
            "pass whatever is rebound or switched after the call as an argument, draw random "
            f"numbers with our functions on its own thread, and {GUARD}"
        )
