"""Version 3 of the C API, from a module that has only the shipped headers."""

import os
import re
import time
import warnings
import weakref
from pathlib import Path

import pytest

import pyobjpreserve as po


@pytest.fixture(scope="module")
def c(build_module):
    module = build_module("version3_module.c")
    module.Pair = type("Pair", (module.PairBase, po.Object), {}, native="version3_module.Pair")
    return module


def test_the_module_calls_every_function_that_version_3_added():
    table = Path(po.get_include(), "pyobjpreserve_table.h").read_text().partition("Version 3")[2]
    source = (Path(__file__).with_name("native") / "version3_module.c").read_text()
    names = re.findall(r"^ +F\([^,]+,[ a-z]*, (\w+),", table, re.M)
    assert len(names) == 11 and [name for name in names if f"pobj_{name}(" not in source] == []


def test_a_new_object_has_only_its_wrappers_reference_and_its_bases_slots(c):
    first = po.Object()
    pair = c.make_pair(first)
    assert (type(pair), len(pair), po.counts(pair)) == (c.Pair, 2, (1, 0, True))
    assert pair.first is first and po.counts(first).strong == 2
    assert [c.is_pair(value) for value in (pair, first, None)] == [True, False, False]


def test_a_hosted_object_is_destroyed_attached(c):
    gone = weakref.ref(value := po.Object())
    c.drop_detached(value)
    del value
    deadline = time.monotonic() + 10
    while gone() is not None and time.monotonic() < deadline:
        po.drain()
    assert gone() is None


def test_extents(c):
    found = [c.extent(*axis) for axis in ((3, 8), (3, -8), (0, 8), (1 << 62, 8))]
    assert found == [(0, 20), (-16, 4), (0, 0), None]


def test_uniqueness(c):
    assert c.uniqueness() == (1, 1, 0)


@pytest.mark.thread_unsafe(reason="forks")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork() here")
def test_a_child_has_another_fork_number(c):
    before = c.fork_number()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        os._exit(c.fork_number() in (0, before))
    assert os.waitpid(pid, 0)[1] == 0 and c.fork_number() == before != 0
