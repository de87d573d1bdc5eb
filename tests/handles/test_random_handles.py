"""Random programs against a model of G13: owners, containers, borrows, garbage and revivals."""

import gc
from dataclasses import dataclass, field

import pytest
from random_programs import reach, run_programs

import pyobjpreserve as po


@dataclass(eq=False)
class Model:
    address: int
    owner: "Model | None"
    item: "Model | None" = None
    items: set = field(default_factory=set)
    attribute: "Model | None" = None
    borrows: int = 0
    closed: bool = False
    freed: bool = False

    def owners(self):
        return [self.owner, *self.owner.owners()] if self.owner else []

    def holds(self):
        """Those whose frees must come later. An owner edge wins over a field."""
        held = [each for each in (self.item, *self.items) if each and self not in each.owners()]
        return [each for each in (self.owner, *held) if each and not each.freed]

    def refers_to(self):
        return [each for each in (self.owner, self.item, self.attribute, *self.items) if each]


class Program:
    """STEPS names its steps. The model knows a handle only by way of the names."""

    def __init__(self, chance):
        self.chance, self.all, self.names, self.borrows, self.faults = chance, [], {}, [], []
        fields = {"item": po.Field(), "items": po.Field()}
        self.Thing = type("Thing", (po.Handle,), fields, free=self._free)

    def _free(self, address):
        model, thing = self.all[address - 1], self.Thing.find(address)
        waiting = [each for each in self.all if not each.freed and model in each.holds()]
        on_a_cycle = reach(model.holds(), Model.holds)
        if model.freed or model.borrows or thing.notes != [address] or thing.items is None:
            self.faults.append(f"{address} is freed twice, in use or not whole")
        if any(each.owner is model or each not in on_a_cycle for each in waiting):
            self.faults.append(f"{address} is freed before {[each.address for each in waiting]}")
        model.freed = model.closed = True
        if address % 7 == 0:
            self.names[model] = thing

    def _pick(self):
        return self.chance.choice([*self.names.items()] or [(None, None)])

    def create(self):
        model, owner = self._pick()
        if not model or model.closed or self.chance.random() < 0.4:
            model = owner = None
        self.all.append(new := Model(len(self.all) + 1, model))
        self.names[new] = thing = self.Thing(new.address, owner)
        thing.notes, thing.items = [new.address], po.RefSet()

    def link(self):
        (holder, thing), (held, item) = self._pick(), self._pick()
        if not holder or holder.closed or held.closed:
            return
        if (kind := self.chance.randrange(3)) == 0:
            holder.item, thing.item = held, item
        elif kind == 1:
            holder.items.add(held)
            thing.items.add(item)
        else:
            holder.attribute, thing.attribute = held, item

    def unlink(self):
        holder, thing = self._pick()
        if holder and self.chance.random() < 0.5:
            holder.item = thing.item = None
        elif holder:
            holder.items.clear()
            thing.items.clear()

    def close(self):
        model, thing = self._pick()
        for each in self.all if model else ():
            each.closed |= each is model or model in each.owners()
        if model:
            thing.close()

    def borrow(self):
        model, thing = self._pick()
        if model and not model.closed:
            model.borrows += 1
            self.borrows.append((model, thing.borrow(lock=False)))
            self.borrows[-1][1].__enter__()

    def end_borrow(self):
        if self.borrows:
            model, borrow = self.borrows.pop(self.chance.randrange(len(self.borrows)))
            model.borrows -= 1
            borrow.__exit__(None, None, None)

    def drop(self):
        self.names.pop(self._pick()[0], None)

    def lease(self):
        """Leave a handle to garbage whose finalizer names it again."""
        names, (model, thing) = self.names, self._pick()

        class Lease:
            def __del__(self):
                names[model] = self.thing

        if model:
            lease = Lease()
            lease.me, lease.thing = lease, names.pop(model)
            del thing, lease
            self.collect()

    def _reachable(self):
        return reach([*self.names, *(model for model, _ in self.borrows)], Model.refers_to)

    def collect(self):
        gc.collect()
        reachable = self._reachable()
        assert all(each.freed or each in reachable for each in self.all)

    def check(self):
        assert not self.faults
        unfreed = [each for each in self.all if not each.freed]
        held_off = reach([each for each in unfreed if not each.closed or each.borrows], Model.holds)
        assert all(each in held_off for each in unfreed)
        for model, thing in self.names.items():
            assert thing.notes == [model.address] and len(thing.items) == len(model.items)
            assert thing.closed == model.closed
            assert model.closed or self.Thing.find(model.address) is thing

    def step(self, name):
        getattr(self, name)()

    def check_the_end(self):
        while gc.collect() or self.names:
            self.names.clear()
        assert not self.faults and all(each.freed for each in self.all)


STEPS = ["create", "link"] * 4 + ["drop"] * 2 + ["close", "unlink", "borrow", "end_borrow"]
STEPS += ["collect", "lease"]


@pytest.mark.thread_unsafe(reason="drives the collector")
@pytest.mark.iterations(1)
def test_g13_random_programs_free_each_handle_once_whole_in_order_and_as_soon_as_they_can():
    run_programs(Program, STEPS)
