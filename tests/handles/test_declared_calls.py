"""What a declared call does on one thread, through each kind of cffi and ctypes."""

import ctypes
import dataclasses
import gc
import inspect
import sys
import weakref
from typing import Self

import pytest

import pyobjpreserve as po
from pyobjpreserve import bind, debug
from stress.strict.binding import ok

collects = pytest.mark.thread_unsafe(reason="drives the collector")


def test_a_constructor_takes_the_first_handle_for_its_owner(c):
    child = c.Node(parent := c.Node(None))
    serials = child.serial, parent.serial
    assert (child.owner, parent.owner, child.use(), child.use_with(None)) == (parent, None, 7, 0)
    del parent, child
    assert 0 < c.lib.freed_at(serials[0]) < c.lib.freed_at(serials[1])


def test_outputs_become_the_result(c):
    node = c.Node(None)
    child = node.child(0)
    assert (type(child), child.owner, node.measure()) == (c.Node, node, (3, 4.5))
    roles = ..., bind.out(c.int_type, returns=str), bind.out(c.double_type)
    assert bind.function(c.lib.node_measure, *roles, returns=list)(node) == ["3", 4.5]
    assert bind.function(c.lib.node_use, returns=str)(node) == "7"


def test_a_failed_check_frees_the_new_pointer(c):
    seen = []

    def refuse(status, *arguments):
        seen.append((status, arguments))
        raise KeyError

    class Opened(c.Node, free=lambda pointer: (c.lib.node_free(pointer), seen.append("freed"))):
        __init__ = bind.constructor(c.lib.node_open, ..., ..., bind.out, check=refuse)

    with pytest.raises(KeyError):
        Opened(parent := c.Node(None), 5)
    assert seen == [(5, (parent, 5)), "freed"]
    for status in 1, -1:  # with and without a pointer
        with pytest.raises(OSError):
            parent.child(status)
    parent.finish(0)  # the library would count a child that was left
    seen.clear()


def test_null_is_none_or_for_a_constructor_an_error(c):
    class Opened(c.Node):
        __init__ = bind.constructor(c.lib.node_open, ..., ..., bind.out)

    node = c.Node(None)
    for result in bind.new(c.Node), bind.part(c.Node), bind.part(lambda _: 1 / 0):
        assert bind.function(c.lib.node_parent, returns=result)(node) is None
    with pytest.raises(ValueError, match=r"Opened.__init__\(\) got a NULL pointer"):
        Opened(None, -1)


def test_a_part_has_one_handle_keeps_its_owner_and_is_never_freed(c):
    as_node = bind.function(c.lib.node_part, returns=bind.part(lambda pointer: c.Node))
    part = as_node(c.Node(None))
    assert as_node(part.owner) is part and part.owner.use() == 7
    with pytest.raises(ValueError, match="it is a part of its owner"):
        part.finish(0)
    part.owner.close()
    assert part.closed


def test_the_owner_of_a_result_can_be_chosen(c):
    class Top(c.Node):
        pass

    leaf, other = c.Node(c.Node(top := Top(None))), c.Node(None)
    for owner, expected in (None, None), (1, other), (Top, top):
        make = bind.function(lambda *_: c.lib.block_new(), returns=bind.new(Block(c), owner=owner))
        assert make(leaf, other).owner is expected
    with pytest.raises(TypeError, match="needs a handle that a Top owns"):
        make(other)


def Block(c):
    return type("Block", (po.Handle,), {}, free=c.lib.block_free)


def test_a_library_with_its_own_counts(c):
    class Counted(po.Handle, free=c.lib.node_unref, retain=c.lib.node_ref):
        __init__ = bind.constructor(c.lib.node_new)
        again = bind.function(c.lib.node_ref, returns=bind.new(Self, owner=None))
        parent = property(bind.function(c.lib.node_parent, returns=bind.retained(Self)))
        count = property(bind.function(c.lib.node_count))

    child = Counted(parent := Counted(None))
    assert child.again() is child and child.parent is parent
    assert (child.count, parent.count) == (1, 1)


def test_above_passes_the_context_to_calls_and_to_free(c):
    class Context(c.Node):
        pass

    class Inner(c.Node, free=bind.function(c.lib.node_free_in, bind.above(Context), ...)):
        with_context = bind.function(c.lib.node_use_two, bind.above(Context), ...)

    inner = Inner(c.Node(Context(None)))
    serial = inner.serial
    assert inner.with_context() == 1
    inner.owner.owner.close()
    assert c.lib.freed_at(serial)


def test_a_declared_free_reports_its_failure_to_close(c):
    class Failing(c.Node, free=bind.function(c.lib.node_free, check=lambda _, node: ok(28))):
        pass

    with pytest.raises(OSError, match="28"), Failing(None):
        pass


@pytest.mark.parametrize("status", [0, 1])
def test_a_consumed_handle_is_closed_with_no_free_after_what_it_owns(c, status):
    child = c.Node(node := c.Node(c.Node(None)))
    serials = child.serial, node.serial
    try:
        node.finish(status)
    except OSError:
        assert status
    assert node.closed and child.closed and node.owner.use() == 7
    assert 0 < c.lib.freed_at(serials[0]) < c.lib.freed_at(serials[1])
    with pytest.raises(ValueError, match=r"Node.finish\(\) argument 1: this Node is closed"):
        node.finish(0)


def test_a_consuming_call_may_give_the_same_address_back(c):
    old = c.Node(parent := c.Node(None))
    new = old.resize()
    assert (old.closed, new.use(), new.owner) == (True, 7, parent)


def test_a_consuming_call_that_never_reaches_c_leaks_nothing(c):
    serial = (node := c.Node(None)).serial
    with pytest.raises((TypeError, ctypes.ArgumentError)):
        node.finish(object())
    assert node.closed and c.lib.freed_at(serial)


def test_a_handle_that_is_in_use_is_not_consumed(c):
    child, holder = c.Node(node := c.Node(None)), c.Node(None)
    for used in node, child:
        with bind.view(used, used.data(), 4), pytest.raises(BufferError, match="a view"):
            node.finish(0)
        with used.borrow(), pytest.raises(RuntimeError, match="this thread is using it"):
            node.finish(0)
        with pytest.raises(RuntimeError, match="this thread is using it"):
            used.call(c.callback(bind.callback(error=0)(lambda _: node.finish(0))))
    holder.hold(node)
    with pytest.raises(ValueError, match="another handle holds it"):
        node.finish(0)
    holder.let_go(node)
    assert child.use() == 7
    node.finish(0)


def test_a_view_holds_off_the_free(c):
    with c.Node(None) as node:
        serial, view = node.serial, bind.view(node, node.data(), 4, writable=True)
        assert bind.view(node, node.data(), 4).readonly and bind.view(node, None, 0) == b""
        for pointer, size in (node.data(), -1), (None, 1):
            with pytest.raises(ValueError, match="cannot show"):
                bind.view(node, pointer, size)
    tail, view[0] = view[1:], ord("D")
    del view
    assert tail == b"ata" and not c.lib.freed_at(serial)
    tail.release()
    assert c.lib.freed_at(serial)
    with pytest.raises(ValueError, match="closed"):
        bind.view(node, 1, 1)


@collects
def test_garbage_with_a_view_a_borrow_and_a_kept_callback_goes_in_one_collection(c):
    gc.collect()
    node, heard = c.Node(None), []
    node.view, node.borrowed = bind.view(node, node.data(), 4), node.borrow(lock=True)
    node.borrowed.__enter__()
    node.set_sink(c.callback(lambda _, node=node: heard.append(node.note) or 0))
    node.note, before = "whole", po.live_count()
    del node
    gc.collect()
    assert (heard, before - po.live_count()) == (["whole"], 2)


def test_what_is_kept_lives_until_it_is_replaced_released_or_its_keeper_is_freed(c):
    node, item, buffers = c.Node(None), c.Node(None), [c.buffer(b"buffer") for _ in range(2)]
    refs, serial = [*map(weakref.ref, buffers)], item.serial
    while buffers:
        node.set_buffer(buffers.pop())
    assert [ref() is None for ref in refs] == [False, True]
    node.hold(item)
    node.hold(item)
    node.let_go(item)
    item.close()
    assert node.use() == 7 and not c.lib.freed_at(serial)
    node.close()
    assert refs[0]() is None and c.lib.freed_at(serial)
    with pytest.raises(TypeError, match="only a passing copy of a str"):
        c.Node(None).set_buffer("buffer")


def test_a_new_handle_keeps_the_arguments_of_the_call_that_made_it(one):
    class Holder(one.Node):
        __init__ = bind.constructor(lambda item: one.lib.node_new(one.null), bind.kept)

    ref = weakref.ref(buffer := one.buffer(b"x"))
    holder = Holder(buffer)
    del buffer
    assert ref() is not None
    holder.close()
    assert ref() is None


@collects
def test_the_finalizer_of_what_is_kept_runs_after_the_free_in_garbage_too(one):
    order = []

    class File:
        def __del__(self):
            order.append("file")

    class Writer(po.Handle, free=lambda _: order.append("free")):
        use = bind.function(lambda *_: None, ..., bind.kept)

    writer = Writer(1)
    writer.use(File())
    writer.me = writer
    del writer
    gc.collect()
    assert order == ["free", "file"]


def test_the_exception_of_a_callback_comes_out_of_the_call_or_the_close(c):
    seen, node = [], c.Node(None)

    @bind.callback(error=-5)
    def failing(pointer):
        """Its docstring."""
        raise KeyError("mine")

    call = bind.function(lambda *arguments: seen.append(c.lib.node_call(*arguments)))
    with pytest.raises(KeyError, match="mine"):
        call(node, c.callback(failing))
    assert (seen, failing.__name__, failing.__doc__) == ([-5], "failing", "Its docstring.")
    node.set_sink(c.callback(failing))
    with pytest.raises(KeyError, match="mine"):
        node.close()


@pytest.mark.thread_unsafe(reason="replaces a hook")
def test_the_exception_of_a_callback_outside_any_call_is_unraisable(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    assert bind.callback(error=3)(lambda: 1 / 0)() == 3 and reports == [ZeroDivisionError]


def test_a_drop_in_a_callback_is_freed_when_the_call_ends_and_a_close_at_once(c):
    node = c.Node(None)
    children = [c.Node(node), c.Node(node)]
    serials = [each.serial for each in children]

    def inside(_):
        children.pop().close()
        children.clear()
        node.close()
        return sum(bool(c.lib.freed_at(each)) << i for i, each in enumerate(serials))

    assert node.call(c.callback(inside)) == 2 and c.lib.freed_at(serials[0])


def test_misuse_names_the_function_and_the_argument(c):
    node, closed, other = c.Node(None), c.Node(None), Block(c)(c.lib.block_new())
    closed.close()
    blank = c.Node.__new__(c.Node)
    for call, error, message in [
        (lambda: node.use_with(other), TypeError, r"use_with\(\) argument 2 must be Node or None"),
        (lambda: c.Node.use(other), TypeError, r"Node.use\(\) argument 1 must be Node, not Block"),
        (lambda: c.Node.serial.fget(5), TypeError, r"Node.serial\(\) argument 1 must be Node"),
        (lambda: node.hold(None), TypeError, "argument 2 must be Node, not NoneType"),
        (lambda: node.use_with(closed), ValueError, "argument 2: this Node is closed"),
        (lambda: c.Node(closed), ValueError, r"__init__\(\) argument 1: this Node is closed"),
        (lambda: blank.use(), ValueError, "argument 1: this Node has no pointer"),
        (lambda: node.use_with(), TypeError, r"use_with\(\) takes .*2 arguments \(1 given\)"),
        (lambda: node.use(*range(40)), TypeError, r"use\(\) takes .* \(41 given\)"),
        (lambda: node.use(x=1), TypeError, "no keyword arguments"),
        (lambda: node.__init__(None), ValueError, "given a pointer already"),
        (lambda: c.Node.__init__(other, None), TypeError, "must be called on a Node"),
        (lambda: c.Node.__init__(), TypeError, "must be called on a Node"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert node.use() == 7


def test_a_declaration_that_cannot_work_fails_when_it_is_made(one):
    lib, Node = one.lib, one.Node
    bare = ctypes.CDLL(None if sys.platform != "win32" else "msvcrt").malloc
    for declare, message in [
        (lambda: bind.function(5), "must be callable"),
        (lambda: bind.function(bare, int), "is no role"),
        (lambda: bind.function(bare, Node | one.Part), "is no role"),
        (lambda: bind.function(bare, *[...] * 33), "at most 32"),
        (lambda: bind.function(bare, check=1), "check= must be callable"),
        (lambda: bind.function(bare, returns=Node), r"needs a function, bind.new\(C\)"),
        (lambda: bind.constructor(bare), "it is a c_int, so set restype"),
        (lambda: bind.function(len, bind.out), "needs a function of cffi or ctypes"),
        (lambda: bind.function(lib.node_use, returns=bind.new(Node)), "cannot stand for its"),
        (lambda: bind.constructor(lib.node_measure, ..., bind.out, bind.out), "several outputs"),
        (lambda: bind.function(lib.node_new, returns=bind.retained(Node)), "with retain="),
        (lambda: bind.function(lib.node_new, returns=bind.new(Node, owner=40)), "no argument"),
        (lambda: bind.new(int), "needs a subclass of Handle"),
        (lambda: bind.above(int), "needs a subclass of Handle"),
        (lambda: bind.consumed(slot=1), "slot= is for bind.kept"),
        (lambda: type("C", (Node,), {"f": bind.function(bare, one.Part)}), "self is a C"),
        (lambda: type("C", (Node,), {}, free=bind.function(bare, ..., ...)), "given one handle"),
        (lambda: type("C", (), {"__init__": bind.constructor(len)}), "subclass of Handle"),
    ]:
        with pytest.raises(TypeError, match=message):
            declare()
    with pytest.raises(ValueError, match="threads= must be one of"):
        type("C", (Node,), {}, threads="any")


@pytest.mark.parametrize(
    "c", ["ctypes", *["cffi API"] * (sys.version_info >= (3, 14))], indirect=True
)
def test_a_declaration_is_checked_against_a_signature_where_there_is_one(c):
    for declare, message in [
        (lambda: bind.function(c.lib.node_use, ..., ...), "2 roles, but C takes 1"),
        (lambda: bind.function(c.lib.node_finish, ..., bind.out), "stands for a pointer"),
        (lambda: type("C", (c.Node,), {"f": bind.function(c.lib.misuses)}), "the handle itself"),
    ]:
        with pytest.raises(TypeError, match=message):
            declare()
    assert str(inspect.signature(c.Node.child)) == "(self, arg2, /)"
    assert (c.Node.use.__name__, c.Node.use.__qualname__) == ("use", "Node.use")
    assert "node_use" in c.Node.use.__doc__ and "node_new" in c.Node.__init__.__doc__


def test_a_pointer_in_another_form_is_converted(c):
    with c.Node(None) as node:
        address = node._open_address()
        for form in int, ctypes.c_void_p:
            alias = type("Alias", (po.Handle,), {"use": bind.function(c.lib.node_use)})
            assert alias(form(address)).use() == 7


def test_a_class_that_is_made_again_keeps_its_methods(one):
    @dataclasses.dataclass(slots=True, init=False, eq=False)
    class Slotted(one.Node):
        size: int
        again = bind.function(one.lib.node_use)

    assert Slotted(None).again() == 7


@pytest.mark.thread_unsafe(reason="walks the heap")
def test_why_alive_names_what_holds_off_a_free(one):
    child, said = one.Node(node := one.Node(None)), []
    view = bind.view(child, child.data(), 4)
    child.call(one.callback(lambda _: said.append(debug.why_alive(child)) or 0))
    assert "a declared call on it; the latest was Node.call()" in said[0]
    node.close()
    assert "held off by:\n- a view of the memory of" in debug.why_alive(node)
    view.release()
    assert "held off" not in debug.why_alive(node)


def test_what_a_part_keeps_lives_as_long_as_its_owner(one):
    class Part(po.Handle):
        use = bind.function(lambda *_: None, ..., bind.kept(slot="only"))

    part, node = bind.function(lambda _, at: at, returns=bind.part(Part)), one.Node(None)
    refs = []
    for address in 1, 2, 1:
        refs.append(weakref.ref(buffer := one.buffer(b"x")))
        part(node, address).use(buffer)
    del buffer
    assert [ref() is None for ref in refs] == [True, False, False]
    node.close()
    assert not any(ref() for ref in refs)


def test_what_a_consumed_handle_kept_passes_to_the_one_that_takes_it_over(one):
    node, item = one.Node(None), one.Node(None)
    node.set_buffer(one.buffer(b"buffer"))
    node.hold(item)
    node = node.resize()
    serial = item.serial
    item.close()
    assert node.use() == 7 and not one.lib.freed_at(serial)


def test_an_open_owner_holds_off_what_it_keeps_and_a_closed_one_does_not():
    freed = []

    class Thing(po.Handle, free=freed.append):
        add = bind.function(lambda *_: None, ..., bind.kept)

    space = Thing(1)
    space.add(body := Thing(2, space))
    body.close()
    assert freed == []
    space.close()
    assert freed == [2, 1]


def test_a_result_is_freed_before_an_owner_that_was_closed_while_its_source_was_consumed():
    freed = []

    class Thing(po.Handle, free=freed.append, threads="shared"):
        next = bind.function(lambda _: root.close() or 3, bind.consumed, returns=bind.new(Self))

    with pytest.raises(ValueError, match="that was to own the result is closed"):
        Thing(2, root := Thing(1)).next()
    assert freed == [3, 1]
    root = None  # 3.13t never frees the class, whose method refers to it


def test_a_refusal_to_consume_closes_nothing(one):
    child, holder = one.Node(node := one.Node(None)), one.Node(None)
    holder.hold(child)
    with pytest.raises(ValueError, match="another handle holds it, or what it owns"):
        node.finish(0)
    assert child.use() == 7


def test_an_interrupt_is_not_lost_behind_the_error_of_a_callback():
    def throw(error):
        raise error

    inner = bind.callback()(throw)
    for second in inner, throw:
        with pytest.raises(KeyboardInterrupt) as caught:
            bind.function(lambda f: (inner(OSError), f(KeyboardInterrupt)))(second)
        assert type(caught.value.__context__) is OSError


def test_joined_locks_leave_no_reference_behind(one):
    holders, item = [one.Node(None) for _ in range(3)], one.Node(None)
    for holder in holders:
        holder.hold(item)
    root = holders[0]
    del holders, holder, item
    root.close()
    assert po.counts(root).weak == 0


def test_a_function_can_refuse_to_be_called_inside_a_call_on_its_handle(one):
    use, node = bind.function(one.lib.node_use, reentrant=False), one.Node(None)
    assert use(node) == one.Node(node).call(one.callback(lambda _: use(node))) == 7
    with pytest.raises(RuntimeError, match="inside another call on this Node"):
        node.call(one.callback(bind.callback(error=0)(lambda _: use(node))))


def test_a_kept_handle_that_is_closed_can_still_be_released(one):
    node, item = one.Node(None), one.Node(None)
    node.hold(item)
    serial = item.serial
    item.close()
    node.let_go(item)
    assert one.lib.freed_at(serial)
    with pytest.raises(ValueError, match="argument 2: this Node is closed"):
        node.let_go(item)


def test_g14_an_item_that_was_released_can_go_back_into_its_slot(one):
    put = bind.function(one.lib.node_hold, ..., bind.kept(slot="item"))
    node, item = one.Node(None), one.Node(None)
    put(node, item)
    node.let_go(item)
    put(node, item)
    serial = item.serial
    item.close()
    assert not one.lib.freed_at(serial)
    node.close()
    assert one.lib.freed_at(serial)


def test_releasing_a_closed_item_frees_a_kept_child_whose_last_use_ended_meanwhile(one):
    node, item = one.Node(None), one.Node(None)
    child = one.Node(item)
    node.hold(item)
    bind.function(lambda *_: None, ..., bind.kept)(item, child)
    serials, view = (child.serial, item.serial), bind.view(child, child.data(), 4)
    item.close()
    let_go = bind.function(one.lib.node_let_go, ..., bind.released, check=lambda *_: view.release())
    let_go(node, item)
    assert all(map(one.lib.freed_at, serials))


def test_a_free_at_the_end_of_a_call_does_not_wait_for_that_call(run):
    program = """
        import faulthandler
        import pyobjpreserve as po
        from pyobjpreserve import bind

        class Keeper(po.Handle, free=print, threads="shared"):
            add = bind.function(lambda *_: None, ..., bind.kept)
            remove = bind.function(lambda *_: None, ..., bind.released)

        class Item(po.Handle, free=lambda _: keeper.close(wait=True), threads="shared"):
            pass

        faulthandler.dump_traceback_later(20, exit=True)
        keeper, item = Keeper(1), Item(2)
        keeper.add(item)
        item.close()
        keeper.remove(item)
        print("returned")
    """
    assert run(program).split() == ["1", "returned"]
