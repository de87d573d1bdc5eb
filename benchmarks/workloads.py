"""The tensor workloads, written once for each library."""

from collections.abc import Callable
from typing import Any

import numpy as np

import pyobjpreserve.tensor as pt

from . import peers

_rng = np.random.default_rng(0)
X, W = _rng.uniform(0.8, 1.2, (2, 16)).astype(np.float32)
BATCH, *WEIGHTS = (_rng.standard_normal((4, 64, 64)) / 8).astype(np.float32)
CHAIN_LENGTH = 50


class Square(pt.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (x,) = ctx.saved_tensors
        return dy * 2 * x


class Library:
    """An autograd library, with its own leaves. Each workload returns what is to be compared."""

    def __init__(self, make: Callable[[Any, bool], Any], tanh: Any, layer: Any) -> None:
        self.make, self.tanh, self.layer = make, tanh, layer
        self.x, self.w, self.batch = make(X, True), make(W, True), make(BATCH, False)
        self.weights = [make(weight, True) for weight in WEIGHTS]
        self.ones = make(np.ones_like(X), False)

    def round_trip(self) -> list[Any]:
        x = self.x
        x.grad = None
        self.layer.apply(x).backward(self.ones)
        return [x.grad]

    def chain(self) -> list[Any]:
        y, w, tanh = self.x, self.w, self.tanh
        y.grad = w.grad = None
        for _ in range(CHAIN_LENGTH):
            y = tanh(y * w)
        y.sum().backward()
        return [self.x.grad, w.grad]

    def mlp(self) -> list[Any]:
        for weight in self.weights:
            weight.grad = None
        self.train_step()
        return [weight.grad for weight in self.weights]

    def train_step(self) -> None:
        h, tanh = self.batch, self.tanh
        for weight in self.weights:
            h = tanh(h @ weight)
        h.sum().backward()


def ours() -> Library:
    return Library(lambda data, grad: pt.to_tensor(data, stop_gradient=not grad), pt.tanh, Square)


def pytorch() -> Library | None:
    torch = peers.torch()
    if torch is None:
        return None
    methods = {
        name: staticmethod(_copy_of(getattr(Square, name))) for name in ("forward", "backward")
    }
    layer = type("Square", (torch.autograd.Function,), methods)
    return Library(lambda data, grad: torch.tensor(data, requires_grad=grad), torch.tanh, layer)


def _copy_of(function: Any) -> Any:
    """With code of its own, so that the interpreter specialises it for one library."""
    return type(function)(function.__code__.replace(), function.__globals__)


class ByHand:
    """The floor: the same arithmetic in NumPy, with no graph."""

    x, w = X, W

    def round_trip(self) -> list[Any]:
        _ = X * X
        return [np.ones_like(X) * 2 * X]

    def chain(self) -> list[Any]:
        ys = [X]
        for _ in range(CHAIN_LENGTH):
            ys.append(np.tanh(ys[-1] * W))
        ys[-1].sum()
        dy, dw = np.ones_like(X), np.zeros_like(W)
        for i in range(CHAIN_LENGTH, 0, -1):
            dz = dy * (1 - ys[i] * ys[i])
            dw += dz * ys[i - 1]
            dy = dz * W
        return [dy, dw]

    def mlp(self) -> list[Any]:
        hs = [BATCH]
        for weight in WEIGHTS:
            hs.append(np.tanh(hs[-1] @ weight))
        hs[-1].sum()
        dh, grads = np.ones_like(BATCH), []
        for i in range(len(WEIGHTS), 0, -1):
            dz = dh * (1 - hs[i] * hs[i])
            grads.append(hs[i - 1].T @ dz)
            if i > 1:
                dh = dz @ WEIGHTS[i - 1].T
        return grads[::-1]
