"""Random graphs against a model: what is reachable is whole, a collection frees the rest, and each
object is destroyed before all that it holds outside its own cycle."""

import gc
import random
import weakref
from dataclasses import dataclass, field

from isolation import isolated

import pyobjpreserve as po
from stress.fuzz import fuzz
from stress.native import BACK, LEFT, RIGHT, CNode, attached, detached, unwrap, wrap


class Keyed(CNode):
    extra = po.Field()


@dataclass(eq=False)
class Model:
    """One object. The test knows it by a native weak reference, so it adds no owner."""

    kind: str  # "node", "keyed" or "list"
    pointer: int
    wrapper: weakref.ref | None = None
    strong: dict = field(default_factory=dict)  # a field's name or index, to a Model
    items: list = field(default_factory=list)
    back: "Model | None" = None
    attribute: "Model | None" = None
    destroyed: bool = False
    order_checked: bool = False

    def edges(self):
        return [*self.strong.values(), *self.items]

    def children(self):
        return self.edges() + [self.attribute] * (self.attribute is not None)


def closure(start, successors=Model.children):
    found, pending = dict.fromkeys(start), list(start)
    while pending:
        for child in successors(pending.pop()):
            if child not in found:
                found[child] = None
                pending.append(child)
    return found


class Graph:
    """Each public method is a step. Its numbers pick among whatever is reachable."""

    def __init__(self):
        self.all, self.names, self.owned = [], {}, []

    def _pick(self, number, kinds=("node", "keyed", "list")):
        reachable = closure([*self.names, *self.owned])
        choices = [each for each in reachable if each.kind in kinds]
        return choices[number % len(choices)] if choices else None

    def _wrap(self, model):
        wrapper = wrap(model.pointer)
        if model.wrapper is None:
            model.wrapper, wrapper.address = weakref.ref(wrapper), model.pointer
        return wrapper

    def create(self, a, b, c):
        kind = ("node", "keyed", "list")[a % 3]
        makers = {"node": attached.node_new, "list": attached.list_new}
        model = Model(kind, makers[kind]() if kind in makers else unwrap(Keyed()))
        attached.weak_retain(model.pointer)
        self.all.append(model)
        self.owned.append(model)
        if kind == "keyed" or b % 2:
            self._wrap(model)

    def name(self, a, b, c):
        if model := self._pick(a):
            self.names[model] = self._wrap(model)

    def retain(self, a, b, c):
        if model := self._pick(a):
            assert detached.upgrade(model.pointer) == model.pointer
            self.owned.append(model)

    def drop(self, a, b, c):
        if self.names and b % 2:
            del self.names[list(self.names)[a % len(self.names)]]
        elif self.owned:
            (attached, detached)[c % 2].release(self.owned.pop(a % len(self.owned)).pointer)

    def link(self, a, b, c):
        owner, target = self._pick(a), self._pick(b)
        if not owner:
            return
        if owner.kind == "list":
            attached.list_append(owner.pointer, target.pointer)
            owner.items.append(target)
        elif owner.kind == "keyed" and c % 3 == 2:
            self._wrap(owner).extra, owner.strong["extra"] = self._wrap(target), target
        else:
            detached.store(owner.pointer, c % 2, target.pointer)
            owner.strong[c % 2] = target

    def link_weakly(self, a, b, c):
        if owner := self._pick(a, ("node", "keyed")):
            owner.back = self._pick(b)
            attached.store(owner.pointer, BACK, owner.back.pointer)

    def set_attribute(self, a, b, c):
        if owner := self._pick(a):
            target = self._pick(b)
            self._wrap(owner).attribute, owner.attribute = self._wrap(target), target

    def unlink(self, a, b, c):
        if not (owner := self._pick(a)):
            return
        if owner.items:
            index = b % len(owner.items)
            self.owned.append(owner.items.pop(index))
            assert attached.list_pop(owner.pointer, index) == self.owned[-1].pointer
        elif owner.strong.pop(c % 2, None):
            attached.store(owner.pointer, c % 2, 0)

    def collect(self, a=0, b=0, c=0):
        gc.collect()
        # Only a cycle that no wrapper leads to may stay, and whatever it holds.
        existing = [each for each in self.all if not each.destroyed]
        mirrored = closure([each for each in existing if each.wrapper])
        unseen = [each for each in existing if each not in mirrored]
        kept = closure([*self.names, *self.owned, *unseen])
        for model in existing:
            model.destroyed = model not in kept

    def check(self):
        assert po.drain(60)
        while True:  # reference counting
            existing = [each for each in self.all if not each.destroyed]
            held = {*self.names, *self.owned, *(c for each in existing for c in each.children())}
            if held.issuperset(existing):
                break
            for model in existing:
                model.destroyed = model not in held
        owners = [*self.owned, *(target for each in existing for target in each.edges())]
        for model in self.all:
            expected = 0 if model.destroyed else owners.count(model) + bool(model.wrapper)
            assert attached.strong(model.pointer) == expected
            assert not model.wrapper or (model.wrapper() is None) == model.destroyed
            assert _peek(attached.upgrade(model.pointer)) == _address(model)
        for model in existing:
            _check_contents(model)
        self._check_order()

    def _check_order(self):
        for holder in self.all:
            if not holder.destroyed or holder.order_checked or holder.kind != "node":
                continue
            holder.order_checked = True
            left = holder.strong.get(LEFT)
            if left and holder not in closure([left], Model.edges):
                assert attached.last_left(holder.pointer) == left.pointer
            for held in closure(holder.edges(), Model.edges):
                on_one_cycle = holder in closure([held], Model.edges)
                if held.destroyed and held.kind == "node" and not on_one_cycle:
                    first, second = map(attached.destroyed_at, (holder.pointer, held.pointer))
                    assert 0 < first < second

    def close(self):
        """Take everything apart by hand, which also frees cycles that have no wrapper."""
        held = [each for each in self.all if attached.upgrade(each.pointer)]
        for model in held:
            self._wrap(model)
        for model in held + self.owned:
            attached.release(model.pointer)
        self.names.clear()
        gc.collect()
        for model in self.all:
            assert attached.strong(model.pointer) == 0
            attached.weak_release(model.pointer)


def _peek(owned):
    attached.release(owned)
    return owned


def _address(model):
    return model.pointer if model and not model.destroyed else 0


def _check_contents(model):
    pointer = model.pointer
    if model.kind == "list":
        found = [_peek(attached.list_get(pointer, i)) for i in range(len(model.items) + 1)]
        assert found == [*map(_address, model.items), 0]
    else:
        found = [_peek(attached.load(pointer, i)) for i in (LEFT, RIGHT, BACK)]
        assert found == [*map(_address, (model.strong.get(0), model.strong.get(1), model.back))]
    if model.wrapper:
        wrapper = model.wrapper()
        assert wrap(pointer) is wrapper and wrapper.address == pointer
        for name, target in (("attribute", model.attribute), ("extra", model.strong.get("extra"))):
            assert getattr(wrapper, name, None) is (target.wrapper() if target else None)


STEPS = ["create", "drop", "link"] * 3 + ["drop", "link", "collect"]
STEPS += ["name", "retain", "link_weakly", "set_attribute", "unlink"]


@isolated()
def test_g6_random_graphs_agree_with_a_model_of_reachability_and_g11():
    gc.freeze()  # the interpreter's own objects, so that each collection is quick
    for seed in range(200):
        chance, graph, history = random.Random(seed), Graph(), []
        try:
            for _ in range(60):
                history.append((chance.choice(STEPS), *(chance.randrange(60) for _ in "abc")))
                getattr(graph, history[-1][0])(*history[-1][1:])
                graph.check()
            graph.close()
        except AssertionError as error:
            error.add_note(f"seed {seed}, after {history}")
            raise


@isolated()
def test_g6_edits_during_collections_and_in_finalizers():
    fuzz(seed=4, graphs=150)
