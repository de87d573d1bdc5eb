"""The ways in which a Python thread reaches the C API, so that a scenario can use them all."""

import sys
from typing import Any

from . import attached, detached, wrap


class CapsuleDoor:
    def __init__(self, caller: Any) -> None:
        self.release, self.upgrade = caller.release, caller.upgrade
        self.retain, self.wrap = caller.retain, wrap
        self.load, self.store, self.exchange = caller.load, caller.store, caller.exchange


class CffiDoor:
    """The same calls on the same integers, through pyobjpreserve.ffi."""

    def __init__(self) -> None:
        binding = __import__("pyobjpreserve.ffi").ffi
        self.ffi, self.lib, self.from_cdata = binding.ffi, binding.lib, binding.from_cdata

    def _object(self, address: int) -> Any:
        return self.ffi.cast("pobj_object *", address)

    def _field(self, owner: int, index: int) -> tuple[Any, Any]:
        return self._object(owner), self.ffi.cast("pobj_field *", self._object(owner) + 1) + index

    def _address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def wrap(self, address: int) -> Any:
        return self.from_cdata(self._object(address))

    def retain(self, address: int) -> None:
        self.lib.pobj_retain(self._object(address))

    def release(self, address: int) -> None:
        self.lib.pobj_release(self._object(address))

    def upgrade(self, address: int) -> int:
        return self._address(self.lib.pobj_upgrade(self._object(address)))

    def load(self, owner: int, index: int) -> int:
        return self._address(self.lib.pobj_field_load(*self._field(owner, index)))

    def store(self, owner: int, index: int, value: int) -> None:
        self.lib.pobj_field_store(*self._field(owner, index), self._object(value))

    def exchange(self, owner: int, index: int, value: int) -> int:
        old = self.lib.pobj_field_exchange(*self._field(owner, index), self._object(value))
        return self._address(old)


def door(index: int) -> CapsuleDoor | CffiDoor:
    """Return the door of the thread with this index: detached, attached, or on 3.14 cffi."""
    if sys.version_info >= (3, 14) and index % 3 == 0:
        return CffiDoor()
    return CapsuleDoor(attached if index % 3 == 1 else detached)
