"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._creation import to_tensor
from ._engine import grad
from ._graph._modes import enable_grad
from ._nests import Branch, flatten, rebuild, tensors_in
from ._ops import _random
from ._tensor import Tensor


def gradcheck(
    fn: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-5,
    raise_exception: bool = True,
) -> bool:
    """Compare every derivative of ``fn(*inputs)`` with a central difference, in float64.

    It works on copies of the inputs, and checks those that need a gradient, in lists and tuples
    too. A mismatch raises ``RuntimeError``, or gives False if ``raise_exception`` is off.
    """
    args = [
        flatten(arg, "an input") for arg in ([inputs] if isinstance(inputs, Tensor) else inputs)
    ]
    points = {
        (i, j): tensor.numpy().astype(np.float64)
        for i, (_, tensors) in enumerate(args)
        for j, tensor in enumerate(tensors)
        if tensor.requires_grad
    }
    if not points:
        raise ValueError("gradcheck() needs an input whose stop_gradient is False")
    draws = _random.position()

    @enable_grad()
    def evaluate() -> tuple[list[Tensor], list[Tensor]]:
        leaves = {i: to_tensor(point, stop_gradient=False) for i, point in points.items()}
        given = [
            rebuild(nest, [leaves.get((i, j), tensor) for j, tensor in enumerate(tensors)])
            for i, (nest, tensors) in enumerate(args)
        ]
        result, _ = _random.drawing_from(draws, fn, *given)
        return list(leaves.values()), [t for t in tensors_in(result) if t.dtype.kind == "f"]

    leaves, outputs = evaluate()
    checked = [k for k, output in enumerate(outputs) if output.requires_grad] or range(len(outputs))
    if not checked:
        raise ValueError("gradcheck() needs a function that returns a floating-point tensor")

    def values() -> NDArray[Any]:
        results = evaluate()[1]
        return np.concatenate([results[k].numpy().ravel() for k in checked], dtype=np.float64)

    rows = [(k, at) for k in checked for at in np.ndindex(outputs[k].shape)]
    analytic = [_derivatives(outputs[k], at, leaves) for k, at in rows]
    if rows and not any(found is not None for row in analytic for found in row):
        problem = "no gradient reaches the inputs; the function must use the arguments it is given"
        return _reject(problem, raise_exception)
    noise = 4 * np.finfo(np.float64).eps * np.abs(values()) / eps

    for slot, ((i, j), point) in enumerate(points.items()):
        name = f"item {j} of input {i}" if isinstance(args[i][0], Branch) else f"input {i}"
        for at in np.ndindex(point.shape):
            centre = point[at]
            point[at] = above = centre + eps
            high = values()
            point[at] = below = centre - eps
            numeric = (high - values()) / (above - below)
            point[at] = centre
            found = np.array([0.0 if row[slot] is None else row[slot][at] for row in analytic])
            wrong = ~(np.abs(found - numeric) <= atol + noise + rtol * np.abs(numeric))
            if wrong.any():
                row = int(wrong.argmax())
                return _reject(
                    f"the derivative of output {rows[row][0]} at {rows[row][1]} by {name} at "
                    f"{at} is {found[row]:.9g}, but finite differences give {numeric[row]:.9g}",
                    raise_exception,
                )
    return True


def _derivatives(output: Tensor, at: tuple[int, ...], leaves: list[Tensor]) -> list[Any]:
    seed = np.zeros(output.shape)
    seed[at] = 1
    grads = grad(output, leaves, seed, retain_graph=True, allow_unused=True)
    return [None if found is None else found.numpy() for found in grads]


def _reject(problem: str, raise_exception: bool) -> bool:
    if raise_exception:
        raise RuntimeError(f"gradcheck failed: {problem}")
    return False
