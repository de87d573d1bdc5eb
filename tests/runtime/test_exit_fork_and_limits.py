"""G9 exit and fork, G10 counts that never wrap."""

import atexit
import gc
import os
import sys
import threading
import types
import warnings

from isolation import in_fork, isolated
from specimens import Mortal, Node, eventually, is_whole, once_mirrored, owned_mortal, ring

import pyobjpreserve as po
from stress.native import CNode, attached, borrow, downgrade, foreign, take, unwrap
from stress.native.churn import Churn

STRONG_LIMIT, WEAK_LIMIT = 0xFFFF0000, 0x7FFF0000
kept_until_exit = []


@isolated(*range(3))
def test_g9_exit_while_native_threads_drop_references(_):
    kept_until_exit.append(Churn())
    kept_until_exit[0].feed()
    holder = Node()
    holder.attribute = Node()  # outlives the interpreter, with only its wrapper as an owner
    attached.use_after_exit(unwrap(holder), downgrade(holder.attribute))
    return "leaks"


@isolated(prints="freed\n")
def test_g9_exit_finishes_the_releases_that_were_deferred():
    entered, leave = threading.Event(), threading.Event()
    foreign.release(owned_mortal(lambda _: (entered.set(), leave.wait())))
    entered.wait()  # the drain thread is taken, so only the exit can do the next release
    foreign.release(owned_mortal(lambda _: (print("freed"), leave.set())))
    return "leaks"


SCRIPT = """
class Node(po.Object):
    child = po.Field()

    def __del__(self, write=os.write):
        write(1, b"freed\\n")

root = Node()
root.child = Node()
"""


@isolated("a module", "sys", prints="freed\nfreed\n")
def test_g9_exit_frees_globals_that_are_in_a_cycle_through_a_native_edge(holder):
    """The cycle is root, its child, their class, its method and that method's globals."""
    module = types.ModuleType("script")
    vars(module).update(po=po, os=os)
    exec(SCRIPT, vars(module))
    if holder == "sys":
        sys.kept = module.Node
    else:
        sys.modules["script"] = module
        module.Node.__del__.__defaults__ = (lambda _, text: print(text.decode(), end=""),)
    # CPython takes sys.meta_path away just before the modules.
    gc.callbacks.append(
        lambda *_, get=sys.__dict__.get, write=os.write: get("meta_path") or write(2, b"too late")
    )
    return "leaks"


@isolated()
def test_g9_after_the_gate_closes_detached_threads_stay_out():
    freed, node = [], Node()
    weak, doomed = downgrade(node), unwrap(Mortal(freed.append))
    atexit._run_exitfuncs()
    assert foreign.upgrade(weak) == 0
    assert take(attached.upgrade(weak)) is node
    foreign.release(doomed)
    gc.collect()
    assert (po.drain(), freed) == (False, [])
    foreign.retain(weak)  # crosses 1->2 but cannot pin
    attached.release(weak)
    del node
    assert (attached.has_wrapper(weak), attached.strong(weak)) == (0, 1)
    return "leaks"


@isolated()
def test_g9_a_finalizer_that_never_returns_does_not_prevent_exit():
    entered = threading.Event()
    foreign.release(owned_mortal(lambda _: (entered.set(), threading.Event().wait())))
    entered.wait()
    return "leaks"


@isolated(needs="fork")
def test_g9_fork_while_native_threads_retain_and_release():
    churn = Churn()
    for _ in range(8):
        churn.feed()
        in_fork(churn.use_everything)
    churn.stop()


@isolated(needs="fork")
def test_g9_a_child_does_not_wait_for_its_parents_drain_thread():
    entered, leave = threading.Event(), threading.Event()
    foreign.release(owned_mortal(lambda _: (entered.set(), leave.wait())))
    entered.wait()

    def child():
        assert po.drain(0)
        foreign.release(unwrap(Node()))
        eventually(lambda: po.live_count() == 1)

    in_fork(child)
    leave.set()


@isolated(needs="fork")
def test_g9_a_child_forked_during_another_threads_collection_works():
    entered, leave = threading.Event(), threading.Event()
    first = ring()
    weak = po.WeakRef(first)

    def child():
        assert weak.lock() is first
        assert is_whole(first)
        assert po.counts(first).strong == 2
        before = po.live_count()
        Node().child = Node()
        assert po.live_count() == before

    with once_mirrored(lambda: (entered.set(), leave.wait())):
        collector = threading.Thread(target=gc.collect)
        collector.start()
        entered.wait()
        in_fork(child)
        leave.set()
        collector.join()


@isolated(needs="fork")
def test_g9_a_quiet_process_forks_without_a_warning_about_threads():
    foreign.release(unwrap(Node()))

    def forks_quietly():
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not (pid := os.fork()):
                os._exit(0)
        return os.waitpid(pid, 0)[1] == 0 and not caught

    eventually(forks_quietly)


@isolated("retain", "upgrade", "wrap", "load", aborts="strong count overflow")
def test_g10_strong_overflow_aborts(route):
    pointer, owner = attached.node_new(), attached.node_new()
    attached.store(owner, 0, pointer)
    attached.add_to_word(pointer, STRONG_LIMIT - 3)
    attached.retain(pointer)
    assert attached.strong(pointer) == STRONG_LIMIT
    if route == "wrap":
        take(pointer)
    getattr(attached, route)(owner if route == "load" else pointer)


@isolated("retain", "load", aborts="weak count overflow")
def test_g10_weak_overflow_aborts(route):
    node = CNode()
    node.back = node
    attached.add_to_word(borrow(node), (WEAK_LIMIT - 2) << 32)
    assert po.counts(node) == (1, WEAK_LIMIT - 1, True)
    return po.WeakRef(node) if route == "retain" else node.back


@isolated("the wrapper's", "destroyed", "queued", aborts="strong count underflow")
def test_g10_strong_underflow_aborts(reference):
    node = Node()
    pointer = downgrade(node)
    if reference == "destroyed":
        del node
    elif reference == "queued":
        atexit._run_exitfuncs()  # so that the first release stays in the queue
        attached.retain(pointer)
        foreign.release(pointer)
    foreign.release(pointer)


@isolated(aborts="weak count underflow")
def test_g10_weak_underflow_aborts():
    node = Node()
    attached.weak_release(borrow(node))


@isolated(aborts="retain of a destroyed object")
def test_g10_a_retain_of_a_destroyed_object_aborts():
    attached.retain(downgrade(Node()))


@isolated(aborts="store to a field that the object's type does not declare")
def test_a_store_to_an_undeclared_field_aborts():
    attached.store(attached.list_new(), 0, 0)
