"""Handles and the cffi door, against what one would write with cffi alone."""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyobjpreserve as po

from .measure import Effort, Row, compare, statement
from .scaling import two_threads

_TARGETS: list[po.Object] = []  # what the pointers point to


def run(effort: Effort) -> Iterator[Row]:
    if sys.version_info < (3, 14):
        return
    from pyobjpreserve.ffi import borrow_cdata, ffi, from_cdata, lib, to_cdata

    # Any compiled function of one pointer will do, for the call and as the free.
    function = lib.pobj_word
    table: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    class Thing(po.Handle, free=function):
        pass

    class ByHand:
        def __init__(self, pointer: Any) -> None:
            self.pointer = ffi.gc(pointer, function)
            table[pointer] = self

    def lasting_pointer() -> Any:
        _TARGETS.append(target := po.Object())
        return borrow_cdata(target)

    pointer, spare = lasting_pointer(), lasting_pointer()
    obj = from_cdata(pointer)
    names = {"thing": Thing(pointer), "by_hand": ByHand(pointer), "pointer": pointer}
    names |= {"spare": spare, "function": function, "table": table, "obj": obj, "ffi": ffi}
    names |= {"Thing": Thing, "ByHand": ByHand, "to_cdata": to_cdata, "from_cdata": from_cdata}
    call, lookup = ("attribute", "function(by_hand.pointer)"), ("weak dict", "table[pointer]")
    for work, ours, (peer, theirs), limit in [
        ("A call with h.pointer", "function(thing.pointer)", call, 4.0),
        ("A call under borrow()", "with thing.borrow() as p: function(p)", call, 1.6),
        ("Find a handle", "Thing.find(pointer)", lookup, 1.0),
        ("from_cdata(p)", "from_cdata(pointer)", lookup, 1.0),
        ("Create and drop a handle", "Thing(spare)", ("ffi.gc, dict", "ByHand(spare)"), 0.6),
        ("to_cdata(obj)", "to_cdata(obj)", ("ffi.gc", "ffi.gc(spare, id)"), 2.0),
    ]:
        sides = {"ours": statement(ours, effort, **names), peer: statement(theirs, effort, **names)}
        yield from compare(work, sides, effort, **{peer: limit})

    def prepare(work: str) -> Callable[[], None]:
        own, free = lasting_pointer(), lasting_pointer()
        thing = Thing(own)

        def step() -> None:
            if work == "find":
                for _ in range(100):
                    thing.find(own)
            elif work == "borrow":
                for _ in range(100):
                    with thing.borrow():
                        pass
            else:
                for _ in range(100):
                    type(thing)(free)

        return step

    for work in ("find", "borrow", "create"):
        yield two_threads(f"{work} 100 handles", partial(prepare, work), effort, 1.7)
