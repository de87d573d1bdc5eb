"""G13 and G14, on a library that counts overlapping calls and uses of freed pointers."""

import contextlib
import gc
import random
from collections.abc import Callable, Iterator
from typing import Any

import pyobjpreserve as po
from pyobjpreserve import bind
from pyobjpreserve.testing import race

from ..scenario import Run, scenario
from ..strict import WAYS, binding
from .references import with_collector

REFUSALS = ("is closed", "cannot consume", "would deadlock", "belongs to the thread")


@contextlib.contextmanager
def perhaps_refused() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, BufferError) as error:
        assert any(reason in str(error) for reason in REFUSALS), error
    except OSError:
        pass  # the library's own status


def checked(run: Run, work: Callable[[Any, random.Random, list[Any]], None]) -> None:
    """Repeat the work on all threads, over a list of nodes that they share."""
    c = binding.make(WAYS[run.seed % len(WAYS)])
    before, shared = c.lib.nodes_alive(), [c.Node(None) for _ in range(6)]

    def repeat(index: int) -> None:
        chance = run.random(index)
        for _ in range(run.iterations):
            with perhaps_refused():
                work(c, chance, shared)

    race(lambda: repeat(-1), timeout=600)  # first alone: ctypes and libffi set up with no lock
    with_collector(run, repeat)
    shared.clear()
    gc.collect()
    assert (c.lib.misuses(), c.lib.nodes_alive()) == (0, before)


def anything(c: Any, chance: random.Random, shared: list[Any]) -> None:
    node, other = chance.choice(shared), chance.choice(shared)
    match chance.randrange(13):
        case 0 | 1:
            shared[chance.randrange(len(shared))] = c.Node(None if node.closed else node)
        case 2:
            shared[chance.randrange(len(shared))] = c.Node(None)
        case 3:
            node.child(chance.randrange(-1, 2)).use()
        case 4:
            garbage = c.Node(node)
            garbage.me, garbage.note = garbage, "whole"
        case 5:
            node.close(wait=chance.random() < 0.3)
        case 6:
            node.finish(chance.randrange(2))
        case 7:
            node.use_with(other)
        case 8:
            with node.borrow(lock=chance.random() < 0.5):
                node.use()
        case 9:
            with bind.view(node, node.data(), 4) as data:
                assert bytes(data) == b"data"
        case 10:
            inner = bind.callback(error=0)(lambda _: c.Node(node).use() + other.use())
            assert node.call(c.callback(inner)) == 14
        case 11:
            assert node.part().owner is node
        case 12:
            node.set_buffer(c.buffer(b"buffer"))


@scenario
def g14_anything(run: Run) -> None:
    """Any thread calls, borrows, consumes, closes and drops anything, in callbacks too."""
    checked(run, anything)


@scenario
def g14_containers(run: Run) -> None:
    """The same while nodes keep others, which joins their trees' locks."""

    def work(c: Any, chance: random.Random, shared: list[Any]) -> None:
        holder, item = chance.choice(shared), chance.choice(shared)
        if chance.random() < 0.7:
            anything(c, chance, shared)
        elif chance.random() < 0.3:
            holder.let_go(item)
        elif holder.serial > item.serial:  # so that there is always an order in which to free them
            holder.hold(item)

    checked(run, work)


@scenario
def g14_creators(run: Run) -> None:
    """Nodes that belong to their threads are dropped, closed and collected on the others."""

    def work(c: Any, chance: random.Random, shared: list[Any]) -> None:
        if chance.random() < 0.3:
            owner = chance.choice([None, *shared])
            shared[chance.randrange(len(shared))] = c.Local(owner)
        else:
            anything(c, chance, shared)

    checked(run, work)


@scenario
def g13_garbage(run: Run) -> None:
    """Each free finds its handle whole, while finalizers and frees revive parts of the garbage."""
    c = binding.make(WAYS[run.seed % len(WAYS)])
    before, heard, revived = c.lib.nodes_alive(), [], [None] * 8

    class Lease(po.Object):
        item: po.Field[Any] = po.Field()

        def __del__(self) -> None:
            item: Any = self.item
            assert item.use() == 7
            if item.serial % 3 == 0:
                revived[item.serial % 8] = item

    def sink(pointer: Any) -> int:
        node = c.Node.find(pointer)
        heard.append(node.notes == ["whole"] and node.me is node)
        if id(node) % 5 == 0:
            revived[id(node) % 7] = node
        return 0

    callback = c.callback(sink)
    c.Node(None).close()  # first alone, as in checked()

    def work(index: int) -> None:
        for _ in range(run.iterations):
            node: Any = c.Node(c.Node(None))
            node.me, node.notes, node.lease = node, ["whole"], Lease()
            node.lease.item = node
            node.set_sink(callback)
            for each in revived[:]:
                assert each is None or (each.notes == ["whole"] and each.lease.item is each)

    with_collector(run, work)
    while po.drain(60) and (gc.collect() or any(revived)):
        revived[:] = [None] * 8
    assert heard == [True] * run.threads * run.iterations
    assert (c.lib.misuses(), c.lib.nodes_alive()) == (0, before)
