"""live_objects, tracking, why_alive and to_dot."""

import gc
import re
import shutil
import subprocess
import sys
import threading
import types
import uuid
import weakref
from xml.etree import ElementTree

import pytest

import pyobjpreserve as po
from pyobjpreserve import debug
from pyobjpreserve.debug._census import take_census
from pyobjpreserve.debug._heap import Heap
from pyobjpreserve.debug._sites import now
from pyobjpreserve.testing import race


def whole_heap(test):
    alone = pytest.mark.thread_unsafe(reason="walks the whole process")
    return alone(pytest.mark.iterations(1)(test))


class Node(po.Object):
    child = po.Field()
    parent = po.WeakField()


class Slotted:
    __slots__ = ("item",)


NODE = f"{__name__}.Node"


def own_class():
    """A class that no other thread has instances of, and its name in a census."""
    cls = type(f"Own{uuid.uuid4().hex}", (Node,), {"__module__": "made"})
    return cls, f"made.{cls.__name__}"


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture
def app():
    module = sys.modules["kit_app"] = types.ModuleType("kit_app")
    yield module
    del sys.modules["kit_app"]
    vars(module).clear()


def reasons(obj):
    return [re.sub(r"\n +", " | ", part) for part in debug.why_alive(obj).split("\n- ")[1:]]


def paths(ref):
    """The reasons, less the variable of the function above."""
    return [reason for reason in reasons(ref()) if reason != "variable obj of reasons()"]


def test_live_objects_counts_by_class_and_site():
    cls, name = own_class()
    assert name not in debug.live_objects()
    with debug.tracking():
        twice = next_line()
        kept = po.RefList([cls(), cls()])
        with debug.tracking():
            pass
        once = next_line()
        kept.append(cls())
    found = debug.live_objects()
    assert found[name] == 3
    assert found.sites[name] == {twice: 2, once: 1}
    assert f"3 {name}\n    2 made in {twice}\n    1 made in {once}" in str(found)


def test_sites_are_right_while_threads_make_objects_and_begin_tracking():
    cls, name = own_class()
    kept = po.RefList()

    def restart():
        with debug.tracking():
            pass

    with debug.tracking():
        first = next_line()
        one = [lambda: kept.append(cls())]
        second = next_line()
        two = [lambda: kept.append(cls())]
        race(*one, *two, restart, rounds=100)
    assert debug.live_objects().sites[name] == {first: 100, second: 100}


@whole_heap
def test_live_objects_adds_up_to_live_count():
    ref = po.Ref(Node())
    gc.collect()
    assert sum(debug.live_objects().values()) == po.live_count()
    assert debug.live_objects()[NODE] >= 1
    ref.reset()


@whole_heap
def test_why_alive_names_python_and_native_steps(app):
    box = Slotted()
    box.item = types.SimpleNamespace(nodes=po.RefList([Node(), Node()]))
    box.item.nodes[1].child = Node()
    box.item.nodes[1].child.note = (0, Node())
    ref = weakref.ref(box.item.nodes[1].child.note[1])
    app.cache = {"key": [None, box]}
    del box
    assert paths(ref) == [
        f"module kit_app | .cache -> dict | ['key'] -> list | [1] -> {__name__}.Slotted"
        " | .item -> types.SimpleNamespace | .nodes -> pyobjpreserve.RefList"
        f" | [1] (native) -> {NODE} | .child (native) -> {NODE} | .note -> tuple | [1] -> {NODE}"
    ]


@whole_heap
def test_why_alive_gives_each_holder_but_no_weak_one(app):
    app.direct = Node()
    app.ref = po.Ref(app.direct)
    app.watcher = Node()
    app.watcher.parent = app.direct
    local = Node()
    local.child = app.direct
    app.direct.child = Node()
    app.direct.child.back = app.direct
    here = "test_why_alive_gives_each_holder_but_no_weak_one()"
    assert paths(weakref.ref(app.direct)) == [
        f"module kit_app | .direct -> {NODE}",
        f"variable local of {here} -> {NODE} | .child (native) -> {NODE}",
        f"module kit_app | .ref -> pyobjpreserve.Ref | .target (native) -> {NODE}",
        f"a cycle -> {NODE} | .child (native) -> {NODE} | .back -> {NODE}",
    ]


@whole_heap
def test_why_alive_sees_through_user_data():
    ref = weakref.ref(node := Node())
    pointer = po.userdata.new([node])
    del node
    found = paths(ref)
    po.userdata.release(pointer)
    box = "pyobjpreserve._runtime.Box"
    assert found == [f"1 reference from C code -> {box} | -> list | [0] -> {NODE}"]


@whole_heap
def test_a_heap_does_not_take_a_new_ref_for_one_that_died_at_its_address():
    refs = [po.Ref(Node()) for _ in range(100)]
    heap = Heap()
    refs[:] = [None] * 100
    refs[:] = [po.Ref(Node()) for _ in range(100)]
    assert heap.reachable(refs, avoid=lambda node: isinstance(node, type)) == set()


@whole_heap
def test_a_heap_does_not_take_a_new_object_for_one_that_died_at_its_address():
    with debug.tracking():
        start, nodes = now(), [Node() for _ in range(100)]
        earlier = take_census(since=start)
        del nodes[1:]
        now()
        nodes += [Node() for _ in range(100)]
        assert sum(map(Heap().still_has, earlier)) == 1


@whole_heap
def test_why_alive_admits_holders_it_cannot_see():
    made, done, refs = threading.Event(), threading.Event(), []

    def hold():
        top = Node()
        top.child = Node()
        refs.extend([weakref.ref(top), weakref.ref(top.child)])
        made.set()
        done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        made.wait()
        (path,) = paths(refs[1])
        assert path.startswith("something unseen")
        assert path.endswith(f"-> {NODE} | .child (native) -> {NODE}")
        text = debug.why_alive(refs[0]())  # not in the assert, which would give it a variable
        assert "- something unseen" in text
    finally:
        done.set()
        thread.join()


@whole_heap
def test_why_alive_shortens_long_paths_and_many_holders(app):
    app.head = tail = Node()
    for _ in range(3000):
        tail.child = Node()
        tail = tail.child
    app.many = [[tail] for _ in range(3)]
    ref = weakref.ref(tail)
    del tail
    assert "| ... 2977 more steps |" in paths(ref)[-1]
    app.many += [[ref()] for _ in range(10)]
    assert paths(ref)[-1] == "9 more holders"


@whole_heap
def test_why_alive_runs_none_of_the_holders_code(app):
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

        def __repr__(self):
            raise AssertionError("repr")

    holder = Touchy()
    holder.item = node = Node()
    app.table = {Touchy(): holder}
    ref = weakref.ref(node)
    del holder, node
    (path,) = paths(ref)
    assert re.search(r"\[<.*Touchy>\] -> .*Touchy \| \.item -> ", path)


@whole_heap
def test_why_alive_while_another_thread_changes_the_graph(app):
    app.node, app.items = Node(), po.RefList()
    done = threading.Event()

    def churn():
        while not done.is_set():
            app.items.append(Node())
            app.items[0].child = app.node
            app.spare = tuple(Node() for _ in range(20))
            app.items.clear()

    def ask():
        try:
            return [paths(weakref.ref(app.node)) for _ in range(2)]
        finally:
            done.set()

    for answer in race(ask, churn)[0]:
        assert f"module kit_app | .node -> {NODE}" in answer


def test_to_dot_draws_counts_and_each_kind_of_edge():
    top = Node()
    top.child = po.RefList([Node()])
    top.child[0].parent = top
    top.favourite = top.child[0]
    # A census or a collection on another thread holds objects for a moment.
    assert re.sub(r"strong \d", "strong N", debug.to_dot(top)).splitlines()[2:] == [
        r'  n0 [label="Node\nstrong N, weak 1"];',
        '  n0 -> n1 [label="child"];',
        '  n0 -> n2 [label="favourite", style=dotted];',
        r'  n1 [label="RefList\nstrong N, weak 0"];',
        '  n1 -> n2 [label="[0]"];',
        r'  n2 [label="Node\nstrong N, weak 0"];',
        '  n2 -> n0 [label="parent", style=dashed];',
        "}",
    ]


def test_to_dot_needs_no_recursion():
    head = tail = Node()
    for _ in range(1500):
        tail.child = Node()
        tail = tail.child
    assert debug.to_dot(head).count(" -> ") == 1500


NASTY = 'a"]; evil [x="\\N &amp; <b>\n\\'


def nasty_graph():
    node = type(NASTY, (Node,), {})()
    setattr(node, NASTY + "\ud800", Node())
    return debug.to_dot(node)


def test_to_dot_escapes_names():
    assert r'n0 [label="a\"]; evil [x=\"\\N &amp;amp; <b>\\n\\\nstrong' in nasty_graph()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.thread_unsafe(reason="starts a subprocess")
@pytest.mark.iterations(1)
def test_graphviz_shows_names_as_they_are():
    svg = subprocess.check_output(["dot", "-Tsvg"], input=nasty_graph().encode())
    texts = [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]
    shown = NASTY.replace("\n", r"\n")
    expected = [shown, "strong 1, weak 0", "Node", "strong 1, weak 0", shown + r"\ud800"]
    assert texts == expected


@pytest.mark.parametrize("function", [debug.why_alive, debug.to_dot])
@pytest.mark.parametrize("value", [None, 3, Node, weakref.ref(Node)])
def test_only_objects_are_accepted(function, value):
    with pytest.raises(TypeError, match=f"{function.__name__}.*Object, not {type(value).__name__}"):
        function(value)
