"""The array kernel for products that sum over labelled axes: matmul, its gradients and einsum.

Each axis of the two operands and of the result has a label, as in einsum. A label occurs in at
least two of the three, and at most once in each; None marks an axis of size 1 that has no partner.
The gradient of such a product is another, with the three in different roles.

All the axes that only one operand shares with the result merge into the rows or the columns of one
matrix product, and all those that are summed over into its inner axis. So a weight that a whole
batch uses gets one gradient, and not one for each member of the batch.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._native import keep_freed_memory
from ._kernels import BLOCK, Array, Ints, widened
from ._plans import Labels, product_shape

type Spec = tuple[Labels, Labels, Labels]  # x, y and the result


class _Recipe(NamedTuple):
    """Orders of axes, and how many of them each role has."""

    swapped: bool  # y gives the rows
    left: Ints  # batch, rows, inner, the rest
    right: Ints  # batch, inner, columns, the rest
    result: Ints  # batch, rows, columns, the rest
    batch: int
    rows: int
    inner: int
    columns: int


def _order(labels: Labels, wanted: list[int | None]) -> Ints:
    return (*map(labels.index, wanted), *(i for i, label in enumerate(labels) if label is None))


@functools.lru_cache(256)
def _recipe(spec: Spec) -> _Recipe:
    x, y, result = spec
    kept = [label for label in result if label is not None]
    unshared = [label for label in kept if (label in x) != (label in y)]
    swapped = bool(unshared) and unshared[0] in y  # so that the result needs no transposing
    left, right = (y, x) if swapped else (x, y)
    batch: list[int | None] = [label for label in kept if label not in unshared]
    rows: list[int | None] = [label for label in unshared if label in left]
    columns: list[int | None] = [label for label in unshared if label in right]
    inner: list[int | None] = [label for label in left if label is not None and label not in kept]
    return _Recipe(
        swapped,
        _order(left, batch + rows + inner),
        _order(right, batch + inner + columns),
        _order(result, batch + rows + columns),
        *map(len, (batch, rows, inner, columns)),
    )


def _matrices(x: Array, batch: int, rows: int) -> Array:
    shape = x.shape
    merged = math.prod(shape[batch : batch + rows]), math.prod(shape[batch + rows :])
    return x.reshape(shape[:batch] + merged)


def contract(x: Array, y: Array, spec: Spec) -> Array:
    recipe, dtype = _recipe(spec), np.result_type(x, y)
    wide = widened(dtype)  # BLAS has no float16
    result = np.empty(product_shape(x.shape, y.shape, spec), wide)
    if result.size >= BLOCK:
        keep_freed_memory()
    left, right = (y, x) if recipe.swapped else (x, y)
    left = left.astype(wide, copy=False).transpose(recipe.left)
    right = right.astype(wide, copy=False).transpose(recipe.right)
    left = _matrices(left, recipe.batch, recipe.rows)
    right = _matrices(right, recipe.batch, recipe.inner)
    target = result.transpose(recipe.result)
    if target.flags.c_contiguous:
        np.matmul(left, right, _matrices(target, recipe.batch, recipe.rows))
    else:
        target[...] = np.matmul(left, right).reshape(target.shape)
    return result.astype(dtype, copy=False)
