"""Having another thread hold something, or wait for it."""

import contextlib
import threading

from pyobjpreserve.testing import race


@contextlib.contextmanager
def meanwhile(manager):
    """Have another thread stay inside a with block."""
    inside, leave = threading.Event(), threading.Event()

    def stay():
        with manager:
            inside.set()
            leave.wait()

    (thread := threading.Thread(target=stay)).start()
    inside.wait()
    try:
        yield leave
    finally:
        leave.set()
        thread.join()


def elsewhere(function, *arguments):
    return race(lambda: function(*arguments))[0]


@contextlib.contextmanager
def blocked(function, *arguments):
    """The call, on another thread, is still waiting when the block begins."""
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join(0.03)
    assert thread.is_alive()
    yield
    thread.join()


def would_deadlock(function):
    try:
        function()
    except RuntimeError as error:
        return "would deadlock" in str(error)
    return False
