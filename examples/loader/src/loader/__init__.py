"""Shuffled batches, which C threads prepare while Python trains."""

from typing import Self

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

from . import _loader as _loader  # defines the native type, with _start and __next__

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
        self._start(features, labels, batch_size, seed, threads)

    def __iter__(self) -> Self:
        return self
