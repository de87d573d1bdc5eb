"""Values that are compared in unusual ways, and a fork during a build."""

import subprocess
import sys

import numpy as np
import pytest

from pyobjpreserve.guards import ValueMatchGuard, guard_for


def test_a_masked_array_is_compared_with_its_mask():
    guard = ValueMatchGuard(np.ma.array([1, 2], mask=[0, 1]))
    assert guard.check(np.ma.array([1, 2], mask=[0, 1]))
    assert not guard.check(np.ma.array([1, 2], mask=[1, 0]))
    assert not guard.check(np.array([1, 2]))


class OwnCopy:
    """Claims to be its own copy, so only what pickle would save can tell that it changed."""

    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return self.size == other.size

    def __deepcopy__(self, memo):
        return self


def test_a_value_that_will_not_be_copied_is_still_pinned_down():
    value = OwnCopy(1)
    guard = ValueMatchGuard(value)
    assert guard.check(OwnCopy(1))
    value.size = 2
    assert not guard.check(value)


FORK_DURING_A_BUILD = """
import os, signal, threading
from pyobjpreserve.guards import specialize

parent, building, leave = os.getpid(), threading.Event(), threading.Event()

@specialize
def double(n):
    if os.getpid() == parent:
        building.set()
        leave.wait()
    return lambda n: 2 * n

threading.Thread(target=double, args=[1]).start()
building.wait()
if not (pid := os.fork()):
    signal.alarm(20)
    os._exit(double(1))
leave.set()
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
def test_a_child_does_not_wait_for_a_build_in_its_parent():
    done = subprocess.run(
        [sys.executable, "-c", FORK_DURING_A_BUILD], capture_output=True, text=True
    )
    assert done.stdout == "2\n", done.stderr


def test_an_axis_cannot_have_two_names():
    with pytest.raises(ValueError, match="an axis twice"):
        guard_for(np.ones((2, 2)), {0: "a", -2: "b"})
