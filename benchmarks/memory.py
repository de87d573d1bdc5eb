"""The memory and time that a graph takes, and what recompute and offload save."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np

import pyobjpreserve.tensor as pt
from stress.child import resident_mib

from . import peers, workloads
from .measure import Effort, Row

LAYERS, SEGMENT, WIDTH, BUDGET_LAYERS = 32, 4, 128, 8  # in full: 16 MiB a layer


def _grow_chain(library: str, nodes: int) -> dict[str, float]:
    """For each node: the growth in resident memory, and the time to record, run and free it."""
    side = getattr(workloads, library)()
    x = y = side.make(np.ones(1, np.float32), True)
    (x * x).backward()
    x.grad = None
    before, start = resident_mib(), time.perf_counter()
    for _ in range(nodes):
        y = y * x
    grown = resident_mib() - before
    y.backward()
    del y
    seconds = time.perf_counter() - start
    assert x.grad.item() == nodes + 1
    return {"bytes": grown * 2**20 / nodes, "seconds": seconds / nodes}


def _in_new_processes(runs: int, *cases: tuple[str, int]) -> list[dict[str, list[float]]]:
    figures: list[dict[str, list[float]]] = [{"bytes": [], "seconds": []} for _ in cases]
    for _ in range(runs):
        for figure, case in zip(figures, cases, strict=True):
            command = [sys.executable, "-m", __name__, json.dumps(case)]
            for key, value in json.loads(subprocess.check_output(command)).items():
                figure[key].append(value)
    return figures


def _peak(mode: str, batch: int, directory: str) -> tuple[float, Any]:
    """The most that NumPy and Python hold at once in a training step, and the first gradient."""
    pt.seed(0)
    x = pt.randn([batch, WIDTH])
    weights = [
        pt.to_tensor(pt.randn([WIDTH, WIDTH]) / WIDTH**0.5, None, False) for _ in range(LAYERS)
    ]

    def segment(h: pt.Tensor, start: int) -> pt.Tensor:
        for weight in weights[start : start + SEGMENT]:
            h = pt.tanh(h @ weight)
        return h

    offload = pt.offload_saved(directory, BUDGET_LAYERS * x.storage().nbytes)
    tracemalloc.start()
    with offload if mode == "offload" else contextlib.nullcontext():
        h = x
        for start in range(0, LAYERS, SEGMENT):
            h = pt.recompute(segment, h, start) if mode == "recompute" else segment(h, start)
        h = h.sum()
    h.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weights[0].grad is not None
    return peak, weights[0].grad.numpy()


def run(effort: Effort) -> Iterator[Row]:
    few, many = effort.size(100_000), effort.size(1_000_000)
    cases = [("ours", few), ("ours", many)] + [("pytorch", few)] * bool(peers.torch())
    small, large, *peer = _in_new_processes(max(effort.rounds // 12, 1), *cases)
    for figure in peer:
        work = "Memory for each y = y * x, one float"
        yield Row(work, "PyTorch", small["bytes"], figure["bytes"], "B", at_most=0.6)
    for key, what, unit in [("bytes", "Memory", "B"), ("seconds", "Time", "s")]:
        yield Row(
            f"{what} for each of {many:,} nodes", f"{few:,} nodes", large[key], small[key], unit
        )

    batch = effort.size(32768)
    with tempfile.TemporaryDirectory() as directory:
        runs = [_peak(mode, batch, directory) for mode in ("plain", "recompute", "offload")]
    for _, gradient in runs:
        np.testing.assert_array_equal(gradient, runs[0][1])
    plain, recomputed, offloaded = ([peak] for peak, _ in runs)
    allowed = [float((BUDGET_LAYERS + 2) * batch * WIDTH * 4)]
    work = f"Peak memory, {LAYERS} layers, "
    yield Row(work + "recompute", "plain", recomputed, plain, "B", at_most=0.4)
    yield Row(work + "offload", "budget+2 layers", offloaded, allowed, "B", at_most=1)


if __name__ == "__main__":
    print(json.dumps(_grow_chain(*json.loads(sys.argv[1]))))
