"""Train a linear classifier on batches that C threads prepare."""

import numpy as np
from loader import Loader

import pyobjpreserve.tensor as pt


def train(epochs: int = 5) -> float:
    """Return the accuracy on held-out points, which lie around three centres."""
    random = np.random.default_rng(0)
    classes = random.integers(0, 3, 1200)
    points = (2 * random.normal(size=(3, 8))[classes] + random.normal(size=(1200, 8))).astype("f4")
    features, labels = pt.to_tensor(points[:1000]), pt.to_tensor(classes[:1000])
    weights = pt.to_tensor(np.zeros((8, 3), "f4"), stop_gradient=False)
    for epoch in range(epochs):
        for x, y in Loader(features, labels, batch_size=64, seed=epoch):
            pt.cross_entropy(x @ weights, y).backward()
            with pt.no_grad():
                weights.subtract_(0.1 * weights.grad)
            weights.clear_grad()
    return float(np.mean((points[1000:] @ weights.numpy()).argmax(axis=1) == classes[1000:]))


if __name__ == "__main__":
    print(f"accuracy {train():.3f}")
