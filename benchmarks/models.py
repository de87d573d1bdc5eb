"""Forward and backward at the sizes of real models, against the same maths in PyTorch."""

import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pyobjpreserve.tensor as pt

from . import peers
from .measure import Effort, Row, compare, statement

WIDTH, HEADS = 384, 12


class Library(NamedTuple):
    """The calls that the two libraries spell differently."""

    make: Callable[[Any, bool], Any]
    permute: Callable[[Any, list[int]], Any]
    largest: Callable[[Any, Any], Any]
    cross_entropy: Callable[[Any, Any], Any]


def ours() -> Library:
    def make(data: Any, needs_grad: bool) -> Any:
        return pt.to_tensor(data, stop_gradient=not needs_grad)

    return Library(make, pt.transpose, pt.max, pt.cross_entropy)


def pytorch() -> Library:
    torch = peers.torch()

    def make(data: Any, needs_grad: bool) -> Any:
        return torch.tensor(data, requires_grad=needs_grad)

    return Library(make, torch.permute, torch.amax, torch.nn.functional.cross_entropy)


def _normalize(x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, True)
    return centred / ((centred * centred).mean(-1, True) + 1e-5).sqrt() * gain + bias


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def _block(library: Library, x: Any, *parameters: Any) -> Any:
    """A layer of MiniLM, in elementary ops."""
    query, key, value, mix, first_norm, up, down, second_norm = zip(
        parameters[::2], parameters[1::2], strict=True
    )

    def linear(h: Any, pair: tuple[Any, Any]) -> Any:
        return h @ pair[0] + pair[1]

    def heads(pair: tuple[Any, Any], order: list[int]) -> Any:
        return library.permute(linear(x, pair).reshape([*x.shape[:2], HEADS, -1]), order)

    scores = heads(query, [0, 2, 1, 3]) @ heads(key, [0, 2, 3, 1]) / math.sqrt(WIDTH / HEADS)
    mixed = library.permute(scores.softmax(-1) @ heads(value, [0, 2, 1, 3]), [0, 2, 1, 3])
    x = _normalize(x + linear(mixed.reshape(x.shape), mix), *first_norm)
    return _normalize(x + linear(_gelu(linear(x, up)), down), *second_norm)


class Case(NamedTuple):
    function: Callable[..., Any]  # of the library and the inputs
    inputs: Callable[[], list[Any]]
    target: float


def _normal(*shapes: tuple[int, ...], dtype: str = "float32") -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype, copy=False) for shape in shapes]


def _block_inputs(batch: int, length: int) -> list[Any]:
    square, norm = (WIDTH, WIDTH), (WIDTH,)
    firsts = [*[square] * 4, norm, (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH), norm]
    x, *parameters = _normal((batch, length, WIDTH), *(s for f in firsts for s in (f, f[-1:])))
    return [x, *(p / math.sqrt(len(p)) if p.ndim == 2 else p for p in parameters)]


def _with_ids(shape: tuple[int, int], ids: tuple[int, ...], below: int) -> list[Any]:
    return [*_normal(shape), np.random.default_rng(0).integers(below, size=ids)]


_MILLION = partial(_normal, (1024, 1024))
CASES = {
    "Transformer block, 32 x 16 tokens": Case(_block, partial(_block_inputs, 32, 16), 0.95),
    "Transformer block, 8 x 64 tokens": Case(_block, partial(_block_inputs, 8, 64), 0.95),
    "[128, 1, 768] @ w.T, w of [3072, 768]": Case(
        lambda _, x, w: x @ w.T, partial(_normal, (128, 1, 768), (3072, 768)), 1.15
    ),
    "[256, 256] @ [256, 256] in float16": Case(
        lambda _, x, w: x @ w, partial(_normal, (256, 256), (256, 256), dtype="float16"), 1
    ),
    "x**3, a million elements": Case(lambda _, x: x**3, _MILLION, 2),
    "relu, a million elements": Case(lambda _, x: x.relu(), _MILLION, 2),
    "sigmoid, a million elements": Case(lambda _, x: x.sigmoid(), _MILLION, 2),
    "max over the last of [262144, 4]": Case(
        lambda library, x: library.largest(x, 1), partial(_normal, (262144, 4)), 2
    ),
    "max over 2 x 2 windows, a million elements": Case(
        lambda library, x: library.largest(x, (2, 4)), partial(_normal, (1024, 16, 2, 16, 2)), 2
    ),
    "softmax of [8, 12, 128, 128]": Case(
        lambda _, x: x.softmax(-1), partial(_normal, (8, 12, 128, 128)), 1.5
    ),
    "cross_entropy of [128, 50000]": Case(
        lambda library, x, labels: library.cross_entropy(x, labels),
        partial(_with_ids, (128, 50000), (128,), 50000),
        1.5,
    ),
    "2,048 rows of a [30522, 384] embedding": Case(
        lambda _, table, ids: table[ids], partial(_with_ids, (30522, 384), (32, 64), 30522), 1.5
    ),
}
BLOCK = next(iter(CASES))


class Step:
    """One forward and backward pass of a case, on inputs of its own."""

    def __init__(self, library: Library, case: Case) -> None:
        arrays = case.inputs()
        self.function = partial(case.function, library)
        self.inputs = [library.make(array, array.dtype.kind == "f") for array in arrays]
        self.leaves = [x for x in self.inputs if x.requires_grad]
        self.make, self.seed = library.make, None

    def __call__(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None
        self.accumulate()

    def accumulate(self) -> None:
        result = self.function(*self.inputs)
        if self.seed is None:
            values = np.random.default_rng(1).standard_normal(result.shape, np.float32)
            self.seed = self.make(values.astype(self.leaves[0].detach().numpy().dtype), False)
        result.backward(self.seed)


def _peak(library: str) -> int:
    """How far a step of the block raises a new process's resident memory, in bytes."""

    def kibibytes(field: str) -> int:
        with open("/proc/self/status", encoding="ascii") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    side = ours() if library == "ours" else pytorch()
    Step(side, Case(_block, partial(_block_inputs, 2, 16), 1))()  # loads the code and BLAS
    step = Step(side, CASES[BLOCK])
    with open("/proc/self/clear_refs", "w", encoding="ascii") as peak:
        peak.write("5")
    before = kibibytes("VmRSS")
    step()
    return (kibibytes("VmHWM") - before) * 1024


def _peak_in_new_process(library: str) -> float:
    # With this, glibc gives every large buffer back at once, so that the peak is of live memory.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", __name__, library]
    return float(subprocess.check_output(command, env=environment))


def run(effort: Effort) -> Iterator[Row]:
    for work, case in CASES.items():
        step = Step(ours(), case)
        step()
        if peers.torch() is None:
            continue
        theirs = Step(pytorch(), case)
        theirs()
        for mine, other in zip(step.leaves, theirs.leaves, strict=True):
            found, expected = mine.grad.numpy(), other.grad.numpy()
            tolerance = np.finfo(found.dtype).eps ** 0.5
            np.testing.assert_allclose(found, expected, tolerance, tolerance)
        sides = {"ours": step, "PyTorch": theirs}
        rounds = {name: statement("step()", effort, step=side) for name, side in sides.items()}
        yield from compare(work, rounds, effort, PyTorch=case.target)
    if peers.torch() is not None and sys.platform == "linux":
        mine, others = ([_peak_in_new_process(name)] for name in ("ours", "pytorch"))
        yield Row("Peak memory of the block, 32 x 16 tokens", "PyTorch", mine, others, "B", 1)


if __name__ == "__main__":
    print(_peak(sys.argv[1]))
