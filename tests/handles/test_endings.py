"""G13 as a matrix: each way in which a handle can end, against each thing that `free` may need."""

import os
import sys

import pytest

from stress.strict import WAYS

pytestmark = [pytest.mark.thread_unsafe(reason="starts a process"), pytest.mark.iterations(1)]

# Each need reports one word while `free` runs. The library itself checks the buffer, the item, the
# owner and that nothing is freed twice, and the last free reports its count.
PROGRAM = """
import atexit, ctypes, gc, os, signal, sys, threading
def say(word):
    os.write(1, f"{word} ".encode())
atexit.register(lambda: held and say("atexit" if not held[0].closed else "closed-too-early"))
import pyobjpreserve as po
from pyobjpreserve import bind
from stress.strict import library

c = library(sys.argv[1])
lib, GLOBAL = c.lib, "global"
raw = lambda f: bind.function(f)  # which gives an int its 64 bits where there are no argtypes
log = open("log", "w")

def free_in_python(pointer):
    c.lib.node_free(pointer)
    say(GLOBAL)
    open("opened", "w").close()

def new(owner=None):
    with owner.borrow() if owner else open(os.devnull) as parent:
        pointer = lib.node_new(parent if owner else c.null)
    return ctypes.c_void_p(pointer) if isinstance(pointer, int) else pointer

class Node(po.Handle, free=lib.node_free):
    items = po.Field()
    label = "class"
    def __init__(self, owner=None):
        super().__init__(new(owner), owner)
class Slotted(Node):
    __slots__ = ("word",)
class InPython(Node, free=free_in_python): pass
class Last(Node, free=lambda p: (lib.node_free(p), say(f"misuses={lib.misuses()}"))): pass

@c.callback
def module_sink(pointer):
    found = Node.find(pointer)
    say(f"{found.word} {found.label} find")
    log.write("flushed")
    return 0

class User:
    def __del__(self):
        if not self.handle.closed or EXPLICIT:
            say("finalizer")

def build():
    world = Last()
    top = Node(world)
    item, box = Node(top), Node(top)
    box.items = po.RefSet([item])
    lib.node_hold(box.pointer, item.pointer)
    buffered, called, found = Node(top), Node(top), Slotted(top)
    buffered.buffer = c.buffer(b"buffer")
    lib.node_set_buffer(buffered.pointer, buffered.buffer)
    called.sink = c.callback(lambda _: say("attribute") or 0)
    lib.node_set_sink(called.pointer, called.sink)
    found.word = "slot"
    lib.node_set_sink(found.pointer, module_sink)
    user = User()
    user.handle = buffered
    return [top, item, box, buffered, called, found, InPython(top), user]

held, EXPLICIT = build(), True
"""
NEEDS = {"attribute", "slot", "class", "find", "global", "finalizer", "misuses=0"}
ENDINGS = {
    "close": "for each in held[-2::-1]: each.close()\ndel each\nheld.clear()",
    "items first": "for each in held[1:-1]: each.close()\ndel each\nheld.clear()",
    "with": "with held[0]: pass\nheld.clear()",
    "the owner's close": "held[0].owner.close()\nheld.clear()",
    "an exception": """
        try:
            with held[0]: 1 / 0
        except ZeroDivisionError: held.clear()
    """,
    "a drop while an exception unwinds": """
        EXPLICIT = False
        try: [[held.pop() for _ in range(len(held))], 1 / 0]
        except ZeroDivisionError: pass
    """,
    "a drop": "EXPLICIT = False\nheld.clear()",
    "a drop on another thread": """
        EXPLICIT = False
        (thread := threading.Thread(target=held.clear)).start()
        thread.join()
    """,
    "a drop at the recursion limit": """
        def dive():
            try: dive()
            except RecursionError: held.clear()
        held.pop()
        dive()
    """,
    "garbage": """
        EXPLICIT = False
        for each in held: each.everything = held[:]
        del each
        held.clear()
        gc.collect()
        assert (lib.nodes_alive(), po.live_count()) == (0, 0)
    """,
    "garbage with no callbacks": """
        gc.callbacks.clear()
        held[3].everything = held[2:]
        held[2].items.clear()
        lib.node_let_go(held[2].pointer, held[1].pointer)
        held.clear()
        gc.collect()
    """,
    "a release by C": """
        EXPLICIT = False
        pointer = po.userdata.new(held[:])
        held.clear()
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(po.userdata.RELEASE)(pointer)
        po.drain(60)
        gc.collect()
    """,
    "a fork that exits": """
        if not os.fork():
            held.pop().__class__ = type("Silent", (), {})
            held[3].me = held[3]
            del held[3:]
            gc.collect()
            kept = held.pop(0)
            held.clear()
            sys.exit()
        assert os.wait()[1] == 0 and lib.nodes_alive() == 8
        held.clear()
    """,
}
AT_EXIT = {
    "exit": "",
    "exit, by an exception": "sys.excepthook = lambda *_: None\nsys.exit()",
    "exit, as garbage": "held[0].everything = held",
    "exit, held by C": "po.userdata.new(held)",
    "exit, beside a daemon thread": """
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """,
}


@pytest.mark.parametrize("way", [way for way in WAYS if "without" not in way])
@pytest.mark.parametrize("ending", [*ENDINGS, *AT_EXIT])
def test_g13_free_has_all_that_it_needs(run, tmp_path, way, ending):
    if "fork" in ending and not hasattr(os, "fork"):
        pytest.skip("there is no fork() here")
    at_exit = ending in AT_EXIT
    end = ["EXPLICIT = False", AT_EXIT[ending]] if at_exit else [ENDINGS[ending], "log.close()"]
    words = run(PROGRAM, *end, "say('end')", arguments=[way]).split()
    words = [word for word in words if word != "end" or not at_exit]
    if "daemon" in ending and sys.version_info < (3, 14) and "finalizer" not in words:
        words.append("finalizer")  # 3.13t then never frees a class, nor finalizes its globals
    assert sorted(words) == sorted(NEEDS | {"atexit" if at_exit else "end"})
    assert at_exit or words[-1] == "end"
    assert (tmp_path / "log").read_text() == "flushed"


@pytest.mark.skipif(sys.platform == "win32", reason="it raises SIGUSR1")
@pytest.mark.parametrize("number", ["SIGINT", "SIGUSR1"])
def test_g13_a_ctrl_c_at_any_bytecode_skips_no_free_and_is_not_lost(run, number):
    program = f"""
        import gc, itertools, signal, sys
        import pyobjpreserve as po
        from pyobjpreserve import bind
        from stress.strict import WAYS, binding

        c, monitoring = binding.make(WAYS[-1]), sys.monitoring
        signal.signal(signal.{number}, signal.default_int_handler)
        sink = c.callback(bind.callback(error=0)(lambda _: heard.append(1) or 0))

        class InPython(c.Node, free=lambda pointer: c.lib.node_free(pointer)):
            items = po.Field()
            def close(self):
                super().close()

        def close(held): held[0].close()
        def leave_with(held):
            with held[0]: pass
        def drop(held): held.clear()
        def consume(held): held[0].finish(0)
        def fail(held): held[0].child(1)
        def keep(held): held[0].set_buffer(c.buffer(b"buffer"))
        def collect(held):
            held[0].all = held[:]
            held.clear()
            gc.collect()

        def step(code, offset):
            global countdown
            if code.co_name != "<module>" and (countdown := countdown - 1) == 0:
                signal.raise_signal(signal.{number})

        def attempt(ending, held):
            monitoring.set_events(3, monitoring.events.INSTRUCTION)
            ending(held)
            (lambda: None)()
            monitoring.set_events(3, 0)

        gc.freeze()
        gc.disable()
        monitoring.use_tool_id(3, "test")
        monitoring.register_callback(3, monitoring.events.INSTRUCTION, step)
        for ending in close, leave_with, drop, consume, fail, keep, collect:
            # All of the first steps, and then enough to meet each loop.
            for nth in itertools.chain(range(1, 120), itertools.count(120, 37)):
                heard, held = [], [InPython(None)]
                held += InPython(held[0]), InPython(held[0]), c.Node(held[0])
                held[1].items, held[2].items = held[2], held[1]
                held[3].set_sink(sink)
                countdown, interrupted = nth, False
                try:
                    attempt(ending, held)
                except (KeyboardInterrupt, OSError) as error:
                    monitoring.set_events(3, 0)
                    interrupted = type(error) is KeyboardInterrupt
                assert interrupted == (countdown <= 0), (ending, nth)
                held.clear()
                gc.collect()
                assert (c.lib.nodes_alive(), c.lib.misuses(), heard) == (0, 0, [1]), (ending, nth)
                assert signal.getsignal(signal.{number}) is signal.default_int_handler
                if not interrupted:
                    break
            print(nth > 5, end=" ")
    """
    assert run(program).split() == ["True"] * 7


@pytest.mark.parametrize("holder", ["po.userdata.new(lambda: None)", "h = Slow(1)"])
def test_a_file_that_has_nothing_to_do_with_handles_is_flushed_at_exit(run, tmp_path, holder):
    run(
        "import pyobjpreserve as po\nclass Slow(po.Handle, free=lambda _: None): pass",
        holder,
        "log = open('log', 'w')\nlog.write('results')",
    )
    assert (tmp_path / "log").read_text() == "results"


def test_a_buffer_in_front_of_a_handle_is_flushed_first_at_exit(run):
    program = """
        import io, os
        import pyobjpreserve as po
        class Stream(po.Handle, free=lambda _: os.write(1, b" freed")): pass
        class Raw(io.RawIOBase):
            stream = Stream(1)
            def writable(self): return True
            def write(self, data): return self.stream.pointer and os.write(1, data)
        out = io.TextIOWrapper(io.BufferedWriter(Raw()))
        out.write("text")
    """
    assert run(program) == "text freed"


@pytest.mark.parametrize("use", ["with h.borrow():", "if pointer := h.pointer:"])
def test_a_pointer_that_a_daemon_thread_is_using_is_not_freed_at_exit(run, use):
    program = f"""
        import os, threading
        import pyobjpreserve as po
        class Said(po.Handle, free=lambda pointer: os.write(1, b"%d" % pointer)): pass
        def work(h, idle):
            {use}
                inside.set()
                threading.Event().wait()
        inside = threading.Event()
        threading.Thread(target=work, args=(Said(1, Said(2)), Said(3)), daemon=True).start()
        inside.wait()
    """
    assert run(program) == "3"


def test_the_exit_does_not_stop_the_world_beside_a_daemon_thread(run):
    """On a busy machine, that crashed 3.13t about one time in two."""
    program = """
        import sys, threading
        import pyobjpreserve
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and print("stopped"))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    assert run(program) == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
def test_a_child_of_fork_does_not_spare_a_pointer_for_its_parents_threads(run):
    program = """
        import os, threading
        import pyobjpreserve as po
        class Said(po.Handle, free=lambda pointer: os.write(1, b"%d" % pointer)): pass
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        if os.fork():
            assert os.wait()[1] == 0
        else:
            po.userdata.new(Said(1).pointer)
    """
    assert run(program) == "1"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="cffi does not support free-threaded 3.13")
def test_a_library_that_cffi_closes_stays_loaded_for_free(run):
    program = """
        import cffi
        import pyobjpreserve as po
        from stress.strict import FLAGS, HERE, build
        ffi = cffi.FFI()
        ffi.cdef("void *block_new(void); void block_free(void *);")
        lib = ffi.dlopen(str(build("strict", [HERE / "strict.c"], FLAGS)))
        class Block(po.Handle, free=lib.block_free): pass
        block = Block(lib.block_new())
        ffi.dlclose(lib)
        block.close()
    """
    assert run(program) == ""


@pytest.mark.parametrize(
    "trouble",
    [
        "gc.set_debug(gc.DEBUG_SAVEALL)",
        "h = Local(1); (t := threading.Thread(target=globals().pop, args='h')).start(); t.join()",
        """
        stop = lambda phase, _: threading.current_thread().daemon and (inside.set(), never.wait())
        inside, never = threading.Event(), threading.Event()
        gc.callbacks.append(stop)
        threading.Thread(target=gc.collect, daemon=True).start()
        inside.wait()
        """,
    ],
    ids=["garbage is saved", "left to the main thread", "a collection never ends"],
)
def test_a_handle_is_freed_at_exit_even_so(run, trouble):
    program = """
        import gc, threading
        import pyobjpreserve as po
        class Said(po.Handle, free=lambda pointer: print("freed")): pass
        class Local(Said, threads="creator"): pass
    """
    assert run(program, "h = Said(1)" * ("Local" not in trouble), trouble) == "freed"


def test_a_finalizer_that_reads_a_view_through_numpy_runs_before_the_free_at_exit(run):
    program = """
        import ctypes, numpy
        import pyobjpreserve as po
        class Said(po.Handle, free=lambda _: print("freed")): pass
        Reader = type("Reader", (), {"__del__": eval("lambda self: print(self.array[0])", {})})
        reader, h = Reader(), Said(ctypes.c_char_p(b"A"))
        reader.array = numpy.asarray(po.bind.view(h, h.pointer, 1))[:]
    """
    assert run(program).split() == ["65", "freed"]
