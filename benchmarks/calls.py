"""Declared calls, against the unsafe methods and the classes that one would write by hand."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyobjpreserve as po
from pyobjpreserve import bind
from stress.strict import WAYS, library

from .measure import Effort, Row, compare, interleave, statement
from .scaling import throughput, two_threads


def _classes(way: str) -> tuple[Any, Any]:
    """Return the declared class, and the one written by hand."""
    c = library(way)
    lib = c.lib

    class Declared(po.Handle, free=lib.block_free):
        __init__ = bind.constructor(lib.block_new)
        get = bind.function(lib.block_get)

    # As in a module of a binding, `lib` and `ffi` are globals. ctypes has no ffi.gc.
    if way == "ctypes":
        source = (
            "self._pointer = lib.block_new()\n def __del__(self): lib.block_free(self._pointer)"
        )
        names = {"lib": lib}
    else:
        source = "self._pointer = ffi.gc(lib.block_new(), lib.block_free)"
        names = {"lib": lib, "ffi": c.ffi}
    get = "def get(self): return lib.block_get(self._pointer)"
    exec(f"class ByHand:\n {get}\n def __init__(self): {source}", names)
    return Declared, names["ByHand"]


def _calls(block: Any) -> Callable[[], None]:
    def step() -> None:
        for _ in range(100):
            block.get()

    return step


def _calls_under(lock: threading.RLock, block: Any) -> Callable[[], None]:
    def step() -> None:
        for _ in range(100):
            with lock:
                block.get()

    return step


def _rows(way: str, effort: Effort) -> Iterator[Row]:
    Declared, ByHand = _classes(way)
    sides = {
        name: statement("block.get()", effort, block=cls())
        for name, cls in (("ours", Declared), ("unsafe", ByHand))
    }
    yield from compare(f"A declared method, {way}", sides, effort, unsafe=1.0)

    classes = {"ours": Declared, "__del__" if way == "ctypes" else "ffi.gc": ByHand}
    if way == "ctypes" and "cffi ABI" in WAYS:  # which calls through libffi, as ctypes does
        classes["ffi.gc"] = _classes("cffi ABI")[1]
    sides = {name: statement("cls()", effort, cls=cls) for name, cls in classes.items()}
    yield from compare(f"A constructor and drop, {way}", sides, effort, **{"ffi.gc": 1.0})

    yield two_threads(f"separate trees, {way}", lambda: _calls(Declared()), effort, 1.8)
    yield two_threads(f"unsafe calls, {way}", lambda: _calls(ByHand()), effort, None)
    steps = {
        "ours": partial(_calls, Declared()),
        "RLock": partial(_calls_under, threading.RLock(), ByHand()),
    }
    seconds = 2 * effort.seconds
    sides = {name: partial(throughput, each, (0, 1), seconds) for name, each in steps.items()}
    rates = interleave(sides, effort.rounds)
    ours, theirs = ([1 / (100 * rate) for rate in rates[name]] for name in steps)
    yield Row(f"Two threads on one tree, {way}", "RLock", ours, theirs, at_most=1.0)


def run(effort: Effort) -> Iterator[Row]:
    for way in WAYS:
        if "without" not in way:
            yield from _rows(way, effort)
