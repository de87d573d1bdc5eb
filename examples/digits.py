"""Threads train one shared network with a custom PyLayer, and check that nothing is lost.

The data is the copy that scikit-learn ships of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import itertools
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import pyobjpreserve as po
import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race

type Batch = tuple[NDArray[np.float32], NDArray[np.int64]]

BATCH, LEARNING_RATE, SIZES = 64, 0.3, (64, 96, 48, 10)
HAS_CFFI = sys.version_info >= (3, 14)


class Activation(pt.Tensor):
    """A subclass, to show that the class comes back too."""

    owner: int


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"check failed: {what}")


class Dense(pt.PyLayer):
    """``tanh(x @ w + b)``. By backward, only the graph holds ``x``, and its data is released."""

    @staticmethod
    def forward(ctx: Any, x: pt.Tensor, w: pt.Tensor, b: pt.Tensor) -> pt.Tensor:
        y = pt.tanh(x @ w + b)
        ctx.save_for_backward(x, w, y)
        ctx.was = weakref.ref(x), type(x), threading.get_ident()
        return y

    @staticmethod
    def backward(ctx: Any, dy: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor, pt.Tensor]:
        x, w, y = ctx.saved_tensor()
        reference, cls, owner = ctx.was
        expect(reference() is x and type(x) is cls, "the saved input is the same object")
        expect(x.owner == owner and x.has_data, "it has its attributes, and its data again")
        dz = dy * (1 - y * y)
        return dz @ w.T, x.T @ dz, dz.sum(axis=0)


def logits(parameters: list[pt.Tensor], images: NDArray[np.float32]) -> pt.Tensor:
    h: Any = Activation(images)
    for w, b in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        h.owner = threading.get_ident()
        y = Dense.apply(h, w, b)
        h.release_data()
        h = y  # the last Python name of the input goes here
    result: pt.Tensor = h @ parameters[-2] + parameters[-1]
    h.release_data()
    return result


def add_gradient(parameters: list[pt.Tensor], batch: Batch, part: int, parts: int) -> float:
    """Add the share of one part of the batch to the shared ``.grad``s. Returns its loss."""
    images, labels = (array[part::parts] for array in batch)
    loss = pt.cross_entropy(logits(parameters, images), labels, reduction="sum") / len(batch[1])
    loss.backward()
    return float(loss)


def take_gradients(parameters: list[pt.Tensor]) -> list[pt.Tensor]:
    grads = [p.grad for p in parameters if p.grad is not None]
    for p in parameters:
        p.clear_grad()
    return grads


def on_threads(count: int, work: Callable[[int], Any]) -> list[Any]:
    return race(*(partial(work, part) for part in range(count)))


def train(parameters: list[pt.Tensor], data: Batch, threads: int, epochs: int) -> None:
    def update() -> None:
        with pt.no_grad():
            for p, grad in zip(parameters, take_gradients(parameters), strict=True):
                p.subtract_(LEARNING_RATE * grad)

    step = threading.Barrier(threads, action=update)

    def work(batches: list[Batch], part: int) -> float:
        total = 0.0
        try:
            for batch in batches:
                total += add_gradient(parameters, batch, part, threads)
                step.wait()
        except BaseException:
            threading.Timer(1, step.abort).start()  # let this error be the first
            raise
        return total / len(batches)

    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        picks = np.array_split(rng.permutation(len(data[1])), len(data[1]) // BATCH)
        batches = [(data[0][pick], data[1][pick]) for pick in picks]
        loss = sum(on_threads(threads, partial(work, batches)))
        if epoch % 5 == 0 or epoch in (1, epochs):
            print(f"epoch {epoch:3}/{epochs}   loss {loss:.4f}", flush=True)


def gradient_error(parameters: list[pt.Tensor], batch: Batch, threads: int) -> float:
    """How far the threads' gradient is from one thread's, relative to its largest element."""
    add_gradient(parameters, batch, 0, 1)
    serial = take_gradients(parameters)
    on_threads(threads, lambda part: add_gradient(parameters, batch, part, threads))
    pairs = zip(take_gradients(parameters), serial, strict=True)
    return max(float(pt.abs(a - b).max() / pt.abs(b).max()) for a, b in pairs)


def pass_as_pointers(images: NDArray[np.float32]) -> int:
    """Send tensors to another thread as bare C pointers. Returns how many arrive as themselves."""
    from pyobjpreserve.ffi import ffi, from_cdata, lib, to_cdata

    wire: queue.SimpleQueue[tuple[int, weakref.ref[Activation]]] = queue.SimpleQueue()

    def send() -> None:
        for number, image in enumerate(images):
            tensor = Activation(image)
            tensor.owner = number
            pointer = to_cdata(tensor)
            lib.pobj_retain(pointer)
            message = int(ffi.cast("uintptr_t", pointer)), weakref.ref(tensor)
            del tensor, pointer  # the C count is now all that keeps it
            wire.put(message)

    def receive() -> int:
        same = 0
        for number, image in enumerate(images):
            address, reference = wire.get(timeout=30)
            tensor = from_cdata(ffi.cast("pobj_object *", address), steal=True)
            intact = tensor.owner == number and np.array_equal(tensor, image)
            same += tensor is reference() and type(tensor) is Activation and intact
        return same

    return int(race(send, receive)[1])


def run(threads: int, epochs: int) -> list[tuple[str, str, bool]]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    held_out = len(labels) // 5
    data = images[held_out:], labels[held_out:]
    print(f"Training on {len(data[1])} digits with {threads} threads; {held_out} are held out")

    pt.seed(0)
    parameters = []
    for fan_in, fan_out in itertools.pairwise(SIZES):
        parameters += [pt.randn([fan_in, fan_out]) / fan_in**0.5, pt.zeros([fan_out])]
    for p in parameters:
        p.stop_gradient = False

    error = gradient_error(parameters, (data[0][:256], data[1][:256]), threads)
    train(parameters, data, threads, epochs)
    with pt.no_grad():
        guesses = logits(parameters, images[:held_out]).argmax(axis=1).numpy()
    accuracy = float(np.mean(guesses == labels[:held_out]))
    results = [
        ("held-out accuracy", f"{accuracy:.1%}", accuracy >= 0.95),
        ("threaded against serial gradient", f"{error:.1e}", error < 1e-5),
    ]
    if HAS_CFFI:
        same = pass_as_pointers(images)
        results.append(
            ("same object through cffi", f"{same} of {len(images)}", same == len(images))
        )
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4, choices=range(1, BATCH + 1), metavar="N")
    parser.add_argument("--epochs", type=int, default=25)
    options = parser.parse_args()

    before = po.live_count()
    results = run(options.threads, options.epochs)
    po.drain()
    leaked = po.live_count() - before
    gil = sys._is_gil_enabled()
    results.insert(0, (f"GIL on Python {sys.version.split()[0]}", "on" if gil else "off", not gil))
    results.append(("native objects leaked", str(leaked), leaked == 0))
    print()
    for name, value, ok in results:
        print(f"{name:<34}{value:>14}   {'ok' if ok else 'WRONG'}")
    return 0 if all(ok for _, _, ok in results) else 1


if __name__ == "__main__":
    sys.exit(main())
