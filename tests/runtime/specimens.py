"""Classes and small graphs that the runtime's tests share."""

import contextlib
import gc
import threading
import time

import pyobjpreserve as po
from stress.native import CNode, unwrap


class Node(po.Object):
    child = po.Field()
    other = po.Field()
    parent = po.WeakField()


class Mortal(CNode):
    """Calls ``last_words(self)`` from its ``__del__``."""

    def __init__(self, last_words):
        self.last_words = last_words

    def __del__(self):
        self.last_words(self)


def ring():
    """Two nodes in a native cycle. A wrong collection empties their fields and attributes."""
    first, second = CNode(), CNode()
    first.left, second.left = second, first
    first.note, second.note = "first", "second"
    return first


def is_whole(first):
    second = first.left
    return second is not None and second.left is first and vars(first) == {"note": "first"}


@contextlib.contextmanager
def once_mirrored(action):
    """Call action() in the next collection, after the mirror is built and before it is read."""
    pending = [action]

    def callback(phase, info):
        if phase == "start" and pending:
            pending.pop()()

    gc.callbacks.append(callback)
    try:
        yield
    finally:
        gc.callbacks.remove(callback)
    assert not pending


def on_thread(function, *args):
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(function(*args)))
    thread.start()
    thread.join()
    return outcome.pop()


def unbiased(make, *args):
    """Return make(*args) from a thread that has ended, so that whoever drops it last frees it.

    Without prompt freeing, an object that this thread made would be sent back here to die.
    """
    return on_thread(make, *args)


def owned_mortal(last_words):
    """The only reference to a Mortal whose finalizer runs on the thread that releases it."""
    return unwrap(unbiased(Mortal, last_words))


def eventually(condition):
    """Wait, without helping, for another thread to make the condition true."""
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.0005)
