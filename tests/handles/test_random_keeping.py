"""Random programs of declared calls, on a library that knows what it can still reach (G14)."""

import contextlib
import gc
import weakref
from dataclasses import dataclass, field
from typing import Self

import pytest
from random_programs import reach, run_programs

import pyobjpreserve as po
from pyobjpreserve import bind

PARTS = 3  # places in each struct: its own, and those of its parts


class Buffer:
    pass


@dataclass(eq=False)
class Struct:
    address: int
    parent: "Struct | None"
    items: list = field(default_factory=list)  # of (place, struct)
    buffers: dict = field(default_factory=dict)  # weak references, by place
    freed: bool = False

    def parents(self):
        return [self.parent, *self.parent.parents()] if self.parent else []

    def points_to(self):
        return [each for each in (self.parent, *(item for _, item in self.items)) if each]


class Library:
    def __init__(self):
        self.structs, self.faults, self.in_use = [], [], list

    def at(self, pointer):
        if (struct := self.structs[pointer // PARTS - 1]).freed:
            self.faults.append(f"{pointer} is used after its free")
        return struct

    def unfreed(self):
        return [each for each in self.structs if not each.freed]

    def new(self, parent):
        self.structs.append(Struct(PARTS * (len(self.structs) + 1), parent and self.at(parent)))
        return self.structs[-1].address

    def new_with(self, parent, item):
        self.add(made := self.new(parent), item)
        return made

    def add(self, pointer, item):
        self.at(pointer).items.append((pointer % PARTS, self.at(item)))

    def discard(self, pointer, item):
        with contextlib.suppress(ValueError):
            self.at(pointer).items.remove((pointer % PARTS, self.at(item)))

    def set_buffer(self, pointer, buffer):
        self.at(pointer).buffers[pointer % PARTS] = weakref.ref(buffer)

    def resize(self, pointer):
        old = self.at(pointer)
        if any(old in each.points_to() for each in self.unfreed() if each is not old):
            self.faults.append(f"{pointer} is moved while another points to it")
        new = self.at(self.new(old.parent and old.parent.address))
        new.items, new.buffers, old.freed = old.items, old.buffers, True
        return new.address

    def free(self, pointer):
        struct = self.at(pointer)
        if struct in reach(self.in_use(), Struct.points_to):
            self.faults.append(f"{pointer} is freed while a call can reach it")
        self.check_buffers(struct)
        struct.freed = True

    def check_buffers(self, struct):
        # The collector clears the weakrefs to garbage first.
        if struct in self.in_use() and not all(ref() for ref in struct.buffers.values()):
            self.faults.append(f"{struct.address} has lost a buffer")


class Program:
    """STEPS names its steps."""

    def __init__(self, chance):
        self.chance, self.lib, self.names, self.borrows = chance, Library(), {}, []
        self.lib.in_use, lib = self._in_use, self.lib

        class Keeping(po.Handle):
            add = bind.function(lib.add, ..., bind.kept)
            discard = bind.function(lib.discard, ..., bind.released)
            set_buffer = bind.function(lib.set_buffer, ..., bind.kept(slot="buffer"))

        class Thing(Keeping, free=lib.free):
            __init__ = bind.constructor(lib.new, Self | None)
            new_with = bind.function(lib.new_with, ..., bind.kept, returns=bind.new(Self))
            add_to = bind.function(lambda item, to: lib.add(to, item), bind.kept, ...)
            resize = bind.function(lib.resize, bind.consumed, returns=bind.new(Self))
            part = bind.function(int.__add__, returns=bind.part(Keeping))

        self.Thing = Thing

    def _in_use(self):
        named = [struct for struct, thing in self.names.items() if not thing.closed]
        return named + [struct for struct, _ in self.borrows]

    def _name(self, thing):
        self.names[self.lib.structs[-1]] = thing

    def _pick(self):
        return self.chance.choice([each for each in self.names.values() if not each.closed])

    def _pick_keeper(self):
        place = self.chance.choice([0, 0, *range(PARTS)])
        return self._pick().part(place) if place else self._pick()

    def create(self):
        has_owner = self._in_use() and self.chance.random() < 0.6
        self._name(self.Thing(self._pick() if has_owner else None))

    def create_with(self):
        self._name(self._pick().new_with(self._pick()))

    def add(self):
        self._pick_keeper().add(self._pick())

    def add_to(self):
        self._pick().add_to(self._pick_keeper())

    def add_own_child(self):
        if (child := self._pick()).owner:
            child.owner.add(child)

    def discard(self):
        items = [item for each in self.lib.unfreed() for _, item in each.items if not item.freed]
        item = self.chance.choice([self.names[each] for each in items if each in self.names])
        with contextlib.suppress(ValueError):  # closed, and no longer held off
            self._pick_keeper().discard(item)

    def set_buffer(self):
        self._pick_keeper().set_buffer(Buffer())

    def resize(self):
        with contextlib.suppress(ValueError, RuntimeError):  # held, or in use
            self._name(self._pick().resize())

    def close(self):
        self._pick().close()

    def borrow(self):
        borrow = self._pick().borrow()
        self.borrows.append((self.lib.at(borrow.__enter__()), borrow))

    def end_borrow(self):
        _, borrow = self.borrows.pop(self.chance.choice(range(len(self.borrows))))
        borrow.__exit__(None, None, None)

    def drop(self):
        del self.names[self.chance.choice([*self.names])]

    def collect(self):
        gc.collect()

    def check(self):
        unfreed = self.lib.unfreed()
        for each in unfreed:
            self.lib.check_buffers(each)
        assert not self.lib.faults
        still_open = [each for each in unfreed if self.Thing.find(each.address)]
        assert set(unfreed) <= set(reach(still_open + self._in_use(), Struct.points_to))

    def step(self, name):
        with contextlib.suppress(IndexError):  # there is nothing to choose from
            getattr(self, name)()

    def check_the_end(self):
        self.names.clear()
        gc.collect()
        assert not self.lib.faults and not self.lib.unfreed()


STEPS = ["create"] * 4 + ["add", "close"] * 2 + ["create_with", "add_to", "add_own_child"]
STEPS += ["discard", "set_buffer", "resize", "borrow", "end_borrow", "drop", "collect"]


@pytest.mark.thread_unsafe(reason="drives the collector")
@pytest.mark.iterations(1)
def test_g14_nothing_is_freed_while_the_library_can_reach_it_and_the_rest_is_at_once():
    run_programs(Program, STEPS)
