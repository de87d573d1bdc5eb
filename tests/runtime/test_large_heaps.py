"""Large heaps and busy threads: what keeps garbage, and whether freeing keeps up."""

import gc
import sys
import threading
import time
import weakref
from pathlib import Path

from isolation import in_fork, isolated
from specimens import Mortal, Node, eventually, is_whole, once_mirrored, ring, unbiased

import pyobjpreserve as po
from stress.native import borrow, detached, foreign, unwrap


def cycle():
    first, second = Node(), Node()
    first.child, second.child = second, first
    return first


def stored_and_removed(obj):
    holder = Node()
    holder.child = obj
    holder.child = None


LOOKS = {
    "upgrade": lambda obj: po.WeakRef(obj).lock(),
    "field": lambda obj: obj.child.child,
    "ref": lambda obj: po.Ref(obj).reset(),
    "store": stored_and_removed,
    "list": lambda obj: po.RefList([obj, obj]).pop(),
    "set": lambda obj: list(po.RefSet([obj])),
    "census": lambda obj: po._runtime.census(True),
    "from C": lambda obj: foreign.retain_and_release(borrow(obj)),
}


@isolated(*LOOKS)
def test_g6_a_look_during_a_collection_does_not_keep_garbage(route):
    ref = weakref.ref(cycle())
    with once_mirrored(lambda: LOOKS[route](ref()) and None):
        gc.collect()
    assert ref() is None


@isolated()
def test_g6_polling_weak_references_does_not_keep_garbage():
    live, registry, seen = [cycle() for _ in range(20_000)], [], []
    done = threading.Event()

    def prune():
        while not done.wait(0.001):
            sum(ref.lock() is not None for ref in registry[:])

    (poller := threading.Thread(target=prune)).start()
    for _ in range(15):
        for _ in range(100):
            first = cycle()
            registry.append(po.WeakRef(first))
            seen.append(weakref.ref(first))
        del first
        gc.collect()
    done.set()
    poller.join()
    assert sum(ref() is not None for ref in seen) <= 1  # the one that it held at that moment
    live.clear()


def private_mib():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


@isolated(needs="/proc")
def test_a_forked_child_goes_on_sharing_its_frozen_heap():
    heap = [cycle() for _ in range(200_000)]
    gc.freeze()

    def child():
        before, garbage = private_mib(), weakref.ref(cycle())
        gc.collect()
        assert private_mib() - before < 10 and garbage() is None

    in_fork(child)
    gc.unfreeze()
    heap.clear()


def run_threads(count, work, rounds):
    """Return the most objects that were alive at once."""
    threads = [
        threading.Thread(target=lambda: [work() and None for _ in range(rounds)])
        for _ in range(count)
    ]
    peak = 0
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        peak = max(peak, po.live_count())
        time.sleep(0.005)
    return peak


@isolated()
def test_two_threads_do_not_outrun_the_collector():
    if sys.version_info >= (3, 14):  # plain objects outrun the collector of 3.13t too
        gc.enable()
        assert run_threads(2, cycle, 1_500_000) < 1_500_000


@isolated("main", "another, while main is blocked")
def test_automatic_collections_free_cycles_that_grew_old_first(thread):
    def work():
        for _ in range(30):
            batch = [cycle() for _ in range(20_000)]
            counts.append(po.live_count())
        batch.clear()

    counts = []
    gc.enable()
    if thread == "main":
        work()
    else:
        (worker := threading.Thread(target=work)).start()
        worker.join()
    assert len(counts) == 30 and max(counts) < 600_000


@isolated()
def test_a_program_with_one_thread_has_no_collection_on_another():
    """That would make its own gc.collect() return at once."""

    class Witness:
        def __del__(self):
            threads.add(threading.get_ident())

    threads, heap = set(), []
    gc.enable()
    for _ in range(40):
        old = cycle()
        old.witness = Witness()
        heap += [cycle() for _ in range(2000)]
        time.sleep(0.003)  # in which another thread could collect
    gc.collect()
    assert threads == {threading.get_ident()}
    heap.clear()


@isolated()
def test_an_automatic_collection_that_mirrors_only_the_young_clears_nothing_old():
    old = [ring() for _ in range(10_000)]
    gc.collect()
    for first in old[:100]:
        first.right = ring()
        first.right.right = first
    garbage = weakref.ref(ring())
    gc.collect(0)
    assert garbage() is None
    assert all(is_whole(first) and is_whole(first.right) for first in old[:100])


@isolated()
def test_g3_what_a_python_weakref_gives_during_a_collection_is_whole():
    inside, proceed = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            inside.set()
            proceed.wait()

    root, slow = Node(), Slow()
    root.child = Node()
    root.child.parent, root.me, slow.me = root, root, slow
    cache = weakref.ref(root)
    del root, slow
    (collector := threading.Thread(target=gc.collect)).start()
    inside.wait()
    root = cache()
    proceed.set()
    collector.join()
    assert root is None or (root.child.parent is root and po.WeakRef(root).lock() is root)


@isolated()
def test_the_backlog_of_deferred_releases_is_bounded():
    class Closing(po.Object):
        def __del__(self):
            sum(range(1000))

    assert run_threads(4, lambda: detached.release(unwrap(Closing())), 40_000) < 30_000


@isolated()
def test_a_thread_that_makes_objects_gets_help_for_a_blocked_drain_thread_and_frees_nothing():
    entered, leave = threading.Event(), threading.Event()

    class Blocking(po.Object):
        def __del__(self):
            entered.set()
            leave.wait()

    foreign.release(unwrap(unbiased(Blocking)))
    entered.wait()
    freed_on = []
    foreign.release(unwrap(unbiased(Mortal, lambda _: freed_on.append(threading.get_ident()))))
    time.sleep(0.02)
    Node()
    eventually(lambda: freed_on)
    assert freed_on != [threading.get_ident()]
    leave.set()
