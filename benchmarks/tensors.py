"""Ops, layers and backward passes against PyTorch, and against NumPy by hand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import workloads
from .measure import Effort, Row, compare, statement

# What is timed, the same for NumPy by hand, and the target against PyTorch.
WORK = {
    "x * y, 16 floats, recorded": ("x * w", "x * w", 0.6),
    "Apply a layer that saves x, gives x * x": ("layer.apply(x)", "x * x", 0.6),
    "The same, with backward": ("side.round_trip()", "side.round_trip()", 0.3),
    "50 x tanh(y * w), with backward": ("side.chain()", "side.chain()", 0.5),
    "Three 64x64 tanh layers, with backward": ("side.mlp()", "side.mlp()", 0.6),
}


def _values(result: Any) -> Any:
    if isinstance(result, list):
        return np.array([_values(item) for item in result])
    return result if isinstance(result, np.ndarray) else result.detach().numpy()


def run(effort: Effort) -> Iterator[Row]:
    sides: dict[str, Any] = {"ours": workloads.ours(), "PyTorch": workloads.pytorch()}
    sides["NumPy"] = workloads.ByHand()
    for work, (code, by_hand, target) in WORK.items():
        rounds, results = {}, []
        for name, side in sides.items():
            if side is not None:
                names = {
                    "side": side,
                    "x": side.x,
                    "w": side.w,
                    "layer": getattr(side, "layer", None),
                }
                source = by_hand if name == "NumPy" else code
                results.append(_values(eval(source, names.copy())))
                np.testing.assert_allclose(results[-1], results[0], rtol=1e-3, atol=1e-5)
                rounds[name] = statement(source, effort, **names)
        yield from compare(work, rounds, effort, PyTorch=target)
