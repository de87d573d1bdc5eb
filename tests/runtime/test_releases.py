"""G5 releases never wait, G7 deep chains, G8 prompt frees."""

import gc
import os
import sysconfig
import threading
import time
import weakref

from isolation import LACKING, isolated
from specimens import Mortal, Node, eventually, on_thread, owned_mortal, ring

import pyobjpreserve as po
from pyobjpreserve import _runtime
from pyobjpreserve.testing import race
from stress import native
from stress.native import LEFT, CNode, attached, foreign, probe, unwrap

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
MILLION = 1_000_000


def while_the_world_is_stopped(operation, *arguments):
    wire = probe.Tripwire()
    wire.arm(probe.operations[operation], *arguments)
    gc.collect()
    assert wire.result() is not None
    return wire.result()


@isolated()
def test_g5_owned_references_are_used_while_the_world_is_stopped():
    node = CNode()
    node.left = CNode()
    weak, pointer = weakref.ref(node), unwrap(node)
    del node
    while_the_world_is_stopped("retain", pointer)
    while_the_world_is_stopped("release", pointer)
    child = while_the_world_is_stopped("exchange", pointer, LEFT, 0)
    while_the_world_is_stopped("release", child)
    gc.callbacks.clear()  # no mirror, so the next release crosses 2->1
    while_the_world_is_stopped("release", pointer)
    eventually(lambda: weak() is None)


@isolated()
def test_g5_a_native_thread_drops_references_under_a_lock_while_another_collects():
    queue, freed, collections = po.RefList(), [], []
    pointer = unwrap(queue)

    def produce():
        made = 0
        while len(collections) < 100 or made < 2000:
            if len(queue) < 20:
                queue.append(Mortal(lambda _: freed.append(1)))
                made += 1
            attached.lock_and_unlock()  # stays attached, so it holds up a stop-the-world
        return made

    def collect():
        while len(collections) < 100:
            collections.append(gc.collect())
            time.sleep(0.0005)

    gc.freeze()  # the interpreter's own objects, so that each collection is quick
    with native.looping("consume", pointer) as tally:
        made, _ = race(produce, collect)
        eventually(lambda: len(freed) == made)
    attached.release(pointer)
    assert tally.total == made


@isolated()
def test_g5_a_detached_release_runs_no_finalizer_itself():
    threads = []
    native.detached.release(owned_mortal(lambda _: threads.append(threading.get_ident())))
    eventually(lambda: threads)
    assert threads != [threading.get_ident()]


def fields(head):
    node = Node()
    node.child = head
    return node


def attributes(head):
    node = po.Object()
    node.next = head
    return node


class Slotted(po.Object):
    __slots__ = ("next",)


def mixed(head):
    slotted = Slotted()
    slotted.next = po.Ref(po.RefList([head]))
    return slotted


@isolated(fields, attributes, mixed)
def test_g7_a_deep_chain_of_wrappers_is_freed_on_a_small_stack(link):
    def make_and_drop():  # on one thread, or CPython would hand each __dict__ back to its creator
        head = po.Object()
        for _ in range(MILLION if link is fields else MILLION // 10):
            head = link(head)
        del head
        return po.live_count()

    threading.stack_size(256 << 10)
    assert on_thread(make_and_drop) == 0


@isolated("nodes", "lists")
def test_g7_a_deep_chain_without_wrappers_is_freed_by_a_foreign_thread(kind):
    head = attached.chain_new(MILLION, kind == "lists")
    assert po.live_count() == MILLION
    foreign.release(head)  # whose stack is 256 KiB
    assert po.live_count() == 0


@isolated()
def test_g7_a_deep_cycle_is_collected_on_a_small_stack():
    first = CNode()
    first.left = native.take(attached.chain_new(MILLION // 4, False))
    first.left.owner = first
    del first
    threading.stack_size(256 << 10)
    on_thread(gc.collect)
    assert po.live_count() == 0


def from_a_blocked_creator(make):
    """Return a list that holds make(), and a function that lets its creator end."""
    box, made, done = [], threading.Event(), threading.Event()

    def create():
        box.append(make())
        made.set()
        done.wait()

    creator = threading.Thread(target=create, daemon=True)
    creator.start()
    made.wait()
    return box, lambda: (done.set(), creator.join())


@isolated("python", "native", "born in C", needs="prompt freeing")
def test_g8_the_last_drop_frees_while_the_creator_and_main_are_blocked(owner):
    make = {
        "python": CNode,
        "native": lambda: unwrap(CNode()),
        "born in C": lambda: native.take(attached.node_new()),
    }[owner]
    box, finish = from_a_blocked_creator(make)

    def drop():
        if owner == "native":
            attached.release(box[0])
        box.clear()
        return po.live_count()

    assert (po.live_count(), on_thread(drop)) == (1, 0)
    finish()


@isolated(needs="prompt freeing")
def test_g8_a_detached_drop_frees_while_every_python_thread_is_blocked():
    freed = threading.Event()
    box, finish = from_a_blocked_creator(lambda: unwrap(Mortal(lambda _: freed.set())))
    foreign.release(box[0])
    assert freed.wait(20)
    finish()


@isolated()
def test_g8_a_foreign_thread_frees_a_wrapperless_tensor_itself():
    storage = attached.storage_new(1 << 20)
    tensor = attached.tensor_new(storage, 1 << 20)
    attached.release(storage)
    assert attached.buffers_freed() == 0
    foreign.release(tensor)
    assert attached.buffers_freed() == 1


@isolated()
def test_the_drain_thread_ends_when_idle_and_starts_again():
    def threads():
        return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 0

    alone = threads()
    for _ in range(2):
        foreign.release(unwrap(Node()))
        eventually(lambda: po.live_count() == 0 and threads() == alone)


@isolated(env={"PYOBJPRESERVE_PROMPT_FREE": "1"})
def test_prompt_free_passes_its_self_test():
    assert _runtime.prompt_free is (FREE_THREADED and not LACKING["prompt freeing"])


@isolated(env={"PYOBJPRESERVE_PROMPT_FREE": "0"})
def test_without_prompt_free_the_free_waits_for_the_creator():
    assert not _runtime.prompt_free
    box, finish = from_a_blocked_creator(Node)
    box.clear()
    assert po.live_count() == (1 if FREE_THREADED else 0)
    finish()
    assert po.live_count() == 0


@isolated(env={"PYOBJPRESERVE_PROMPT_FREE": "0"})
def test_without_prompt_free_upgrades_and_cycles_still_work_across_threads():
    def make():
        node = Node()
        node.child = ring()
        node.child.owner = node
        return node

    box, finish = from_a_blocked_creator(make)
    weak = po.WeakRef(box[0])
    assert on_thread(weak.lock) is box[0]
    box.clear()
    gc.collect()
    assert (weak.lock(), po.live_count()) == (None, 0)
    finish()
