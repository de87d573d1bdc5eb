"""Telling a hang from a slow machine, by what the kernel says of a process that makes no progress.

Time in which a thread waits for a CPU or a disk, or the process is stopped, never counts.
"""

import dataclasses
import os
import platform
import signal
import time
from pathlib import Path

BLIND_PATIENCE = 60.0  # where there is only the clock to go by
_DEADLOCK_PATIENCE = 0.5
_LONGEST_LOOK = 0.25  # a longer gap between two looks means that we were held up ourselves
_FUTEX = {"x86_64": b"202", "aarch64": b"98", "riscv64": b"98"}.get(platform.machine())
_FUTEX_PRIVATE = 128


def can_see_threads() -> bool:
    return os.path.exists("/proc/self/task")


def describe_exit(status: int) -> str:
    if status < 0:
        name = signal.Signals(-status).name if -status in signal.Signals else f"signal {-status}"
        return f"{name} ({signal.strsignal(-status)})"
    return f"an early exit with status {status if status < 256 else hex(status)}"


@dataclasses.dataclass(frozen=True)
class _Look:
    cpu: float
    asleep: bool  # every thread
    for_ever: bool  # and each on a lock of this process, with no timeout


class Watch:
    """Call ``verdict`` often. The limits are in seconds with no progress, of CPU time and sleep."""

    def __init__(self, most_cpu: float, most_sleep: float) -> None:
        self.most_cpu, self.most_sleep = most_cpu, most_sleep
        self.progress: object = None
        self.looked = time.monotonic()
        self.start_again()

    def start_again(self) -> None:
        self.first_cpu: float | None = None
        self.stalled = self.asleep = self.deadlocked = 0.0

    def verdict(self, pid: int, beat: int) -> str:
        """Return the evidence of a hang, or "" while there is too little."""
        now = time.monotonic()
        passed, self.looked = min(now - self.looked, _LONGEST_LOOK), now
        if self.progress != (pid, beat):
            self.progress = (pid, beat)
            self.start_again()
            return ""
        if not can_see_threads():
            self.stalled += passed
            late = self.stalled > max(BLIND_PATIENCE, self.most_sleep)
            return f"no call returned in {self.stalled:.0f} s" if late else ""
        if (look := _look_at(pid)) is None:
            return ""
        if self.first_cpu is None:
            self.first_cpu = look.cpu
        self.asleep += passed * look.asleep
        self.deadlocked = self.deadlocked + passed if look.for_ever else 0.0
        if self.deadlocked > _DEADLOCK_PATIENCE:
            return "a deadlock, with every thread waiting on a lock and no timeout"
        if (used := look.cpu - self.first_cpu) > self.most_cpu:
            return f"no call returned in {used:.0f} s of CPU time"
        if self.asleep > self.most_sleep:
            return f"no call returned while every thread slept for {self.asleep:.0f} s"
        return ""


def _look_at(pid: int) -> _Look | None:
    process = Path(f"/proc/{pid}")
    try:
        threads = list((process / "task").iterdir())
        asleep = all(_status(thread)[0] in (b"S", b"Z") for thread in threads)
        user, system = _status(process)[11:13]
    except OSError:  # it, or one of its threads, has just ended
        return None
    cpu = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return _Look(cpu, asleep, asleep and all(map(_waits_for_ever, threads)))


def _status(task: Path) -> list[bytes]:
    return (task / "stat").read_bytes().rpartition(b")")[2].split()


def _waits_for_ever(thread: Path) -> bool:
    try:
        number, _, operation, _, timeout, *_ = (thread / "syscall").read_bytes().split()
    except (OSError, ValueError):  # we may not look, or it is running
        return False
    return number == _FUTEX and bool(int(operation, 16) & _FUTEX_PRIVATE) and timeout == b"0x0"
