"""``copy``, ``pickle`` and cloudpickle honour what a subclass defines."""

import copy
import operator
import pickle
import subprocess
import sys
import threading
import weakref

import cloudpickle
import pytest

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

each_way = pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)


class Locked(pt.Tensor):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock="new")


class OnlyGets(pt.Tensor):
    def __getstate__(self):
        return super().__getstate__() | {"lock": None}


class Reduced(pt.Tensor):
    def __reduce__(self):
        return Reduced, ([7.0],)


class WithUnit(pt.Tensor):
    def __new__(cls, *args, unit):
        self = super().__new__(cls)
        self.made_with = unit
        return self

    def __init__(self, data, unit):
        super().__init__(data)

    def __getnewargs_ex__(self):
        return (), {"unit": self.made_with * 2}

    def __getstate__(self):
        return None


class Masked(pt.Tensor):
    mask = po.Field()


@each_way
@pytest.mark.parametrize(("cls", "lock"), [(Locked, "new"), (OnlyGets, None)])
def test_a_subclass_chooses_its_own_state_and_keeps_the_tensors(duplicate, cls, lock):
    x = cls([1.0], stop_gradient=False)
    x.lock, x.note, x.grad = threading.Lock(), "kept", pt.ones([1])
    y = duplicate(x)
    assert (type(y), y.tolist(), y.stop_gradient, y.grad.item()) == (cls, [1], False, 1)
    assert vars(y) == {"lock": lock, "note": "kept"}


@each_way
def test_reduce_new_arguments_and_fields(duplicate):
    assert duplicate(Reduced([1.0])).item() == 7
    assert duplicate(WithUnit([1.0], unit="m")).made_with == "mm"
    x = Masked([1.0])
    x.mask = pt.to_tensor([True])
    assert duplicate(x).mask.tolist() == [True]


def test_any_table_of_weak_references_finds_a_tensor():
    for x in (pt.ones([2]), pt.to_tensor(float("nan"))):
        assert {weakref.ref(x, lambda _: None): 1}[weakref.ref(x)] == 1
        assert x in weakref.WeakSet([x])
    alone = pt.to_tensor(float("nan"))
    assert (bool(alone == alone), bool(x != x)) == (False, True)


def test_a_nan_is_not_equal_to_itself_whoever_refers_to_it():
    class Loss(pt.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x * float("nan"))
            return y

    loss = Loss.apply(pt.to_tensor(1.0, stop_gradient=False))
    assert not operator.eq(loss, loss)
    tables = weakref.WeakSet([loss]), weakref.WeakKeyDictionary({loss: 1})
    assert not (loss == loss) and all(loss in table for table in tables)  # noqa: SIM201


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
def test_classes_and_functions_go_to_a_worker_by_value():
    class Node(po.Object):
        child, parent = po.Field(), po.WeakField()

    class Pointer(po.Handle, free=lambda pointer: print("freed", pointer)):
        pass

    class Twice(pt.PyLayer):
        @staticmethod
        def forward(ctx, x, y):
            return x + 2 * y

        @staticmethod
        @pt.once_differentiable
        def backward(ctx, grad):
            return grad, 2 * grad

    quiet, checked = pt.no_grad(), pt.detect_anomaly()

    @pt.enable_grad()
    @checked
    def task():
        root, x = Node(), pt.to_tensor(1.0, stop_gradient=False)
        root.child = Node()
        root.child.parent = root
        handle = Pointer(1)
        with quiet:
            assert (x * 2).stop_gradient
        slope = pt.grad(Twice.apply(y=x, x=x), x)[0].item()
        return root.child.parent is root, repr(Node.child), Pointer.find(1) is handle, slope

    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    done = subprocess.run(
        [sys.executable, "-c", code], input=cloudpickle.dumps(task), capture_output=True
    )
    assert done.stdout.decode().splitlines() == [
        "freed 1",
        "(True, '<pyobjpreserve.Field child>', True, 3.0)",
    ], done.stderr
