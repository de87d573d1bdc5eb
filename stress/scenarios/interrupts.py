"""Ctrl-C at random moments, and forks in the middle of another thread's work."""

import contextvars
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import pyobjpreserve.tensor as pt

from ..scenario import Run, Unavailable, scenario


def interrupt(work: Callable[[], Any], chance: random.Random) -> None:
    """Repeat the work until a KeyboardInterrupt ends it, or a finalizer swallows one."""
    if not hasattr(signal, "setitimer"):
        raise Unavailable("there is no interval timer here")
    swallowed: list[Any] = []
    hook, sys.unraisablehook = sys.unraisablehook, lambda event: swallowed.append(event.exc_type)
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    # On 3.13, an interrupt at the jump of a loop escapes a try that is directly around the loop.
    def repeat() -> None:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.001))
        while not swallowed:
            work()

    try:
        repeat()
    except KeyboardInterrupt:
        pass
    finally:
        sys.unraisablehook = hook
    assert set(swallowed) <= {KeyboardInterrupt}


class Tanh(pt.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: pt.Tensor) -> pt.Tensor:
        ctx.save_for_backward(y := pt.tanh(x))
        return y

    @staticmethod
    def backward(ctx: Any, grad: pt.Tensor) -> pt.Tensor:
        y: pt.Tensor = ctx.saved_tensor()[0]
        return grad * (1 - y * y)


@scenario
def interrupted_autograd(run: Run) -> None:
    """After a Ctrl-C in recompute, a layer, a write or a pass, no mode of ours is left on."""
    chance, w = run.random(), pt.to_tensor(pt.ones([8, 8]), stop_gradient=False)

    @pt.no_grad()
    def update() -> None:
        w.multiply_(1)

    def step() -> None:
        pt.recompute(lambda h: pt.dropout(Tanh.apply(h @ w)), pt.ones([8, 8])).sum().backward()
        update()

    def trial() -> None:
        pt.seed(0)
        interrupt(step, chance)
        assert pt.is_grad_enabled() and not pt.is_recomputing()
        w.clear_grad()
        (w * w).backward()
        assert w.grad is not None and w.grad.mean().item() == 2
        update()

    for _ in range(run.iterations):
        contextvars.Context().run(trial)


@scenario
def interrupted_no_grad(run: Run) -> None:
    """A user's with block, which Python itself may abandon, sticks after at most 1% of Ctrl-Cs."""
    chance, x = run.random(), pt.ones([4])

    def step() -> None:
        with pt.no_grad():
            x * x

    def sticks() -> bool:
        interrupt(step, chance)
        return not pt.is_grad_enabled()

    trials = max(run.iterations, 2000)
    stuck = sum(contextvars.Context().run(sticks) for _ in range(trials))
    assert stuck <= trials / 100, f"{stuck} of {trials}"


@scenario
def forked_offload(run: Run) -> None:
    """A child can use an offload_saved that another thread was using at the fork."""
    if not hasattr(os, "fork"):
        raise Unavailable("there is no fork() here")
    shared, done = pt.offload_saved(tempfile.gettempdir(), 0), threading.Event()
    w = pt.to_tensor(pt.ones([20000]), stop_gradient=False)

    def step() -> None:
        with shared:
            h = pt.tanh(pt.tanh(pt.tanh(w)))
        h.backward()

    def loop() -> None:
        while not done.is_set():
            step()

    step()
    (thread := threading.Thread(target=loop)).start()
    statuses = []
    for _ in range(run.iterations // 100 + 1):
        time.sleep(0.005)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            signal.alarm(20)
            try:
                step()
                os._exit(0)
            finally:
                os._exit(1)
        statuses.append(os.waitpid(pid, 0)[1])
    done.set()
    thread.join()
    assert not any(statuses), statuses
