"""Large heaps against plain Python objects in the same shape, each in a new process."""

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyobjpreserve as po

from .measure import Effort, Row, interleave, statement


class Ours(po.Object):
    child = po.Field()

    def method(self) -> None:
        pass


class Plain:
    child: Any

    def method(self) -> None:
        pass


def _build(side: str, objects: int) -> dict[str, float]:
    """Make parents that each have a child, and then collect."""
    cls: Any = {"ours": Ours, "plain": Plain}[side]
    moments: list[float] = []

    def note(wanted: str, phase: str, _: object) -> None:
        if phase == wanted:
            moments.append(time.perf_counter())

    gc.callbacks[:] = [partial(note, "start"), *gc.callbacks, partial(note, "stop")]
    heap = []
    for _ in range(objects // 2):
        parent = cls()
        parent.child = cls()
        heap.append(parent)
    automatic = sum(moments[1::2]) - sum(moments[::2])
    moments.clear()
    for _ in range(5):
        gc.collect()
    full = statistics.median(b - a for a, b in zip(moments[::2], moments[1::2], strict=True))
    # getrusage() would give the peak of the parent process, if that is higher.
    status = Path("/proc/self/status").read_text(encoding="ascii")
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return {"full": full, "automatic": automatic, "peak": peak}


def run(effort: Effort) -> Iterator[Row]:
    for objects in map(effort.size, (100_000, 1_000_000)):
        figures: dict[str, list[dict[str, float]]] = {"ours": [], "plain": []}
        for _ in range(max(effort.rounds // 8, 1)):
            for side, found in figures.items():
                command = [sys.executable, "-m", __name__, side, str(objects)]
                found.append(json.loads(subprocess.check_output(command)))
        for key, work, unit, limit in [
            ("full", "gc.collect()", "s", 3.0),
            ("automatic", "Automatic collections", "s", 1.5),
            ("peak", "Peak memory", "B", 2.6),
        ]:
            ours, plain = ([each[key] for each in found] for found in figures.values())
            yield Row(f"{work}, {objects:,} objects", "plain", ours, plain, unit, at_most=limit)

    for work, code, is_global, at_most in [
        ("Read an attribute", "obj.note", False, 1.3),
        ("The same through a global", "obj.note", True, None),
        ("Call a method", "obj.method()", False, 1.3),
    ]:
        sides = {}
        for side, cls in {"ours": Ours, "plain": Plain}.items():
            obj: Any = cls()
            obj.note = 1
            sides[side] = statement("\n".join([code] * 10), effort, is_global, obj=obj)
        times = interleave(sides, effort.rounds)
        yield Row(f"{work}, ten times", "plain", times["ours"], times["plain"], at_most=at_most)


if __name__ == "__main__":
    print(json.dumps(_build(sys.argv[1], int(sys.argv[2]))))
