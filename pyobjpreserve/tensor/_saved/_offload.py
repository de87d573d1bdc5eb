"""Keeping saved activations within a memory budget, by moving them to temporary files."""

from __future__ import annotations

import mmap
import operator
import os
import tempfile
import weakref
from collections import deque
from typing import Any, Self

import numpy as np

from ..._locks import Lock, life
from ..._object import counts
from .. import _native
from .._graph._modes import saved_tensors_hooks
from .._graph._packing import ChangedInPlace, exact, this_pass
from .._storage import Storage
from .._tensor import Tensor

_RETRIES = 8  # of each end of the storages that were in use, for each tensor saved
_FILES_PER_DOUBLING = 16
_WINDOW = 1 << 20  # bytes of a file that are mapped at a time
_SLIVER = 16  # a tensor that is a smaller part of its storage is not worth a read of its own


class _File:
    """A private file with no name, closed with the last storage in it."""

    def __init__(self, directory: str) -> None:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = self.tenants = 0
        self.writer = life()  # a forked child would append at the same offsets

    def append(self, data: memoryview) -> int:
        start, done = self.size, 0
        os.lseek(self.descriptor, start, os.SEEK_SET)
        while done < len(data):
            done += os.write(self.descriptor, data[done:])
        self.size += done
        self.tenants += 1
        return start

    def read(self, start: int, size: int) -> Storage:
        """Through a map, since readers in any thread or child must leave the position alone."""
        data, done = np.empty(size, np.uint8), 0
        if os.fstat(self.descriptor).st_size < start + size:
            raise OSError("a file of offloaded tensors is shorter than what was written to it")
        while done < size:
            skip = (start + done) % mmap.ALLOCATIONGRANULARITY
            count = min(size - done, _WINDOW)
            window = mmap.mmap(
                self.descriptor, skip + count, access=mmap.ACCESS_READ, offset=start + done - skip
            )
            data[done : done + count] = np.frombuffer(window, np.uint8, count, skip)
            done += count
        return _native.adopt(data).storage()


class _Saved:
    """One storage at one version, shared by all the nodes that saved a tensor on it."""

    def __init__(self, storage: Storage, version: int, freed: deque[int]) -> None:
        self.version = version
        self.nbytes = storage.nbytes
        self.slivers = 0
        # One attribute, so that a backward on another thread sees one place or the other.
        self.place: Storage | tuple[_File, int] | int = storage  # an int: the version it went on to
        self.leave_memory = weakref.finalize(self, freed.append, self.nbytes)
        self.leave_memory.atexit = False

    def load(self) -> Storage:
        place = self.place
        if isinstance(place, int):
            raise ChangedInPlace(self.version, place)
        return place if isinstance(place, Storage) else place[0].read(place[1], self.nbytes)

    def is_sliver(self, form: Tensor) -> bool:
        return form.size * form.dtype.itemsize * _SLIVER < self.nbytes

    def load_for_sliver(self) -> Storage:
        """One read serves them all: the pass keeps it until the last, or until none is saved."""
        if this_pass.scratch is None or not isinstance(self.place, tuple):
            return self.load()
        kept = this_pass.scratch.setdefault(_Saved, weakref.WeakKeyDictionary())
        storage: Storage | None
        storage, left = kept.pop(self, (None, self.slivers))
        if storage is None or _native.storage_facts(storage)[2]:  # a layer has written to it
            storage = self.load()
        if left > 1:
            kept[self] = storage, left - 1
        return storage


@exact
def _unpack(packed: tuple[Tensor, _Saved | None]) -> Tensor:
    form, saved = packed
    if saved is None:
        return form
    tensor = form._alias()
    tensor._refill(saved.load_for_sliver() if saved.is_sliver(form) else saved.load())
    return tensor


class offload_saved(saved_tensors_hooks):
    """Inside this block, keep at most ``budget_bytes`` of saved activations in memory.

    The oldest of those that nothing else holds go to temporary files in ``directory``, and come
    back for backward. Parameters stay. If a write fails it raises ``OSError``, and loses nothing.
    """

    def __init__(self, directory: str | os.PathLike[str], budget_bytes: int) -> None:
        self._store = _Store(os.path.abspath(os.fsdecode(directory)), operator.index(budget_bytes))
        super().__init__(self._store.pack, _unpack)

    def __enter__(self) -> Self:
        self._store.new_file()  # fail now, not in the middle of a forward pass
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is None:
            self._store.shrink(self._store.budget)


class _Store:
    def __init__(self, directory: str, budget: int) -> None:
        if budget < 0:
            raise ValueError(f"budget_bytes must not be negative, and {budget} is")
        self.directory, self.budget = directory, budget
        self.lock = Lock()  # threads may share one offload_saved
        self.resident = 0
        self.freed: deque[int] = deque()  # finalizers run at any moment, so they only append
        self.known: weakref.WeakValueDictionary[tuple[int, int], _Saved]
        self.known = weakref.WeakValueDictionary()
        self.untried: deque[weakref.ref[_Saved]] = deque()
        self.in_use: deque[weakref.ref[_Saved]] = deque()
        self.files: weakref.WeakSet[_File] = weakref.WeakSet()
        self.last_file: Any = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a budget of its own."""
        return _Store, (self.directory, self.budget)

    def pack(self, tensor: Tensor) -> tuple[Tensor, _Saved | None]:
        form = tensor._alias()
        storage = form._peek_storage()
        if storage is None or (tensor.is_leaf and tensor.requires_grad):
            return form, None
        key = id(storage), form.inplace_version
        form.release_data()
        with self.lock():
            saved = self.known.get(key)
            if saved is None or saved.place is not storage:
                saved = self.known[key] = _Saved(storage, key[1], self.freed)
                self.resident += saved.nbytes
                self.untried.append(weakref.ref(saved))
            saved.slivers += saved.is_sliver(form)
            # The next activation is in memory before it is saved, so its room is made now.
            self.shrink(self.budget - saved.nbytes)
        return form, saved

    def exceeds(self, limit: int) -> bool:
        while self.freed:
            self.resident -= self.freed.popleft()
        return self.resident > limit

    def shrink(self, limit: int) -> None:
        with self.lock():
            while self.untried and self.untried[0]() is None:
                self.untried.popleft()
            for end in (-1, 0):
                for _ in range(min(_RETRIES, len(self.in_use))):
                    if self.exceeds(limit) and self.evict(self.in_use[end]()):
                        del self.in_use[end]
                    else:
                        self.in_use.rotate(1 if end else -1)
            while self.untried and self.exceeds(limit):
                if not self.evict(self.untried[0]()):
                    self.in_use.append(self.untried[0])
                self.untried.popleft()

    def evict(self, saved: _Saved | None) -> bool:
        """False if something else holds the storage, so that moving it would free nothing."""
        storage = saved and saved.place
        if saved is None or not isinstance(storage, Storage):
            return True
        if counts(storage).strong > 1:
            return False
        version = _native.storage_facts(storage)[2]
        saved.place = self.write(storage) if version == saved.version else version
        saved.leave_memory()
        return True

    def write(self, storage: Storage) -> tuple[_File, int]:
        file = self.last_file()
        # Each storage gets a file until there are many; then they share, to spare descriptors.
        room = 1 << len(self.files) // _FILES_PER_DOUBLING
        if file is None or file.tenants >= room or file.writer != life():
            file = self.new_file()
            self.files.add(file)
            self.last_file = weakref.ref(file)
        try:
            return file, file.append(_native.storage_bytes(storage).data)
        except OSError as error:
            del file  # the traceback must not keep it open
            raise self.failure(error) from None

    def new_file(self) -> _File:
        try:
            return _File(self.directory)
        except OSError as error:
            raise self.failure(error) from None

    def failure(self, error: OSError) -> OSError:
        text = f"cannot offload saved tensors ({error.strerror}); they are still in memory"
        return OSError(error.errno, text, self.directory)
