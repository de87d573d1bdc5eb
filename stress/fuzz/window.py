"""The edits, and when they are made."""

import gc
import itertools
import random
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyobjpreserve as po

from ..native import BACK, attached, detached, unwrap
from .things import KINDS, Thing, closure

MOST_NESTED_FINALIZERS = 3
ROUNDS_OF_A_GRAPH = 12
# Below this many objects with edges, a free-threaded collection always mirrors them all.
BALLAST = 4200


class Root(NamedTuple):
    thing: Thing
    drop: Callable[[], Any]
    boxed: bool = False


class Graph:
    def __init__(self, chance: random.Random) -> None:
        self.chance, self.numbers = chance, itertools.count()
        self.things: list[Thing] = []
        self.roots: list[Root] = []
        self.finalizing: list[Thing] = []
        self.quiet = False  # nothing is edited during a collection
        self.errors: list[BaseException] = []
        self.others = po.live_count()
        # A fault needs a few things to coincide, which is likelier if a graph does little else.
        self.kinds = chance.sample(list(KINDS), chance.choice((1, 2, 3, len(KINDS))))
        self.weights = [weight * chance.choice((0.05, 1, 3)) for weight in EDITS.values()]
        self.most_roots = chance.randint(2, 6)

    def reachable(self) -> list[Thing]:
        return closure([*(root.thing for root in self.roots), *self.finalizing])

    def pick(self, wanted: Callable[[Thing], Any] = bool) -> Thing | None:
        choices = list(filter(wanted, self.reachable()))
        return self.chance.choice(choices) if choices else None

    def edit(self, most: int) -> None:
        for edit in self.chance.choices(list(EDITS), self.weights, k=self.chance.randint(0, most)):
            edit(self)
            if len(self.roots) > self.most_roots:
                self.drop_root()

    # ---- Holders from outside ----

    def hold(self, thing: Thing) -> None:
        how = self.chance.choice(("pointer", "pointer", "variable", "ref", "user data"))
        if how == "pointer" or (not thing.identity and self.chance.random() < 0.8):
            attached.retain(thing.address)
            root = Root(thing, partial(self.release, thing))
        elif how == "variable":
            root = Root(thing, [thing.wrapper()].clear)
        elif how == "ref":
            root = Root(thing, po.Ref(thing.wrapper()).reset)
        else:
            root = Root(
                thing, partial(po.userdata.release, po.userdata.new([thing.wrapper()])), True
            )
        self.roots.append(root)

    def release(self, thing: Thing) -> None:
        # A release that is deferred would run finalizers on a second thread.
        leaves_an_owner = attached.strong(thing.address) > 1 + bool(thing.identity)
        (detached if leaves_an_owner and self.chance.random() < 0.5 else attached).release(
            thing.address
        )

    def add_root(self) -> None:
        if thing := self.pick():
            self.hold(thing)

    def give_up(self, root: Root) -> None:
        if root in self.roots:  # unless a finalizer has just dropped it
            self.roots.remove(root)
            root.drop()

    def drop_root(self) -> None:
        if self.roots:
            self.roots.pop(self.chance.randrange(len(self.roots))).drop()

    # ---- Objects and edges ----

    def make(self) -> Thing:
        kind = self.chance.choice(self.kinds)
        thing = Thing(kind, next(self.numbers), KINDS[kind].make())
        self.things.append(thing)
        if attached.has_wrapper(thing.address):
            thing.wrapper().last_words = self.last_words
        self.hold(thing)
        attached.release(thing.address)
        return thing

    def link(self, holder: Thing | None = None, target: Thing | None = None) -> None:
        if (holder := holder or self.pick()) and (target := target or self.pick()):
            edge = self.chance.choice(KINDS[holder.kind].edges)
            if holder.may_hold(edge, target):
                holder.link(edge, target)

    def make_and_leave(self, *, in_a_cycle: bool) -> None:
        """Make an object that only an edge holds: its own, or another's."""
        holder, thing = self.pick(), self.make()
        root = self.roots[-1]
        self.link(thing if in_a_cycle else holder, thing)
        self.give_up(root)

    def unlink(self, holder: Thing | None = None) -> None:
        if not (holder := holder or self.pick(Thing.children)):
            return
        index = self.chance.randrange(len(holder.children())) - len(holder.fields)
        if index < 0:
            holder.unlink(list(holder.fields)[index])
        elif self.chance.random() < 0.4:
            holder.clear()
        else:
            holder.remove(index)

    def step_down(self, *, cut: bool) -> None:
        """Give up a root for something that it holds, whose count may then be as it was."""
        if holders := [i for i, root in enumerate(self.roots) if root.thing.children()]:
            index = self.chance.choice((holders[-1], self.chance.choice(holders)))
            root = self.roots[index]
            self.hold(self.chance.choice(root.thing.children()))
            if cut:
                self.unlink(root.thing)
                if root in self.roots and self.chance.random() < 0.7:
                    self.link(root.thing, root.thing)  # so that it is left as garbage
            self.give_up(root)

    def step_up(self) -> None:
        """Give up a root for a new object that holds it."""
        if self.roots:
            root = self.chance.choice(self.roots)
            self.link(self.make(), root.thing)
            self.give_up(root)

    def replace_holder(self) -> None:
        """Step down, and make garbage, which is likely to get the address of what was given up."""
        self.step_down(cut=False)
        self.make_and_leave(in_a_cycle=True)

    def first_wrap(self) -> None:
        if thing := self.pick(lambda thing: not thing.identity):
            thing.wrapper()

    # ---- Weak references ----

    def refer_weakly(self) -> None:
        if not (thing := self.pick()):
            return
        how = self.chance.choice(("python", "native", "field"))
        # CPython may leave a weakref that a finalizer makes to garbage pointing at what it clears.
        if how == "python" and thing.identity and not thing.doubted:
            thing.python_weak = weakref.ref(thing.wrapper())
        elif how == "native" and not thing.native_weak:
            thing.native_weak = True
            attached.weak_retain(thing.address)
        elif how == "field" and (holder := self.pick(lambda thing: thing.has_back)):
            holder.back = thing
            attached.store(holder.address, BACK, thing.address)

    def upgrade(self) -> None:
        """Try a weak reference, also to garbage. Whatever it gives must be whole, and stay so."""
        routes: list[tuple[Thing, Callable[[], int]]] = []
        for thing in self.things:
            if thing.native_weak:
                routes.append((thing, partial(attached.upgrade, thing.address)))
            if thing.python_weak:
                routes.append((thing, partial(_unwrap_weakref, thing.python_weak)))
        routes += [(each.back, each.load_back) for each in self.reachable() if each.back]
        if not routes:
            return
        thing, route = self.chance.choice(routes)
        if owned := route():
            assert owned == thing.address, f"a weak reference to {thing} gave another object"
            self.roots.append(Root(thing, partial(self.release, thing)))
            for each in closure([thing]):
                each.check()
        else:
            assert thing.doubted or thing not in self.reachable(), f"{thing}: a weak reference"

    # ---- Collections ----

    def guarded(self, action: Callable[[], None]) -> None:
        """For callbacks and finalizers, whose exceptions Python would only print."""
        try:
            if not self.errors:
                action()
        except BaseException as error:
            self.errors.append(error)

    def last_words(self, thing: Thing) -> None:
        self.finalizing.append(thing)
        self.guarded(self.check)
        if not self.quiet and len(self.finalizing) <= MOST_NESTED_FINALIZERS:
            self.guarded(partial(self.edit, 3))
        self.finalizing.pop()

    def in_the_window(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self.guarded(partial(self.edit, 0 if self.quiet else self.chance.choice((2, 8))))
            for thing in set(self.things).difference(self.reachable()):
                thing.doubted = True

    def check(self) -> None:
        for thing in self.reachable():
            thing.check()

    def collect(self, generation: int) -> None:
        gc.callbacks.append(self.in_the_window)
        try:
            gc.collect(generation)
        finally:
            gc.callbacks.remove(self.in_the_window)
        if self.errors:
            raise self.errors[0]
        self.check()
        for thing in self.reachable():
            thing.check_weak_references(alive=True)

    def collect_all_garbage(self) -> None:
        self.quiet = True
        self.collect(2)
        self.quiet = False
        alive = self.reachable()
        boxes = sum(root.boxed for root in self.roots) + sum("boxed" in x.fields for x in alive)
        left = po.live_count() - self.others - len(alive) - boxes
        assert left == 0, f"one quiet collection left {left} objects of garbage"
        for thing in set(self.things).difference(alive):
            thing.check_weak_references(alive=False)
            if thing.native_weak:
                attached.weak_release(thing.address)
        self.things = alive

    def live(self) -> None:
        for _ in range(ROUNDS_OF_A_GRAPH):
            self.edit(10)
            if self.chance.random() < 0.5:
                self.step_up()  # the walk begins with the newest holder
            self.collect(self.chance.choice((0, 1, 2)))
            if self.chance.random() < 0.15:
                self.collect_all_garbage()
        self.quiet = True
        while self.roots:
            self.drop_root()
        self.collect_all_garbage()


def _unwrap_weakref(ref: weakref.ref[Any]) -> int:
    wrapper = ref()
    return 0 if wrapper is None else unwrap(wrapper)


# Each edit, and how often it is made.
EDITS: dict[Callable[[Graph], Any], int] = {
    Graph.make: 3,
    partial(Graph.make_and_leave, in_a_cycle=False): 6,
    partial(Graph.make_and_leave, in_a_cycle=True): 3,
    Graph.link: 6,
    Graph.unlink: 3,
    Graph.add_root: 1,
    Graph.drop_root: 2,
    Graph.step_up: 4,
    partial(Graph.step_down, cut=False): 1,
    partial(Graph.step_down, cut=True): 4,
    Graph.replace_holder: 5,
    Graph.first_wrap: 1,
    Graph.refer_weakly: 2,
    Graph.upgrade: 2,
}


def fuzz(seed: int, graphs: int) -> None:
    """Take that many graphs through their collections. No other thread may be making objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.collect()
    ballast = [po.RefList() for _ in range(BALLAST)]
    try:
        for number in range(graphs):
            # Freezing makes a collection quick. With the GIL it also changes how roots are found.
            if number == graphs // 8:
                gc.freeze()
            try:
                Graph(random.Random(f"{seed}/{number}")).live()
            except AssertionError as error:
                error.add_note(f"in graph {number} of seed {seed}")
                raise
    finally:
        gc.unfreeze()
        ballast.clear()
        if was_enabled:
            gc.enable()
