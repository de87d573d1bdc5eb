"""GObject: a library with its own counts, containers and threads.

A wrapper owns one reference of GObject's. Python's collector sees what a GObject holds, since
signal handlers are an attribute and the items of a store are declared as kept.
"""

import atexit
import ctypes.util
from collections.abc import Callable
from typing import Any, Self

import cffi

import pyobjpreserve as po
from pyobjpreserve import bind

ffi = cffi.FFI()
ffi.cdef("""
    void *g_object_ref(void *);
    void g_object_unref(void *);
    size_t g_object_get_type(void);
    unsigned long g_signal_connect_data(void *, const char *, void *, size_t, void *, int);
    void *g_simple_action_new(const char *name, void *parameter_type);
    void g_action_activate(void *action, void *parameter);
    void *g_list_store_new(size_t item_type);
    void g_list_store_append(void *store, void *item);
    void g_list_store_remove(void *store, unsigned position);
    void g_list_store_remove_all(void *store);
    int g_list_store_find(void *store, void *item, unsigned *position);
    unsigned g_list_model_get_n_items(void *store);
    void *g_list_model_get_item(void *store, unsigned position);
    void *g_thread_new(const char *name, void *function, void *data);
    void *g_thread_self(void);
    void *g_thread_join(void *thread);
    void g_thread_unref(void *thread);
    void *g_main_context_new(void);
    void g_main_context_unref(void *);
    void *g_main_loop_new(void *context, int running);
    void *g_main_loop_get_context(void *loop);
    void g_main_loop_run(void *loop);
    void g_main_loop_quit(void *loop);
    void g_main_loop_unref(void *loop);
    void *g_idle_source_new(void);
    void g_source_set_callback(void *source, int (*)(size_t), size_t data, size_t release);
    unsigned g_source_attach(void *source, void *context);
    void g_source_unref(void *source);
""")
lib = ffi.dlopen(ctypes.util.find_library("gio-2.0") or "gio-2.0")


class Object(po.Handle, free=lib.g_object_unref, retain=lib.g_object_ref, threads="shared"):
    """GObject's counts and signals are thread-safe, so they need no lock."""


class Action(Object):
    _new = bind.constructor(lib.g_simple_action_new)
    _connect = bind.function(lib.g_signal_connect_data)
    _activate = bind.function(lib.g_action_activate)

    def __init__(self, name: str) -> None:
        self.handlers: list[Callable[[Self], object]] = []
        self._new(name.encode(), None)
        self._connect(b"activate", _on_activate, 0, None, 0)

    def activate(self) -> None:
        """Call the handlers. What one of them raises comes out here."""
        self._activate(None)


# The GObject may outlive its wrapper, so it gets one lasting callback that looks for the wrapper.
@ffi.callback("void(void *, void *, void *)")
@bind.callback()
def _on_activate(pointer: Any, parameter: Any, data: Any) -> None:
    if isinstance(action := Object.find(pointer), Action):
        for handler in action.handlers[:]:
            handler(action)


def _free_store(store: Any) -> None:
    # Stores that hold each other also hold each other's GObject counts, and nothing collects those.
    lib.g_list_store_remove_all(store)
    lib.g_object_unref(store)


def _remove(store: Any, item: Any) -> None:
    if not lib.g_list_store_find(store, item, position := ffi.new("unsigned *")):
        raise ValueError("the item is not in the store")
    lib.g_list_store_remove(store, position[0])


def _found(item: Any, *_: Any) -> None:
    if not item:
        raise IndexError("the store has no such item")


class ListStore(Object, free=_free_store, threads="exclusive"):
    __init__ = bind.constructor(lambda: lib.g_list_store_new(lib.g_object_get_type()))
    __len__ = bind.function(lib.g_list_model_get_n_items)
    __getitem__ = bind.function(
        lib.g_list_model_get_item, returns=bind.new(Object, owner=None), check=_found
    )
    append = bind.function(lib.g_list_store_append, Self, bind.kept(Object))
    remove = bind.function(_remove, Self, bind.released(Object))


def _call_soon(loop: Any, function: Callable[[], object]) -> None:
    """Only GLib holds the function from here on, and it says when it has finished with it."""
    source, data = lib.g_idle_source_new(), po.userdata.new(function)
    lib.g_source_set_callback(source, _call_once, data, po.userdata.RELEASE)
    lib.g_source_attach(source, lib.g_main_loop_get_context(loop))
    lib.g_source_unref(source)


@ffi.callback("int(size_t)")
@bind.callback(error=False)
def _call_once(data: int) -> bool:
    po.userdata.get(data)()
    return False


class MainContext(po.Handle, free=lib.g_main_context_unref, threads="shared"):
    __init__ = bind.constructor(lib.g_main_context_new)


class MainLoop(po.Handle, free=lib.g_main_loop_unref, threads="shared"):
    """A loop on a thread that GLib starts. It runs until it is closed, or until Python exits."""

    _new = bind.constructor(lib.g_main_loop_new, MainContext)
    call_soon = bind.function(_call_soon)

    def __init__(self) -> None:
        self._new(MainContext(), False)
        self.thread = Thread(b"loop", lib.g_main_loop_run, self)
        atexit.register(self.close)  # any later, and its thread could no longer run Python

    def close(self, wait: bool = False) -> None:
        """Wait for the functions that it has been given, and end its thread."""
        super().close(wait=wait)
        atexit.unregister(self.close)


def _end_thread(loop: Any, thread: Any) -> None:
    _call_soon(loop, lambda: lib.g_main_loop_quit(loop))
    (lib.g_thread_unref if thread == lib.g_thread_self() else lib.g_thread_join)(thread)


class Thread(
    po.Handle, free=bind.function(_end_thread, bind.above(MainLoop), ...), threads="shared"
):
    """The loop owns its thread, so the thread ends before the loop is freed."""

    __init__ = bind.constructor(lib.g_thread_new, ..., ..., MainLoop)
