"""Telling growth without bound from warming up, or from a cache that fills.

Gauges are read after 1, 2, 4, 8... rounds. A leak keeps its rate each time that the count doubles.
"""

import contextlib
import dataclasses
import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ._steps import Found

_SURE_ROUNDS = 2**15  # a cache with more entries than this looks like a leak
_FEWEST_ROUNDS = 2**12  # what will do for that when time has run out
_FIRST_LOOK = 2**7
_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Gauge:
    unit: str
    read: Callable[[], int]
    least_rate: float  # for each round
    plenty: int  # growth that needs no more rounds


def resident_bytes() -> int:
    if sys.platform == "linux":
        return _statm(1)
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _statm(column: int) -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[column]) * os.sysconf("SC_PAGE_SIZE")


def _malloc_gauge() -> Gauge:
    import ctypes

    class Totals(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    totals = ctypes.CDLL(None).mallinfo2
    totals.restype = Totals

    def in_use() -> int:
        counts = totals().counts
        return int(counts[4] + counts[7])  # hblkhd and uordblks

    return Gauge("bytes from malloc", in_use, 4, 256 * _MIB)


def _gauges() -> list[Gauge]:
    gauges = []
    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    if os.path.isdir(folder):
        gauges.append(Gauge("file descriptors", lambda: len(os.listdir(folder)), 1 / 32, 100))
    if sys.platform == "linux":
        gauges.append(Gauge("threads", lambda: len(os.listdir("/proc/self/task")), 1 / 32, 100))
        with contextlib.suppress(ImportError, AttributeError):  # it takes glibc 2.33
            gauges.append(_malloc_gauge())
    gauges.append(Gauge("blocks of Python's memory", sys.getallocatedblocks, 1 / 4, 2**21))
    gauges.append(Gauge("bytes of resident memory", resident_bytes, 256, 256 * _MIB))
    if sys.platform == "linux":
        gauges.append(Gauge("bytes of address space", lambda: _statm(0), 2048, 2**36))
    return gauges


def look_for_growth(do_round: Callable[[], None], seconds: float, grace: float) -> str:
    """Raise ``Found`` for a leak. Return a description of growth that is too slow to judge, or "".

    While something grows, this goes on past ``seconds``, for up to ``grace`` seconds of CPU time.
    """
    history: dict[Gauge, list[int]] = {gauge: [] for gauge in _gauges()}
    began, began_cpu = time.monotonic(), time.process_time()
    rounds = 0
    while True:
        window = max(rounds, 1)
        for _ in range(window):
            do_round()
        rounds += window
        gc.collect()
        for gauge, readings in history.items():
            readings.append(gauge.read())
        elapsed = time.monotonic() - began
        # The next window costs as much as all before it. Rounds that sleep must end too.
        out_of_time = time.process_time() - began_cpu > grace / 2 or elapsed > 2 * grace
        doubt, rising = "", False
        for gauge, readings in history.items():
            rates = _last_rates(readings, rounds)
            rising = rising or (bool(rates) and rates[0] >= gauge.least_rate)
            if len(rates) == 3 and min(rates) >= gauge.least_rate and rates[0] >= max(rates) / 2:
                grown = readings[-1] - readings[0]
                text = f"{grown:,} more {gauge.unit} after {rounds:,} rounds"
                text += f", lately {rates[0]:,.1f} more in each"
                enough = _FEWEST_ROUNDS if out_of_time else _SURE_ROUNDS
                if rounds >= enough or grown >= gauge.plenty / (4 if out_of_time else 1):
                    raise Found("growth", text)
                doubt = doubt or text
        has_looked = elapsed > (seconds if rounds >= _FIRST_LOOK else max(seconds, grace)) / 2
        if out_of_time or (has_looked and not rising):
            return doubt


def _last_rates(readings: list[int], rounds: int) -> list[float]:
    """The growth for each round in up to three windows, the latest first."""
    windows = range(1, min(4, len(readings)))
    return [(readings[-i] - readings[-i - 1]) / (rounds >> i) for i in windows]
