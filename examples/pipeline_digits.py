"""Train the digits network as a two-stage pipeline, and check it against one plain process.

    python examples/pipeline_digits.py                  # the stages are threads
    mpiexec -n 2 python examples/pipeline_digits.py     # the stages are processes

The data is the copy that scikit-learn ships of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

type Arrays = list[NDArray[Any]]
type Data = tuple[NDArray[np.float32], NDArray[np.int64]]

BATCH, MICRO_BATCHES, LEARNING_RATE, SIZES = 64, 4, 0.3, (64, 96, 48, 10)


class Dense(pt.PyLayer):
    """``tanh(x @ w + b)``. The pipeline releases a stage's output; backward gets it back."""

    @staticmethod
    def forward(ctx: Any, x: pt.Tensor, w: pt.Tensor, b: pt.Tensor) -> pt.Tensor:
        y = pt.tanh(x @ w + b)
        ctx.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor, pt.Tensor]:
        x, w, y = ctx.saved_tensor()
        dz = dy * (1 - y * y)
        return dz @ w.T, x.T @ dz, dz.sum(axis=0)


class Network:
    def __init__(self) -> None:
        pt.seed(0)
        self.parameters: list[pt.Tensor] = []
        for fan_in, fan_out in itertools.pairwise(SIZES):
            self.parameters += [pt.randn([fan_in, fan_out]) / fan_in**0.5, pt.zeros([fan_out])]
        for p in self.parameters:
            p.stop_gradient = False

    def front(self, images: pt.Tensor) -> Any:
        return Dense.apply(images, *self.parameters[:2])

    def back(self, hidden: pt.Tensor) -> Any:
        w, b = self.parameters[4:]
        return Dense.apply(hidden, *self.parameters[2:4]) @ w + b

    def update(self) -> None:
        with pt.no_grad():
            for p in self.parameters:
                if p.grad is not None:  # on a rank, only its own stage's
                    p.subtract_(LEARNING_RATE * p.grad)
                    p.clear_grad()


def train(
    network: Network, step: Callable[[Arrays, Arrays], float], data: Data, epochs: int
) -> float:
    """Returns the mean loss of the last epoch."""
    rng = np.random.default_rng(0)
    count = len(data[1]) // BATCH
    losses = []
    for _ in range(epochs):
        for batch in rng.permutation(len(data[1]))[: count * BATCH].reshape(
            count, MICRO_BATCHES, -1
        ):
            losses.append(step(list(data[0][batch]), list(data[1][batch])))
            network.update()
    return sum(losses[-count:]) / count


def as_a_pipeline(data: Data, held_out: Data, epochs: int) -> tuple[float, float | None]:
    network = Network()
    pipeline = dist.Pipeline([network.front, network.back], pt.cross_entropy)
    loss = train(network, pipeline.forward_backward, data, epochs)
    logits = pipeline.forward([held_out[0]])
    return loss, None if logits is None else np.mean(logits[0].argmax(1).numpy() == held_out[1])


def in_one_process(data: Data, epochs: int) -> float:
    network = Network()

    def step(images: Arrays, labels: Arrays) -> float:
        logits = network.back(network.front(pt.to_tensor(np.concatenate(images))))
        loss = pt.cross_entropy(logits, np.concatenate(labels))
        loss.backward()
        return float(loss)

    return train(network, step, data, epochs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=25)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    cut = len(labels) // 5
    data, held_out = (images[cut:], labels[cut:]), (images[:cut], labels[:cut])

    loss, accuracy = dist.launch(lambda: as_a_pipeline(data, held_out, epochs), 2)[-1]
    if dist.get_rank():  # under mpiexec, one process reports
        return 0
    expected = in_one_process(data, epochs)
    print("Two stages on", "MPI processes" if dist.get_world_size() > 1 else "threads")
    print(f"loss in the last epoch   {loss:.8f}")
    print(f"with no pipeline         {expected:.8f}")
    print(f"held-out accuracy        {accuracy:.1%}")
    return 0 if math.isclose(loss, expected, rel_tol=1e-4) else 1


if __name__ == "__main__":
    sys.exit(main())
