"""Values that are compared in unusual ways, and a fork or an exit during a build."""

import dataclasses
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from pyobjpreserve.guards import TypeMatchGuard, ValueMatchGuard, guard_for, specialize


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


def test_a_dataclass_whose_own_eq_came_from_exec_is_compared_by_it():
    source = """if True:
    @dataclasses.dataclass
    class Key:
        size: int

        def __eq__(self, other):
            return (self.size, self.extra) == (other.size, other.extra)
    """
    names = {"dataclasses": dataclasses, "__name__": __name__}
    exec(source, names)
    first, same, other = (names["Key"](1) for _ in range(3))
    first.extra, same.extra, other.extra = "a", "a", "b"
    guard = ValueMatchGuard(first)
    assert guard.check(same) and not guard.check(other)


EXIT_DURING_A_BUILD = """
import os, sys, threading, time
from pyobjpreserve.guards import specialize

building = threading.Event()

@specialize
def double(n):
    if not building.is_set():
        building.set()
        time.sleep(600)
    return lambda n: 2 * n

class Last:
    def __del__(self, double=double, write=os.write):
        write(1, b"%d" % double(1))

threading.Thread(target=double, args=[1], daemon=True).start()
building.wait()
sys.modules["last"] = Last()  # dropped once daemon threads have been stopped
"""


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
def test_a_finalizer_at_exit_does_not_wait_for_a_daemon_threads_build():
    command = [sys.executable, "-c", EXIT_DURING_A_BUILD]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "2", done.stderr


@pytest.mark.thread_unsafe(reason="cloudpickle keeps one table of classes")
def test_a_specialized_function_goes_by_value_with_its_rules_and_nothing_built():
    rules = {"kind": TypeMatchGuard(str), "options": ValueMatchGuard({"scale": [2]})}

    @specialize(guards=rules)
    def scale(x, kind, options):
        return lambda x, kind, options: x * options["scale"][0]

    assert scale(3, "a", {"scale": [2]}) == 6
    copied = pickle.loads(cloudpickle.dumps(scale))
    assert [copied(4, kind, {"scale": [2]}) for kind in "ab"] == [8, 8]
    assert copied.cache_info()[:2] == (1, 1) and scale.cache_info()[:2] == (0, 1)
    with pytest.raises(ValueError, match="miss their own guards"):
        copied(4, "a", {"scale": [3]})
