"""The model of one object, and how each kind of edge is stored and read back.

A model adds no owner to its object. It knows it by an address, which may be used only while the
model says that something leads to the object.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyobjpreserve as po

from ..native import BACK, LEFT, RIGHT, CNode, attached, borrow, unwrap, wrap


class Plain(po.Object):
    __slots__ = ("slot",)
    first: po.Field[Any] = po.Field()
    second: po.Field[Any] = po.Field()


class Mortal(Plain):
    last_words: Callable[["Thing"], None]
    thing: "Thing"

    def __del__(self) -> None:
        self.last_words(self.thing)


class Tenant(CNode, native="probe.Tenant"):
    """It also has an owner edge and a boxed field."""


@dataclass(frozen=True)
class Kind:
    make: Callable[[], int]  # returns an owned pointer
    edges: tuple[str, ...]


C_FIELDS = {"left": LEFT, "right": RIGHT}
IN_PYTHON = ("attribute", "ref")
KINDS = {
    "plain": Kind(lambda: unwrap(Plain()), ("first", "second", "slot", *IN_PYTHON)),
    "mortal": Kind(lambda: unwrap(Mortal()), ("first", "second", "slot", *IN_PYTHON)),
    "node": Kind(lambda: unwrap(CNode()), (*C_FIELDS, *IN_PYTHON)),
    "bare node": Kind(attached.node_new, tuple(C_FIELDS)),
    "tenant": Kind(lambda: unwrap(Tenant()), ("owner", "boxed", *C_FIELDS)),
    "list": Kind(attached.list_new, ("item", "item", "item", "attribute")),
    "set": Kind(attached.set_new, ("member", "member", "member", "attribute")),
}


@dataclass(eq=False)
class Thing:
    kind: str
    number: int
    address: int
    identity: int = 0  # of its wrapper, once it has one
    fields: dict[str, "Thing"] = field(default_factory=dict)
    items: list["Thing"] = field(default_factory=list)
    back: "Thing | None" = None  # a weak field
    python_weak: weakref.ref[Any] | None = None
    native_weak: bool = False  # which keeps its address from being reused
    doubted: bool = False  # it has been garbage in a collection, so its weak references may be dead

    def __repr__(self) -> str:
        return f"{self.kind} {self.number}"

    @property
    def has_back(self) -> bool:
        return "left" in KINDS[self.kind].edges

    def children(self) -> list["Thing"]:
        return [*self.fields.values(), *self.items]

    def wrapper(self) -> Any:
        wrapper = wrap(self.address)
        if not self.identity:
            self.identity, wrapper.thing = id(wrapper), self
        return wrapper

    def may_hold(self, edge: str, target: "Thing") -> bool:
        """No collection frees a cycle that has no wrapper, or only owner edges."""
        in_no_such_cycle = edge != "owner" and bool(self.identity or target.identity)
        return in_no_such_cycle or target.number < self.number

    # Each edit changes the model first, since the real one can run finalizers.

    def link(self, edge: str, target: "Thing") -> None:
        if edge == "item":
            self.items.append(target)
            attached.list_append(self.address, target.address)
        elif edge == "member":
            self.items += [target] * (target not in self.items)
            attached.set_add(self.address, target.address)
        elif edge in C_FIELDS:
            self.fields[edge] = target
            attached.store(self.address, C_FIELDS[edge], target.address)
        else:
            holder, value = self.wrapper(), target.wrapper()
            self.fields[edge] = target
            setattr(holder, edge, po.Ref(value) if edge == "ref" else value)

    def unlink(self, edge: str) -> None:
        del self.fields[edge]
        if edge in C_FIELDS:
            attached.store(self.address, C_FIELDS[edge], 0)
        else:
            setattr(self.wrapper(), edge, None)

    def remove(self, index: int) -> None:
        item = self.items.pop(index)
        if self.kind == "set":
            attached.set_discard(self.address, item.address)
        else:
            attached.release(attached.list_pop(self.address, index))

    def clear(self) -> None:
        self.items = []
        (attached.set_clear if self.kind == "set" else attached.list_clear)(self.address)

    def check(self) -> None:
        """Require that the object is as the model says. This gives nothing a wrapper."""
        assert attached.has_wrapper(self.address) == bool(self.identity), f"{self}: its wrapper"
        if self.identity:
            wrapper = wrap(self.address)
            assert id(wrapper) == self.identity, f"{self} has another wrapper"
            # Not vars(): a dict made in a finalizer keeps any garbage for one more collection.
            assert getattr(wrapper, "thing", None) is self, f"{self} has lost its attributes"
        for edge in {*KINDS[self.kind].edges} - {"item", "member"}:
            target = self.fields.get(edge)
            assert self._read(edge) == (target.address if target else 0), f"{self}: its {edge}"
        addresses = [item.address for item in self.items]
        if self.kind == "list":
            found = [
                _looked_at(attached.list_get(self.address, i)) for i in range(len(addresses) + 1)
            ]
            assert found == [*addresses, 0], f"{self}: its items"
        elif self.kind == "set":
            assert attached.set_size(self.address) == len(addresses), f"{self}: its size"
            assert all(attached.set_contains(self.address, each) for each in addresses), self

    def check_weak_references(self, *, alive: bool) -> None:
        if alive and self.doubted:
            return
        if self.python_weak:
            assert (self.python_weak() is not None) == alive, f"{self}: its weakref"
        if self.native_weak:
            assert bool(_looked_at(attached.upgrade(self.address))) == alive, f"{self}: its upgrade"

    def load_back(self) -> int:
        return int(attached.load(self.address, BACK))

    def _read(self, edge: str) -> int:
        if edge in C_FIELDS:
            return _looked_at(attached.load(self.address, C_FIELDS[edge]))
        value = getattr(wrap(self.address), edge, None) if self.identity else None
        value = value.get() if isinstance(value, po.Ref) else value
        return 0 if value is None else borrow(value)


def _looked_at(owned: int) -> int:
    attached.release(owned)
    return owned


def closure(start: Iterable[Thing]) -> list[Thing]:
    """Return all that these lead to, the oldest first."""
    found = set(start)
    pending = list(found)
    while pending:
        new = set(pending.pop().children()) - found
        found |= new
        pending += new
    return sorted(found, key=lambda thing: thing.number)
