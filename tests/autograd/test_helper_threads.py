"""What a recomputed function has other threads do, and what they do of their own accord."""

import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from layer_kit import close, const, leaf

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._graph import _helpers

pytestmark = pytest.mark.thread_unsafe(reason="shortens a wait for the whole process")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_helpers, "_PATIENCE", 0.05)


def assign_data(w):
    w.data = w.data + 1


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize(
    ("effect", "value", "grad"),
    [
        (lambda w: w.detach().add_(1), 1, 1),
        (assign_data, 1, 1),
        (lambda w: (w * 5).backward(), 0, 6),
        (lambda w: (w * 5).backward(all_or_nothing=False), 0, 6),
        (lambda w: w.register_hook(lambda grad: grad * 2), 0, 2),
    ],
)
def test_a_write_on_another_thread_happens_once(effect, value, grad, is_guarded, impatient):
    def fn(h):
        if not (is_guarded and pt.is_recomputing()):
            pool.submit(effect, w).result()
        return pt.exp(h)

    w, refusal = leaf(0), pytest.raises(RuntimeError, match="another thread.*is_recomputing")
    with ThreadPoolExecutor(1) as pool, contextlib.nullcontext() if is_guarded else refusal:
        pt.recompute(fn, leaf(1)).backward()
    w.backward()
    assert (w.item(), w.grad.item()) == (value, grad)


@pytest.mark.parametrize("is_backward", [False, True])
def test_an_unrelated_threads_writes_all_happen(is_backward):
    def write():
        while not done.is_set():
            count.backward() if is_backward else count.detach().add_(1)
            writes.append(None)
            time.sleep(0.0001)

    def fn(h):
        time.sleep(0.005)
        return pt.exp(h)

    count, writes, done = leaf(0), [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for _ in range(5):
                close(pt.grad(pt.recompute(fn, x := leaf(0)), x)[0], [1])
        finally:
            done.set()
    assert writer.result() is None
    assert (count.grad if is_backward else count).item() == len(writes)


def test_a_rank_may_write_while_another_waits_for_it_in_a_second_run(impatient):
    def rank():
        def block(h):
            if dist.get_rank() == 0:
                inside.release()
            dist.all_reduce(total := const(1))
            return pt.exp(h * total)

        def count():
            if dist.get_rank() == 1:
                assert inside.acquire(timeout=30)
            steps.add_(1)

        steps, x = const(0), leaf(0)
        count()
        y = pt.recompute(block, x)
        count()
        y.backward()
        return steps.item(), x.grad.item()

    inside = threading.Semaphore(0)
    assert dist.launch(rank, 2, timeout=30) == [(2, 2)] * 2


def test_the_ranks_of_a_recomputed_launch_write_once(impatient):
    def fn(h):
        dist.launch(lambda: count.add_(1), 1)
        return pt.exp(h)

    count = const(0)
    with pytest.raises(RuntimeError, match="another thread"):
        pt.recompute(fn, leaf(1)).backward()
    assert count.item() == 1


SUSPENDED = """
import os, signal, time
from concurrent.futures import ThreadPoolExecutor
import pyobjpreserve.tensor as pt

def fn(h):
    writes.append(pool.submit(unrelated.add_, 1))
    if pt.is_recomputing():
        time.sleep(0.05)
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.05)
    else:
        writes[0].result()
    return pt.exp(h)

unrelated, writes = pt.zeros([1]), []
with ThreadPoolExecutor(1) as pool:
    pt.recompute(fn, pt.to_tensor(1.0, stop_gradient=False)).backward()
writes[1].result()
"""


@pytest.mark.iterations(1)
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_suspending_the_process_refuses_no_waiting_write():
    with subprocess.Popen([sys.executable, "-c", SUSPENDED], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(1.5)
        while child.poll() is None:
            child.send_signal(signal.SIGCONT)
            time.sleep(0.05)
    assert child.returncode == 0
