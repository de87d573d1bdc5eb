"""Threads sharing tensors and graphs. The values are small integers, so every sum is exact."""

import contextlib
import gc
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race

from ..native import take, unwrap, wrap
from ..scenario import Run, scenario

WIDTH = 8


class Product(pt.PyLayer):
    @staticmethod
    def forward(ctx: Any, a: pt.Tensor, b: pt.Tensor) -> pt.Tensor:
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx: Any, grad: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor]:
        a, b = ctx.saved_tensor()
        return grad * b, grad * a


def leaf(value: float, width: int = WIDTH) -> pt.Tensor:
    return pt.to_tensor(np.full(width, float(value)), stop_gradient=False)


def level(tensor: pt.Tensor | None) -> float:
    """The value of a tensor whose elements must all be the same. No gradient counts as 0."""
    values = np.zeros(1) if tensor is None else tensor.numpy()
    low, high = float(values.min()), float(values.max())
    assert low == high, f"a half-set tensor, with both {low} and {high}"
    return low


def cubes(x: pt.Tensor) -> pt.Tensor:
    """3 * x**3, through an op, a layer and a recomputed segment."""
    square = x * x
    return square * x + Product.apply(square, x) + pt.recompute(pt.multiply, square, x)  # type: ignore[no-any-return]


@contextlib.contextmanager
def allowing(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if message not in str(error):
            raise


def in_step(cases: list[Any], *steps: Callable[[Any], Any]) -> list[list[Any]]:
    """Race the steps on each case in turn. Gives each step's results."""

    def runner(step: Callable[[Any], Any]) -> Callable[[], list[Any]]:
        pending, results = iter(cases), []

        def run() -> list[Any]:
            results.append(step(next(pending)))
            return results

        return run

    return race(*map(runner, steps), rounds=len(cases), timeout=float("inf"))


@scenario
def autograd_shared_leaves(run: Run) -> None:
    """Threads run backward through graphs of their own into shared leaves."""
    x, wide = leaf(2), leaf(1, 4096)
    passes = run.iterations // 2

    def work(index: int) -> None:
        for _ in range(passes):
            pt.backward([cubes(x), wide * (index + 1)])
            assert level(x.grad) % 36 == 0

    run.on_threads(work)
    assert level(x.grad) == 36 * run.threads * passes
    assert level(wide.grad) == sum(range(run.threads + 1)) * passes

    # The first sum into a leaf replaces .grad, which is a race of its own. Width makes it last.
    def first_sums(index: int) -> None:
        for _ in range(run.iterations // 8):
            for each in leaves:
                each.backward()
            if meeting.wait(60) == 0:
                found.update(level(each.grad) for each in leaves)
                leaves[0].grad, leaves[1].grad = None, pt.zeros_like(leaves[1])
            meeting.wait(60)

    leaves, meeting = [leaf(1), leaf(1, 1 << 16)], threading.Barrier(run.threads)
    found: set[float] = set()
    run.on_threads(first_sums)
    assert found <= {run.threads}, found


@scenario
def autograd_retained_graph(run: Run) -> None:
    """Threads run backward and grad() over one retained graph."""
    x = leaf(2)
    middle = cubes(x)
    middle.retain_grads()
    middle.register_hook(lambda grad: grad * 2)
    y = middle * 5

    def work(index: int) -> None:
        for _ in range(run.iterations // 2):
            y.backward(retain_graph=True)
            assert level(pt.grad(y, x, retain_graph=True)[0]) == 360

    run.on_threads(work)
    passes = run.threads * (run.iterations // 2)
    assert (level(x.grad), level(middle.grad)) == (360 * passes, 10 * passes)


@scenario
def autograd_spent_graph(run: Run) -> None:
    """Threads run backward over one graph that is not retained: one wins, and the rest are told."""
    leaves = [leaf(2) for _ in range(run.iterations // 2)]

    def attempt(retain: bool) -> Callable[[pt.Tensor], bool]:
        def step(y: pt.Tensor) -> bool:
            with allowing("retain_graph=True"):
                y.backward(retain_graph=retain)
                return True
            return False

        return step

    graphs = [cubes(x) if i % 2 else Product.apply(x, x * 9) for i, x in enumerate(leaves)]
    steps = [attempt(False)] * max(run.threads - 1, 2)
    for x, *won, retained in zip(leaves, *in_step(graphs, *steps, attempt(True)), strict=True):
        assert sum(won) == 1, f"{sum(won)} threads spent one graph"
        assert level(x.grad) == 36 * (1 + retained)


@scenario
def autograd_grad_setters(run: Run) -> None:
    """Threads set, clear, scale and read .grad, and add and remove hooks, during backward."""
    x, counted, values = leaf(2), leaf(1), threading.Lock()

    def note_thread(calls: list[int], grad: pt.Tensor) -> None:
        calls.append(threading.get_ident())

    def work(index: int) -> None:
        choose = run.random(index).randrange
        for _ in range(run.iterations):
            calls: list[int] = []
            handle = counted.register_hook(partial(note_thread, calls))
            (x * x + counted).backward()
            assert handle.remove() and calls.count(threading.get_ident()) == 1
            action = choose(5)
            if action == 0:
                x.grad = pt.full([WIDTH], 4000, "float64")
            elif action == 1:
                x.clear_grad()
            elif (grad := x.grad) is not None:
                with values:  # a read of the values during a write would be the scenario's own race
                    assert grad.shape == (WIDTH,) and not (grad.numpy() % 4).any()
                    if action == 2:
                        grad.add_(4)
            if (grad := counted.grad) is not None:
                grad.add_(1)  # neither this nor a sum of backward's may be lost

    run.on_threads(work)
    assert level(x.grad) % 4 == 0
    assert level(counted.grad) == 2 * run.threads * run.iterations


@scenario
def autograd_writers(run: Run) -> None:
    """Threads write in place to shared tensors: each write counts, in values and history."""
    total, tracked = pt.zeros([WIDTH], "float64"), leaf(0) * 1
    leaves = [leaf(1) for _ in range(run.threads)]

    def work(index: int) -> None:
        for _ in range(run.iterations):
            total.add_(1)
            tracked.add_(leaves[index])

    run.on_threads(work)
    for tensor in (total, tracked):
        assert level(tensor) == tensor.inplace_version == run.threads * run.iterations
    tracked.backward()
    assert {level(x.grad) for x in leaves} == {run.iterations}


@scenario
def autograd_write_and_read(run: Run) -> None:
    """One thread keeps writing to a tensor that others differentiate: old, new or an error."""

    def contest(x: pt.Tensor, rounds: int) -> None:
        current = [x * 1]
        finished: list[int] = []

        def write() -> None:
            while len(finished) < run.threads:
                h = current[0] = x * 1
                h.multiply_(3)

        def read(index: int) -> None:
            try:
                for number in range(rounds):
                    with allowing("changed in place"):
                        y = pt.square(current[0][:] if number % 2 else current[0])
                        slope = level(pt.grad(y, x, retain_graph=True)[0])
                        assert (level(y), slope) in ((1, 2), (9, 18)), (level(y), slope)
            except BaseException:
                finished.extend(range(run.threads))  # the others may now never start
                raise
            finished.append(index)

        run.on_threads(read, write)

    contest(leaf(1, 1), run.iterations * 2)
    contest(leaf(1, 1 << 14), run.iterations)  # wide, so that reads and writes overlap


@scenario
def autograd_releases(run: Run) -> None:
    """Threads release a saved tensor while others read it, refill it and run backward."""
    x = leaf(2)
    h = x * 1
    by_op, by_layer = h * h, Product.apply(h, h)

    def work(index: int) -> None:
        for _ in range(run.iterations // 2):
            h.release_data()
            by_op.release_data()
            assert level(pt.grad(by_op, x, retain_graph=True)[0]) == 4
            with allowing("released"):
                assert level(pt.grad(by_layer, x, retain_graph=True)[0]) == 4
                assert level(h) == level(h[1:] + 0) == np.asarray(h.detach())[0] == 2
            assert h.shape == (WIDTH,)
        assert "float64" in repr(h)

    run.on_threads(work)
    by_layer.backward()
    assert (level(h), level(x.grad)) == (2, 4)


@scenario
def autograd_handover(run: Run) -> None:
    """Forward on one thread, release on a second and backward on a third, as a fourth collects."""
    w = leaf(3)
    made: queue.Queue[Any] = queue.Queue()
    released: queue.Queue[Any] = queue.Queue()
    room, done = threading.Semaphore(16), threading.Event()

    def forward() -> None:
        for number in range(run.iterations):
            room.acquire()
            h = leaf(number) * w
            y = Product.apply(h, w)
            loss = pt.recompute(pt.multiply, y, w)
            h.number, h.loss = number, loss  # type: ignore[attr-defined]
            y.grad_fn.cycle = loss  # only the collector can free this graph
            # C holds it all by the tensor that the graph has a native edge to.
            made.put((number, weakref.ref(loss), weakref.ref(y), unwrap(h)))

    def release() -> None:
        for job in iter(made.get, None):
            for tensor in (job[1](), job[2](), wrap(job[3])):
                tensor.release_data()
            released.put(job)

    def backward() -> None:
        for number, loss, y, pointer in iter(released.get, None):
            h = take(pointer)
            assert y().grad_fn.cycle is loss() is h.loss and h.number == number and not h.has_data
            h.loss.backward()
            room.release()

    def collect() -> None:
        pause = 0.0
        while not done.wait(pause):  # half of the time, however large the heap is
            began = time.monotonic()
            gc.collect()
            pause = time.monotonic() - began

    def then(stage: Callable[[], None], *ends: Callable[[], Any]) -> Callable[[], None]:
        def run_stage() -> None:
            try:
                stage()
            finally:
                for end in ends:
                    end()

        return run_stage

    race(
        then(forward, lambda: made.put(None)),
        then(release, lambda: released.put(None)),
        then(backward, done.set, lambda: room.release(run.iterations)),
        collect,
        timeout=float("inf"),
    )
    assert level(w.grad) == 27 * sum(range(run.iterations))


@scenario
def autograd_writes_beside_recompute(run: Run) -> None:
    """Threads write while others recompute. No write is refused or lost, and none is repeated."""
    inside, outside = pt.zeros([WIDTH], "float64"), pt.zeros([WIDTH], "float64")

    def block(h: pt.Tensor) -> pt.Tensor:
        inside.add_(1)
        return pt.square(h * 2)

    def work(_: int) -> None:
        for _ in range(rounds):
            pt.recompute(block, x := leaf(1)).backward()
            outside.add_(1)
            assert level(x.grad) == 8

    rounds = max(run.iterations // 20, 1)
    threads = len(run.on_threads(work))
    assert level(inside) == level(outside) == threads * rounds
