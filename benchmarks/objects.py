"""The runtime against nanobind's intrusive counting, or plain Python objects without it."""

import gc
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyobjpreserve as po
from stress.native.build import build, load

from . import peers
from .measure import Effort, Round, Row, compare, interleave, statement


class Node(po.Object):
    child = po.Field()


class Plain:
    child: Any = None


def _subclass(base: Any) -> Any:
    return type("Subclass", (base,), {})


def run(effort: Effort) -> Iterator[Row]:
    peer = peers.nanobind()
    classes = {"ours": _subclass(Node)}
    classes |= {"nanobind": _subclass(peer.Node)} if peer else {"plain Python": _subclass(Plain)}

    def sides(code: str, filled: bool = False) -> dict[str, Round]:
        rounds: dict[str, Round] = {}
        for name, cls in classes.items():
            node, child = cls(), cls()
            node.child = child
            assert node.child is child
            node.child = child if filled else None
            # Ten to a loop, so that the loop's own cost does not flatter either side.
            ten = statement("\n".join([code] * 10), effort, cls=cls, node=node, child=child)
            rounds[name] = partial(_tenth, ten)
        return rounds

    yield from compare("Create and drop an instance", sides("cls()"), effort, nanobind=0.85)
    if peer:
        bare = {"ours": po.Object, "nanobind": peer.Node}
        ten = {name: statement("cls()\n" * 10, effort, cls=cls) for name, cls in bare.items()}
        each = {name: partial(_tenth, side) for name, side in ten.items()}
        yield from compare("The same, of the base class itself", each, effort, nanobind=1.0)
    set_clear = sides("node.child = child; node.child = None")
    yield from compare("Set a field, then clear it", set_clear, effort, nanobind=0.75)
    yield from compare("Read a field", sides("node.child", True), effort, nanobind=0.85)

    modules = {"ours": load("ours", build("ours", [peers.NATIVE / "ours.c"], ["-O3"]))}
    modules |= {"nanobind": peer} if peer else {}
    count = effort.size(400_000)
    pairs = {name: partial(m.retain_release, classes[name](), count) for name, m in modules.items()}
    pairs["four atomics"] = partial(modules["ours"].four_atomics, count)
    yield from compare("Retain and release in C", pairs, effort, nanobind=0.75)

    def release_side(until_freed: bool, name: str) -> float:
        before = po.live_count()
        objects = [classes[name]() for _ in range(effort.size(5000) + 50)]
        count, start = len(objects), time.perf_counter()
        seconds: float = modules[name].foreign_release(objects)
        po.drain()
        total = time.perf_counter() - start
        assert seconds > 0 and po.live_count() == before
        return total / count if until_freed else seconds

    releases = {name: partial(release_side, False, name) for name in modules}
    releases |= {} if peer else {"four atomics": pairs["four atomics"]}
    yield from compare("Last release on a foreign thread", releases, effort, nanobind=0.02)
    if peer:
        frees = {name: partial(release_side, True, name) for name in modules}
        yield from compare("The same, until the object is freed", frees, effort)


def _tenth(ten: Round) -> float:
    return ten() / 10


def run_collector(effort: Effort) -> Iterator[Row]:
    """What we add to ``gc.collect()``, against the same heap with our callback taken out."""

    def collect(callbacks: list[Any]) -> float:
        gc.callbacks[:] = callbacks
        start = time.perf_counter()
        gc.collect()
        return time.perf_counter() - start

    ours = list(gc.callbacks)
    heap = [Plain() for _ in range(effort.size(500_000))]
    graph = Node()
    sides = {"ours": partial(collect, ours), "no callback": partial(collect, [])}
    for work, nodes, limit in [("no native edges", 0, 1.05), ("100 nodes alive", 100, 1.1)]:
        for _ in range(nodes):
            head = Node()
            head.child, graph = graph, head
        figures = interleave(sides, effort.rounds)
        gc.callbacks[:] = ours
        label = f"Collect {len(heap):,} objects, {work}"
        yield Row(label, "no callback", figures["ours"], figures["no callback"], at_most=limit)
