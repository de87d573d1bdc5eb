"""``matmul`` and ``einsum``: turning their arguments into labelled products."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._convert import as_operands, as_tensor
from .._native import TensorBase, constant
from . import _rules as rules
from ._kernels import LARGE, Ints
from ._plans import Labels
from ._products import Spec
from ._table import BY_UFUNC, public, public_function

if TYPE_CHECKING:
    from .._tensor import Tensor

_HALF = constant(np.dtype(np.float16))
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@public
def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """``x @ y``, after swapping the last two axes of either if asked."""
    if not (isinstance(x, TensorBase) and isinstance(y, TensorBase)):
        x, y = map(as_tensor, as_operands(x, y))
    a: Tensor = x
    b: Tensor = y
    if transpose_x and a.ndim > 1:
        a = rules.SWAP_LAST(a)
    if transpose_y and b.ndim > 1:
        b = rules.SWAP_LAST(b)
    if a.ndim > 1 and b.ndim > 1:
        return _product(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul needs at least one axis on each side, not {a.shape} @ {b.shape}")
    product = _product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


BY_UFUNC[np.matmul] = matmul


def _is_transposed(x: Tensor) -> bool:
    """Whether this is like ``w.T``, whose gradient should come out in the memory order of ``w``."""
    if x.ndim != 2 or x._layout is not None:
        return False
    array = x._peek_array()
    return array.size > LARGE and array.flags.fnc


def _product(x: Tensor, y: Tensor) -> Tensor:
    flip_x, flip_y = _is_transposed(x), _is_transposed(y)
    is_plain = not (flip_x or flip_y or x.dtype is _HALF or y.dtype is _HALF)
    if is_plain and (x.ndim == 2 == y.ndim or x.shape[:-2] == y.shape[:-2]):
        return rules.MATMUL(x, y)
    spec = _matmul_spec(x.shape, y.shape)
    if spec is None:
        return rules.MATMUL(x, y)  # for NumPy's error
    left, right, result = spec
    if flip_x:
        x, left = rules.SWAP_LAST(x), left[::-1]
    if flip_y:
        y, right = rules.SWAP_LAST(y), right[::-1]
    return rules.CONTRACT(x, y, (left, right, result))


@functools.lru_cache(256)
def _matmul_spec(x: Ints, y: Ints) -> Spec | None:
    try:
        batch = np.broadcast_shapes(x[:-2], y[:-2])
    except ValueError:
        return None
    row, column, inner = range(len(batch), len(batch) + 3)

    def leading(shape: Ints) -> Labels:
        sizes = enumerate(shape[:-2], len(batch) + 2 - len(shape))
        return tuple(axis if size == batch[axis] else None for axis, size in sizes)

    spec = (*leading(x), row, inner), (*leading(y), inner, column), tuple(range(inner))
    return spec if x[-1] == y[-2] else None


class _Term(NamedTuple):
    tensor: Tensor
    labels: Ints  # a letter's code point; those of an ellipsis count back from -1


@public_function
def einsum(equation: str, *operands: Any) -> Tensor:
    """Products and sums in Einstein's notation, such as ``"bij,bjk->bik"``, as in NumPy."""
    if not isinstance(equation, str):
        raise TypeError(f"einsum() needs an equation first, not {type(equation).__name__}")
    tensors = [as_tensor(operand) for operand in operands]
    inputs, output = _parse(equation, [tensor.ndim for tensor in tensors])
    terms = [_diagonals(_Term(*term)) for term in zip(tensors, inputs, strict=True)]
    sizes = _sizes(equation, terms)
    dtype = np.result_type(*(tensor.dtype for tensor in tensors))
    terms = [_without_broadcast(term, sizes) for term in terms]
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))
    terms = [_summed(term, uses, dtype) for term in terms]

    def outcome(pair: tuple[int, int]) -> Ints:
        own = Counter(terms[pair[0]].labels + terms[pair[1]].labels)
        return tuple(label for label in own if uses[label] > own[label])

    while len(terms) > 1:  # the neighbours with the smallest product go first
        pairs = itertools.pairwise(range(len(terms)))
        i, j = min(pairs, key=lambda pair: math.prod(sizes[label] for label in outcome(pair)))
        labels = outcome((i, j)) if len(terms) > 2 else output
        x, y = terms[i], terms[j]
        product = rules.CONTRACT(x.tensor, y.tensor, (x.labels, y.labels, labels))
        uses.subtract(x.labels + y.labels)
        uses.update(labels)
        terms[i : j + 1] = [_Term(product, labels)]
    result, labels = terms[0]
    if labels == output and result is not tensors[0]:
        return result
    return rules.TRANSPOSE(result, tuple(map(labels.index, output)))


def _parse(equation: str, ndims: list[int]) -> tuple[list[Ints], Ints]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(map(_TERM.fullmatch, [*texts, right])):
        raise ValueError(f"each term of {equation!r} must be letters, with at most one '...'")
    if len(texts) != len(ndims):
        raise ValueError(f"{equation!r} has {len(texts)} operand(s), but {len(ndims)} were given")

    def labels(text: str, unnamed: int) -> Ints:
        before, _, after = text.partition("...")
        return (*map(ord, before), *range(-unnamed, 0), *map(ord, after))

    extra = [ndim - len(text.replace("...", "")) for text, ndim in zip(texts, ndims, strict=True)]
    for text, ndim, unnamed in zip(texts, ndims, extra, strict=True):
        if unnamed < 0 or (unnamed and "..." not in text):
            raise ValueError(f"{text!r} in {equation!r} does not fit an operand with {ndim} axes")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    for letter in filter(str.isalpha, right):
        if right.count(letter) > 1 or letter not in left:
            raise ValueError(
                f"{letter!r} must occur once in the result of {equation!r}, and in an operand"
            )
    return list(map(labels, texts, extra)), labels(right, max(extra) if "..." in right else 0)


def _name(label: int) -> str:
    return repr(chr(label)) if label >= 0 else "'...'"


def _diagonals(term: _Term) -> _Term:
    tensor, labels = term
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        same = [axis for axis, own in enumerate(labels) if own == label]
        rest = [axis for axis, own in enumerate(labels) if own != label]
        if len(sizes := {tensor.shape[axis] for axis in same}) > 1:
            raise ValueError(f"a diagonal {_name(label)} needs equal sizes, not {sorted(sizes)}")
        tensor = rules.TRANSPOSE(tensor, (*same, *rest))[(np.arange(sizes.pop()),) * len(same)]
        labels = (label, *(labels[axis] for axis in rest))
    return _Term(tensor, labels)


def _sizes(equation: str, terms: list[_Term]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(
                    f"{_name(label)} in {equation!r} has size {sizes[label]} in one operand, and "
                    f"{size} in another"
                )
    return sizes


def _without_broadcast(term: _Term, sizes: dict[int, int]) -> _Term:
    tensor, labels = term
    kept = tuple(own for own, size in zip(labels, tensor.shape, strict=True) if size == sizes[own])
    if kept == labels:
        return term
    return _Term(rules.RESHAPE(tensor, tuple(sizes[label] for label in kept), tensor.shape), kept)


def _summed(term: _Term, uses: Counter[int], dtype: np.dtype[Any]) -> _Term:
    """In the result's dtype, and without the labels that nothing else has."""
    tensor, labels = term
    if tensor.dtype != dtype:
        tensor = rules.CAST(tensor, dtype)
    if axes := tuple(axis for axis, label in enumerate(labels) if uses[label] == 1):
        tensor = rules.SUM(tensor, axes, False, tensor.shape)
        tensor = tensor if tensor.dtype == dtype else rules.CAST(tensor, dtype)
    return _Term(tensor, tuple(label for label in labels if uses[label] > 1))
