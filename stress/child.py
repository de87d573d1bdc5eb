"""Runs one scenario in this process, and prints the outcome as a line of JSON."""

import faulthandler
import gc
import json
import sys
import threading
import time
from typing import Any

import pyobjpreserve as po

from .scenario import Run, Unavailable, all_scenarios


def settled_count() -> int:
    po.drain(60)
    gc.collect()
    return po.live_count()


def resident_mib() -> float:
    try:
        with open("/proc/self/status", encoding="ascii") as status:
            return next(int(line.split()[1]) for line in status if line[:6] == "VmRSS:") / 1024
    except OSError:
        return 0.0


def main(
    name: str, threads: int, iterations: int, seed: int, seconds: float, timeout: float
) -> dict[str, Any]:
    faulthandler.enable()
    function = all_scenarios()[name]
    stray: list[str] = []
    sys.unraisablehook = lambda event: stray.append(f"{event.err_msg}: {event.exc_value!r}")
    threading.excepthook = lambda event: stray.append(repr(event.exc_value))
    before = settled_count()
    deadline = time.monotonic() + seconds
    memory: list[float] = []
    while not memory or time.monotonic() < deadline:
        faulthandler.dump_traceback_later(timeout, exit=True)
        print(f"seed {seed + len(memory)}", flush=True)
        try:
            function(Run(threads, iterations, seed + len(memory)))
        except Unavailable as reason:
            return {"skipped": str(reason)}
        leaked = settled_count() - before
        assert not stray, f"exceptions that nothing caught: {stray[:5]}"
        memory.append(resident_mib())
        if leaked:
            break
    # The first half of a long run lets the allocators reach their working size.
    growth = memory[-1] - max(memory[: len(memory) // 2 + 1])
    return {"passes": len(memory), "leaked": leaked, "growth": growth}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))), flush=True)
