"""Checking a whole tensor's guards, against Paddle's or against a check written by hand."""

import subprocess
from collections.abc import Iterator
from typing import Any

import numpy as np

import pyobjpreserve.tensor as pt
from pyobjpreserve.guards import guard_for

from . import peers
from .measure import Effort, Row, compare, statement

# Paddle needs another interpreter. This runs one round there for each line that it reads.
_PADDLE = """
import sys, timeit
import paddle
from paddle.base import core

x = paddle.ones([8, 16], "float32")
guard = core.GuardGroup([
    core.DtypeMatchGuard(x.dtype),
    core.ShapeMatchGuard(x.shape, 1),
    core.AttributeMatchGuard(x, "stop_gradient"),
])
assert guard.check(x) and not guard.check(x[:4])
setup = "import gc; gc.enable(); check, x = pair"
timer = timeit.Timer("check(x)", setup, globals={"pair": (guard.check, x)})
count = max(int(float(sys.argv[1]) * 2000 / min(timer.repeat(3, 2000))), 1)
print("ready", flush=True)
for line in sys.stdin:
    print(timer.timeit(count) / count, flush=True)
"""


def run(effort: Effort) -> Iterator[Row]:
    x = pt.to_tensor(np.ones((8, 16), "float32"))
    guard, dtype = guard_for(x), x.dtype

    def by_hand(t: Any) -> bool:
        return (
            isinstance(t, pt.Tensor)
            and t.dtype == dtype
            and t.shape == (8, 16)
            and t.stop_gradient
            and not t.is_dist()
        )

    assert guard.check(x) and by_hand(x)
    work = "Check a tensor's guards"
    ours = statement("check(x)", effort, check=guard.check, x=x)
    python = peers.paddle_python()
    if python is None:
        theirs = statement("check(x)", effort, check=by_hand, x=x)
        yield from compare(work, {"ours": ours, "Python": theirs}, effort)
        return

    command = [python, "-W", "ignore", "-c", _PADDLE, str(effort.seconds)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def paddle() -> float:
            assert child.stdout
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        if not child.stdout or "ready\n" not in child.stdout:
            raise RuntimeError(f"Paddle did not start under {python}")
        rows = compare(work, {"ours": ours, "Paddle": paddle}, effort, Paddle=1)
    yield from rows
