"""A binding of the strict library with every kind of declaration."""

from types import SimpleNamespace
from typing import Any, Self

import pyobjpreserve as po
from pyobjpreserve import bind

from . import library


def ok(status: int, *arguments: object) -> None:
    if status:
        raise OSError(status)


def make(way: str) -> Any:
    """Return the library's parts, with new classes."""
    c = library(way)
    lib = c.lib

    class Part(po.Handle):
        pass

    class Node(po.Handle, free=lib.node_free):
        __init__ = bind.constructor(lib.node_new, Self | None)
        serial = property(bind.function(lib.serial_of))
        use = bind.function(lib.node_use)
        use_with = bind.function(lib.node_use_two, ..., Self | None)
        call = bind.function(lib.node_call)
        finish = bind.function(lib.node_finish, bind.consumed, check=ok)
        resize = bind.function(lib.node_resize, bind.consumed, returns=bind.new(Self))
        child = bind.function(lib.node_open, ..., ..., bind.out, returns=bind.new(Self), check=ok)
        part = bind.function(lib.node_part, returns=bind.part(Part))
        measure = bind.function(
            lib.node_measure, ..., bind.out(c.int_type), bind.out(c.double_type)
        )
        data = bind.function(lib.node_data)
        hold = bind.function(lib.node_hold, ..., bind.kept(Self), check=ok)
        let_go = bind.function(lib.node_let_go, ..., bind.released(Self), check=ok)
        set_buffer = bind.function(lib.node_set_buffer, ..., bind.kept(slot="buffer"))
        set_sink = bind.function(lib.node_set_sink, ..., bind.kept(slot="sink"))

    class Local(Node, threads="creator"):
        pass

    return SimpleNamespace(**vars(c), Node=Node, Part=Part, Local=Local)
