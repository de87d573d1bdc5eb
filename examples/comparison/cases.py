"""Runs one case on one binding of library.c: python cases.py BINDING CASE."""

import contextlib
import gc
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import cffi

import pyobjpreserve as po

ffi = cffi.FFI()
ffi.cdef("""
    void *parent_new(void), *child_new(void *);
    void thing_free(void *), thing_call(void *);
""")
lib: Any = ffi.dlopen("./library.so")


def create(parent: Any) -> Any:
    return lib.child_new(parent) if parent else lib.parent_new()


class WithGc:
    def __init__(self, parent: Any = None) -> None:
        above = parent and parent.pointer
        self.pointer = ffi.gc(create(above), lambda pointer, keep=above: lib.thing_free(pointer))

    def close(self) -> None:
        pointer, self.pointer = self.pointer, None
        ffi.release(pointer)

    def call(self) -> None:
        if self.pointer is None:
            raise ValueError("closed")
        lib.thing_call(self.pointer)


class WithFinalize:
    def __init__(self, parent: Any = None) -> None:
        self.parent = parent
        self.pointer = create(parent and parent.pointer)
        self.close = weakref.finalize(self, lib.thing_free, self.pointer)

    def call(self) -> None:
        if not self.close.alive:
            raise ValueError("closed")
        lib.thing_call(self.pointer)


class WithHandle(po.Handle, free=lib.thing_free):
    _create = po.bind.constructor(create)
    call = po.bind.function(lib.thing_call)

    def __init__(self, parent: Any = None) -> None:
        self._create(parent)


def during_a_call(thing: Any, action: Callable[[], object]) -> None:
    thread = threading.Thread(target=thing.call)
    thread.start()
    time.sleep(0.1)
    action()
    thread.join()


def dropped(make: Any) -> None:
    make(make())


def cycle(make: Any) -> None:
    for _ in range(1000):  # one pair might be freed in the right order by luck
        parent = make()
        parent.child = make(parent)
        parent.child.parent = parent


def parent_closed(make: Any) -> None:
    child = make(parent := make())
    parent.close()
    del child


def call_after_close(make: Any) -> None:
    (thing := make()).close()
    with contextlib.suppress(ValueError):
        thing.call()


def two_calls(make: Any) -> None:
    during_a_call(thing := make(), thing.call)


def close_during_call(make: Any) -> None:
    during_a_call(thing := make(), thing.close)


def fork(make: Any) -> None:
    things = [make()]
    if not os.fork():
        things.clear()
        os._exit(0)
    os.wait()


if __name__ == "__main__":
    sys.path.append(os.getcwd())
    binding, case = sys.argv[1:]
    globals()[case](globals().get(binding) or importlib.import_module(binding).Thing)
    gc.collect()
    os._exit(0)  # so that what is freed only at exit counts as a leak
