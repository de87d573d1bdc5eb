"""Version 2 of the C API, from a module that has only the shipped headers."""

import ctypes
import faulthandler
import gc
import re
import shutil
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

import pyobjpreserve as po
import pyobjpreserve.tensor as pt
from pyobjpreserve import debug
from pyobjpreserve.testing import race

NATIVE = Path(__file__).with_name("native")
WEAK_EDGE = 1
alone = pytest.mark.thread_unsafe(reason="drives the collector, or runs a compiler")


@pytest.fixture(scope="module")
def c(build_module):
    module = build_module("slots_module.c")
    for name in ("Row", "Body", "Guarded"):
        setattr(module, name, type(name, (po.Object,), {}, native=f"slots_module.{name}"))
    module.Ball = type("Ball", (module.Body,), {}, native="slots_module.Ball")
    return module


def test_the_module_calls_every_function_that_version_2_added():
    table = Path(po.get_include(), "pyobjpreserve_table.h").read_text().partition("Version 2")[2]
    source = (NATIVE / "slots_module.c").read_text()
    names = re.findall(r"^ +F\([^,]+,[ a-z]*, (\w+),", table.partition("Version 3")[0], re.M)
    assert len(names) == 27 and [name for name in names if f"pobj_{name}(" not in source] == []


def test_edges_in_an_array_of_ones_own(c):
    row, weakly = c.new_row(3), po.Object()
    row.put(0, po.Object())
    row.put(1, weakly, WEAK_EDGE)
    row.get(0).note = "kept"
    assert (row.size, row.get(0).note, row.get(1), row.get(2)) == (3, "kept", weakly, None)
    assert "cells[0]" in debug.to_dot(row)
    del weakly
    assert row.get(1) is None
    race(lambda: row.put(2, po.Object()), lambda: row.get(2), rounds=200)
    with pytest.raises(TypeError, match="only C code makes a slots_module.Row"):
        c.Row()


@alone
def test_g6_cycles_through_a_visit_hook_and_a_box_are_freed(c):
    row, body = c.new_row(2), c.Body()
    row.put(0, row)
    row.put(1, body)
    body.callback = lambda row=row: row.size
    assert body.call() == body.callback() == 2
    ref = weakref.ref(row)
    del row, body
    gc.collect()
    assert ref() is None


def test_members_and_kinds_of_field(c):
    ball = c.Ball()
    ball.mass, ball.level, ball.awake, ball.radius = 2, -128, True, 0.5
    assert (ball.mass, ball.level, ball.awake, ball.radius, ball.serial) == (2, -128, True, 0.5, 7)
    assert not hasattr(ball, "secret") and not hasattr(c.Body(), "radius")
    for name, value, error in [
        ("level", 128, OverflowError),
        ("level", 1.5, TypeError),
        ("awake", 1, TypeError),
        ("serial", 1, AttributeError),
        ("world", ball, AttributeError),
    ]:
        with pytest.raises(error):
            setattr(ball, name, value)
    with pytest.raises(TypeError, match="needs a native slots_module.Body"):
        ball.join(c.new_row(0))
    with pytest.raises(TypeError, match="needs a box, not NULL"):
        ball.call()
    assert ball.level == -128


@alone
def test_a_base_is_initialised_first_and_destroyed_last(c):
    c.take_events()
    c.Ball()
    assert c.take_events() == "blLB."


@alone
def test_g11_an_owner_edge_is_whole_in_the_destructor_even_on_a_cycle(c):
    world, ball = c.Body(), c.Ball()
    ball.join(world)
    world.other = ball
    del world, ball
    c.take_events()
    gc.collect()
    assert c.take_events() == "LWB.."


@alone
def test_g12_a_detached_destructor_may_wait_for_a_lock_whose_holder_collects(c):
    box, inside = [c.Guarded()], threading.Event()

    def drop():
        inside.wait()
        box.clear()
        return c.take_events()

    def collect():
        inside.set()
        time.sleep(0.05)
        gc.collect()

    faulthandler.dump_traceback_later(20, exit=True)  # nothing else can end a stopped world
    events, _ = race(drop, lambda: c.under_the_mutex(collect))
    faulthandler.cancel_dump_traceback_later()
    assert events == "D"


@alone
def test_g5_boxes_and_attached_destructors_are_released_from_any_thread(c, monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    ref = weakref.ref(value := threading.Event())
    c.release_elsewhere(value)
    c.release_elsewhere(None)
    del value
    assert po.drain(60) and (ref(), reports) == (None, [OSError])


def test_sets_and_the_steps_of_creation(c):
    assert type(c.check_sets()) is po.RefSet


def test_a_wrong_description_is_refused_with_its_reason(c):
    words = [
        "smaller",
        "own types",
        "not go together",
        "must be a bool",
        "same name",
        "twice",
        "not know",
    ]
    assert [word in why for word, why in zip(words, c.refusals(), strict=True)] == [True] * 7


def test_a_write_from_c_is_a_version_error(c):
    x = pt.to_tensor([3.0], stop_gradient=False) + 0
    y = x * x
    c.add_one(x)
    with pytest.raises(RuntimeError, match="version"):
        y.backward()


@alone
@pytest.mark.iterations(1)
def test_a_second_library_gets_the_table_from_a_module(c, compile_source, tmp_path):
    compile_source(NATIVE / "second_library.c", "-shared", "-fPIC", "-o", tmp_path / "second.so")
    second = ctypes.CDLL(str(tmp_path / "second.so"))
    assert second.second_setup(None) == -1
    assert second.second_setup(ctypes.c_void_p(c.table())) == 0
    kept = po.Object()
    assert po.drain(60) and kept and second.second_live_count() == po.live_count()


@alone
@pytest.mark.iterations(1)
def test_the_unstable_header_needs_the_exact_version(build_module, tmp_path):
    build_module("unstable_module.c")
    header = shutil.copytree(po.get_include(), tmp_path / "other") / "pyobjpreserve_unstable.h"
    header.write_text(header.read_text().replace(f'"{po.__version__}"', '"0.0.1"'))
    with pytest.raises(ImportError, match=f"of pyobjpreserve 0.0.1, but {po.__version__} is"):
        build_module("unstable_module.c", header.parent)
