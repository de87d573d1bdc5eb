"""RefSet."""

import random
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve.testing import race


class Equal(po.Object):
    def __eq__(self, other):
        return True


def test_a_set_holds_by_identity_and_preserves_its_items():
    items = po.RefSet([Equal(), Equal()])
    for item in items:
        item.note = "kept"
    ref = weakref.ref(item)
    items.add(item)
    del item
    assert (len(items), ref().note, Equal() in items, 3 in items) == (2, "kept", False, False)
    items.remove(ref())
    assert (ref(), len(items)) == (None, 1)
    items.discard("no object")
    with pytest.raises(KeyError):
        items.remove(Equal())
    for wrong in (lambda: items.add(None), lambda: po.RefSet([1])):
        with pytest.raises(TypeError, match="RefSet needs a pyobjpreserve.Object"):
            wrong()
    items.clear()
    assert not items


def test_random_steps_agree_with_a_python_set():
    chance, pool = random.Random(0), [po.Object() for _ in range(300)]
    items, model = po.RefSet(), set()
    for step in range(20_000):
        item, growing = chance.choice(pool), step // 2500 % 2 == 0
        name = "add" if chance.random() < (0.9 if growing else 0.03) else "discard"
        getattr(items, name)(item)
        getattr(model, name)(item)
        assert (len(items), item in items) == (len(model), item in model)
    assert set(items) == model
    assert [po.counts(item).strong for item in pool] == [1 + (item in model) for item in pool]


def test_g4_exactly_one_of_two_threads_removes_each_item():
    pool = [po.Object() for _ in range(3000)]
    items = po.RefSet(pool)

    def remove_all():
        removed = 0
        for item in pool:
            try:
                items.remove(item)
                removed += 1
            except KeyError:
                pass
        return removed

    assert sum(race(remove_all, remove_all)) == len(pool) and not items
