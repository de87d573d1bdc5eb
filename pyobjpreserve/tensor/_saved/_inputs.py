"""Which tensors from outside a recomputed function uses, and which of those its saved ones need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import _native
from .._convert import is_tensor
from .._graph import _changes
from .._storage import Storage
from .._tensor import SERIAL_BITS, Tensor

GUARD = "do what must happen only once under `if not pt.is_recomputing():`"


class Read(NamedTuple):
    """A tensor from outside the function, as it was when first read."""

    tensor: Tensor
    storage: Storage
    version: int
    stop_gradient: bool
    bit: int  # which stands for it in a set of reads


class FirstRun:
    """Follows each outside tensor through the ops and writes that use it."""

    def __init__(self) -> None:
        self.began = _native.now()
        self.reads: dict[int, Read] = {}  # by the tensor's id
        # Each of these is a set of reads.
        self.needed = 0  # by a saved tensor
        self._escaped = 0  # through values that we cannot follow, so anything later may need them
        self._arguments = 0
        self._sources: dict[int, int] = {}  # of what each storage holds, by its key
        self._bases: dict[int, int] = {}  # by key, the serial of the tensor that it was made for

    def begin(self, arguments: Iterable[Tensor]) -> None:
        for tensor in arguments:
            self.read(tensor, False)
        self._arguments = (1 << len(self.reads)) - 1

    def read(self, tensor: Tensor, as_values: bool) -> None:
        key = tensor._storage_key
        if not _native.made_since(tensor, self.began):
            if id(tensor) not in self.reads and (storage := tensor._peek_storage()) is not None:
                bit = 1 << len(self.reads)
                version, stopped = tensor.inplace_version, tensor.stop_gradient
                self.reads[id(tensor)] = Read(tensor, storage, version, stopped, bit)
                self._sources[key] = self._sources.get(key, 0) | bit
        elif (tensor._serial ^ self.began[0]) >> SERIAL_BITS:  # we saw nothing of that thread's ops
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
        if not result._is_view:
            self._bases[result._storage_key] = result._serial

    def saved(self, tensor: Tensor) -> None:
        self.read(tensor, False)
        self.needed |= self._escaped | self._sources.get(tensor._storage_key, 0)

    def end(self) -> None:
        self._sources.clear()
        self._bases.clear()

    def restore(self, name: str) -> None:
        """Refill what was read, and check that a second run can give the same saved tensors."""
        for read in self.reads.copy().values():
            tensor, version = read.tensor, _changes.version_of(read.storage)
            tensor._refill(read.storage)
            if version != read.version and read.bit & self.needed:
                raise RuntimeError(
                    f"{name} read {tensor.name} at version {read.version}, but it was changed in "
                    f"place{_changes.by_whom(read.storage, read.version)} and is now at version "
                    f"{version}, and what the function saves depends on it: clone() it before "
                    "changing it, or keep the first value to use while pt.is_recomputing()"
                )
            if tensor.stop_gradient != read.stop_gradient:
                raise RuntimeError(f"{name} cannot run again: {tensor.name}.stop_gradient changed")


class SecondRun:
    """Notes what is read again, and keeps the function from changing the outside a second time."""

    def __init__(self, first: FirstRun, name: str) -> None:
        self.began, self.name = _native.now(), name
        self.unread = {key: r for key, r in first.reads.copy().items() if r.bit & first.needed}
        self._outside: dict[int, Tensor] = {}  # by the key of its storage

    def read(self, tensor: Tensor, as_values: bool) -> None:
        self.unread.pop(id(tensor), None)
        if not _native.made_since(tensor, self.began):
            self._outside[tensor._storage_key] = tensor

    def derived(self, result: Tensor, operands: Iterable[Any]) -> None:
        pass

    def skips_write(self, tensor: Tensor, recorded: bool) -> bool:
        self.read(tensor, False)
        if tensor._storage_key not in self._outside:
            return False
        if recorded:
            raise RuntimeError(
                f"{self.name} changed an argument in place, or a tensor that it captured: clone() "
                f"it first, or {GUARD}"
            )
        return True
