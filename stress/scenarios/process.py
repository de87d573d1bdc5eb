"""G7 to G10: stack depth, prompt frees, exit, fork, and the limits of the counts."""

import faulthandler
import os
import queue
import resource
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyobjpreserve as po
from pyobjpreserve import _runtime

from ..native import LEFT, CNode, attached, borrow, foreign, looping, unwrap
from ..native.churn import Churn
from ..native.doors import door
from ..scenario import Run, Unavailable, scenario

STRONG_LIMIT = 0xFFFF0000


@scenario
def g7_deep_chains(run: Run) -> None:
    """Threads with 256 KiB of stack free chains that are 5 times the iterations deep."""
    # Far too deep for recursion, yet small enough that what malloc keeps does not look like a leak.
    depth = run.iterations * 5

    def work(index: int) -> None:
        head: Any = CNode()
        attached.store(borrow(head), LEFT, tail := attached.chain_new(depth, index % 2))
        attached.release(tail)
        for step in range(depth // 2):
            link: Any = CNode()
            setattr(link, "left" if step % 3 else "attribute", head)
            head = link
        owned = unwrap(head)
        del head, link
        door(index).release(owned)
        door(index).release(attached.chain_new(depth, index % 2))
        foreign.release(attached.chain_new(depth, index % 2))
        assert po.drain(60)

    usual = threading.stack_size(256 << 10)
    try:
        for _ in range(5):
            run.on_threads(work)
    finally:
        threading.stack_size(usual)


class Announcing(CNode):
    freed: queue.SimpleQueue[int]

    def __del__(self) -> None:
        self.freed.put(threading.get_ident())


@scenario
def g8_prompt_free(run: Run) -> None:
    """Objects of a blocked thread are freed by whoever drops them, or soon after if detached."""
    if not _runtime.prompt_free and not sys._is_gil_enabled():
        raise Unavailable("prompt free is turned off")
    count = max(run.iterations // 10, 3)
    made: queue.SimpleQueue[list[Announcing]] = queue.SimpleQueue()
    done, delays = threading.Event(), list[float]()

    def create_and_block() -> None:
        for _ in range(run.threads):
            made.put([Announcing() for _ in range(count)])
        done.wait()

    def work(index: int) -> None:
        nodes, freed = made.get(), queue.SimpleQueue[int]()
        for step in range(count):
            nodes[-1].freed = freed
            if step % 2:
                nodes.pop()
                assert freed.get_nowait() == threading.get_ident()
            else:
                owned, began = unwrap(nodes.pop()), time.monotonic()
                (foreign if step % 4 else door(index)).release(owned)
                freed.get(timeout=20)
                delays.append(time.monotonic() - began)

    creator = threading.Thread(target=create_and_block, daemon=True)
    creator.start()
    run.on_threads(work)
    done.set()
    creator.join()
    # The median, because a busy machine can hold up any one thread for longer.
    assert statistics.median(delays) < 0.1, "detached releases take more than 100 ms"


@scenario
def g9_exit(run: Run) -> None:
    """The interpreter exits under native churn, once for each 100 iterations."""
    for number in range(max(run.iterations // 100, 1)):
        done = subprocess.run(
            [sys.executable, "-m", "stress.native.churn", f"{run.seed}/{number}"],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stdout, done.stderr) == (0, "exiting\n", ""), done


def require_fork() -> None:
    if reason := os.environ.get("POBJ_NO_FORK"):
        raise Unavailable(reason)


def fork_and_call(function: Callable[[], None]) -> int:
    """Return the exit code of a child that calls the function."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        try:
            signal.alarm(60)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@scenario
def g9_fork(run: Run) -> None:
    """The process forks under native churn, once for each 100 iterations; children work on."""
    require_fork()
    churn = Churn(run.threads)
    for number in range(max(run.iterations // 100, 1)):
        churn.feed()
        code = fork_and_call(churn.use_everything)
        assert code == 0, f"child {number} ended with {code}"
    churn.stop()


@scenario
def g10_count_limits(run: Run) -> None:
    """Counts stay exact just under the limit, and threads that race past it abort the process."""
    require_fork()
    node = CNode()
    pointer = unwrap(node)
    padding = STRONG_LIMIT - 2 - run.threads - 2  # room for one reference on each thread
    attached.add_to_word(pointer, padding)

    def work(index: int) -> None:
        api = door(index)
        for _ in range(run.iterations * 20):
            api.retain(pointer)
            api.release(pointer)

    with looping("retain_and_release", pointer, threads=2):
        run.on_threads(work)
    assert po.counts(node) == (padding + 2, 0, True)

    def overflow(messages: int) -> None:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(messages, 2)
        attached.add_to_word(pointer, -100_000)
        with looping("retain", pointer, threads=run.threads):
            time.sleep(30)

    reader, writer = os.pipe()
    code = fork_and_call(lambda: overflow(writer))
    os.close(writer)
    with open(reader, encoding="ascii") as messages:
        assert (code, messages.read(36)) == (
            -signal.SIGABRT,
            "pyobjpreserve: strong count overflow",
        )
    attached.add_to_word(pointer, -padding)
    attached.release(pointer)
