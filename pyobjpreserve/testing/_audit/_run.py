"""What the caller and a child both know: the order for one run, its answer, and its heartbeat."""

import dataclasses
import mmap
import os
import sys
from pathlib import Path
from typing import Literal

IN_CHILD = "PYOBJPRESERVE_AUDIT_CHILD"
POISON = 0xDD  # what CPython's debug allocator writes over freed memory; malloc is told the same

type Mode = Literal["probe", "plain", "race", "growth", "exit"]
type Fault = Literal["crash", "hang", "freed memory", "growth"]


@dataclasses.dataclass
class Order:
    source: str
    mode: Mode
    seconds: float
    most_rounds: int | None
    grace: float  # the CPU seconds that may go into telling a leak from a cache


@dataclasses.dataclass
class Answer:
    fault: Fault | None = None
    detail: str = ""
    stacks: str = ""
    error: str = ""  # why the audit itself cannot go on
    doubt: str = ""  # growth that was too slow to judge
    rounds: int = 0
    longest_round: float = 0.0
    always_raised: str = ""
    gil: str = ""  # what turned it back on
    closers: list[str] = dataclasses.field(default_factory=list)
    modules: list[str] = dataclasses.field(default_factory=list)


BEAT, ROUNDS, PID = range(3)
PULSE_SIZE = 24


def map_pulse(path: Path | None) -> memoryview:
    """Three shared numbers, which outlast a crash: a heartbeat, the round, and whom to watch."""
    if path is None:
        return memoryview(bytearray(PULSE_SIZE)).cast("q")
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), PULSE_SIZE)).cast("q")


def poisons_malloc() -> bool:
    """Whether the C library heeds ``poisoning()``. Python's own allocator always does."""
    return sys.platform == "darwin" or "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ())


def poisoning() -> dict[str, str]:
    """The environment in which freed memory is overwritten at once."""
    # glibc's per-thread cache skips the overwriting, and its fast bins skip most of the checks.
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0"]
    if inherited := os.environ.get("GLIBC_TUNABLES"):
        tunables.insert(0, inherited)
    return {
        IN_CHILD: "1",
        "PYTHONMALLOC": "debug",
        "MALLOC_PERTURB_": str(POISON),
        "GLIBC_TUNABLES": ":".join(tunables),
        "MallocScribble": "1",
    }
