"""The functions that a scenario's text calls. They run in a child, which has one scenario."""

import contextlib
import gc
import os
import queue
import random
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from ._reading import is_raw, shows_freed_memory
from ._run import BEAT, PID, ROUNDS, Fault

type Operation = Callable[[Any], Any]

_CALLS = (1, 1, 4, 16, 64)  # by turns, the calls that each racing thread makes at least
_MOST_CALLS = 256
_SPIN = 0.002


class Found(BaseException):
    """A fault that did not end the process."""

    def __init__(self, fault: Fault, detail: str) -> None:
        self.fault, self.detail = fault, detail


class MakeFailed(Exception):
    """``make`` raised; the text is its traceback."""


class ForkDied(BaseException):
    """The process that a scenario forked ended badly; the argument is its status."""


class Steps:
    def __init__(self, functions: list[Callable[..., Any]], pulse: memoryview) -> None:
        self._make, *operations = functions
        self._operations = [self._forgiving(operation) for operation in operations]
        self._pulse = pulse
        self._other: _OtherThread | None = None
        self._made: type | None = None
        self.close = self._forgiving(lambda obj: obj.close(), counted=False)
        self.leave = self._forgiving(_with_block, counted=False)
        self.deadline = float("inf")
        self.returned, self.raised = False, ""

    def names(self) -> dict[str, Any]:
        steps = "make close leave use collect keep fork elsewhere on_new_thread race interrupt"
        names = {name: getattr(self, name) for name in steps.split()}
        return names | {f"op{i}": operation for i, operation in enumerate(self._operations, 1)}

    def beat(self) -> None:
        self._pulse[BEAT] = time.perf_counter_ns()

    def _forgiving(self, function: Operation, counted: bool = True) -> Operation:
        def call(obj: object) -> object:
            try:
                result = function(obj)
            except BaseException as error:
                # There, ctypes turns a crash into an exception.
                if sys.platform == "win32" and str(error).startswith("exception: access violation"):
                    os.abort()
                if counted and not self.raised:
                    self.raised = traceback.format_exception_only(error)[0].strip()
                return None
            finally:
                self.beat()
            if counted and not self.returned:
                self.returned = True
            return result

        return call

    def make(self) -> object:
        try:
            obj = self._make()
        except BaseException:
            raise MakeFailed(traceback.format_exc()) from None
        self._made = type(obj)
        self.beat()
        return obj

    def use(self, result: Any) -> None:
        """Read a result. If it is a function, call it; if it is like the object, operate on it."""
        values = [result]
        if type(result) is self._made and not is_raw(result):
            values += [operation(result) for operation in self._operations]
        elif isinstance(result, types.FunctionType | types.MethodType | types.BuiltinMethodType):
            with contextlib.suppress(Exception):
                values.append(result())
        if any(map(shows_freed_memory, values)):
            raise Found("freed memory", "the pattern that overwrites freed memory")

    def collect(self) -> None:
        gc.collect()
        self.beat()

    def keep(self, obj: object) -> None:
        vars(sys.modules["__main__"])["kept"] = obj

    @contextlib.contextmanager
    def fork(self) -> Iterator[bool]:
        """The new process ends with the block, and the old one waits for that."""
        if sys.platform == "win32":
            raise NotImplementedError("Windows has no fork")
        if (pid := os.fork()) == 0:
            try:
                self._pulse[PID] = os.getpid()
                yield True
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._pulse[PID] = os.getpid()
        if status:
            raise ForkDied(status)
        yield False

    def on_new_thread(self, function: Callable[[], object]) -> object:
        """Call it on a thread that has ended by the time this returns."""
        outcome: list[tuple[object, BaseException | None]] = []
        thread = threading.Thread(target=lambda: outcome.append(_outcome(function)))
        thread.start()
        thread.join()
        return _unwrap(*outcome.pop())

    def elsewhere(self, function: Callable[..., object], *arguments: object) -> object:
        """Call it on the other thread, and wait."""
        other = self._other_thread()
        other.begin(lambda: function(*arguments))
        return other.finish()

    def race(self, mine: Operation, my_obj: object, theirs: Operation, their_obj: object) -> None:
        """Call one operation here and one on the other thread, until both have had enough turns."""
        enough = _CALLS[self._pulse[ROUNDS] % len(_CALLS)]
        calls = [0, 0]

        def repeat(side: int, operation: Operation, obj: object) -> None:
            for calls[side] in range(1, _MOST_CALLS + 1):
                with contextlib.suppress(MakeFailed):  # in a race, that too is a fine answer
                    operation(obj)
                if min(calls) >= enough or time.monotonic() > self.deadline:
                    return

        other = self._other_thread()
        other.begin(lambda: repeat(1, theirs, their_obj))
        repeat(0, mine, my_obj)
        other.finish()

    def interrupt(self, operation: Operation, closer: Operation, obj: object) -> None:
        """Close the object here, at a random moment, while the other thread operates on it."""
        closed = False
        most = 1 if operation is closer else _MOST_CALLS

        def repeat() -> None:
            for _ in range(most):
                operation(obj)
                if closed:
                    return

        delay = random.random() * random.choice((0, 1e-5, 1e-4))
        other = self._other_thread()
        other.begin(repeat)
        moment = time.perf_counter() + delay
        while time.perf_counter() < moment:
            pass
        closer(obj)
        closed = True
        other.finish()

    def _other_thread(self) -> "_OtherThread":
        self._other = self._other or _OtherThread()
        return self._other


class _OtherThread:
    """A second thread, on a second CPU. A wait spins at first: waking takes longer than a race."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        cpus = list(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        random.shuffle(cpus)
        parallel = (os.process_cpu_count() or 1) > 1 and not sys._is_gil_enabled()
        self.spin = _SPIN if parallel else 0.0
        sys.setswitchinterval(1e-5)
        threading.Thread(target=self.work, args=(cpus[-1:],), name="other", daemon=True).start()
        _pin(cpus[:1])

    def begin(self, job: Callable[[], object]) -> None:
        self.jobs.put(job)
        self.take(self.replies)

    def finish(self) -> object:
        return _unwrap(*self.take(self.replies).pop())

    def work(self, cpus: list[int]) -> None:
        _pin(cpus)
        while True:
            job = self.take(self.jobs)
            self.replies.put(None)
            outcome = [_outcome(job)]
            del job  # this thread must not be left with the last reference to the object
            self.replies.put(outcome)

    def take(self, source: queue.SimpleQueue[Any]) -> Any:
        until = time.perf_counter() + self.spin
        while source.empty() and time.perf_counter() < until:
            pass
        return source.get()


def _pin(cpus: list[int]) -> None:
    if cpus and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


def _with_block(obj: Any) -> None:
    with obj:
        pass


def _outcome(function: Callable[[], object]) -> tuple[object, BaseException | None]:
    try:
        return function(), None
    except BaseException as error:
        return None, error


def _unwrap(result: object, error: BaseException | None) -> object:
    if error:
        raise error
    return result
