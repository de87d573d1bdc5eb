"""Shuffled batches, which C threads prepare while Python trains."""

from typing import Self

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

from . import _loader

__all__ = ["Loader"]


class Loader(po.Object, native="loader.Loader"):
    """One pass over a float32 matrix and its int64 labels, in an order that depends only on seed.

    Threads may share a loader: each batch goes to one of them. It holds the data itself, so the
    two tensors may be dropped or released.
    """

    def __init__(
        self,
        features: pt.Tensor,
        labels: pt.Tensor,
        batch_size: int,
        *,
        seed: int = 0,
        threads: int = 2,
    ) -> None:
        _loader.start(self, features, labels, batch_size, seed, threads)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[pt.Tensor, pt.Tensor]:
        return _loader.next_batch(self)
