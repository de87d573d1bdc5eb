"""GObject: a library with its own counts, containers and threads.

A wrapper owns one reference of GObject's. What a GObject holds is repeated where Python's collector
can see it: signal handlers as an attribute, and the items of a store in a RefSet.
"""

import ctypes.util
import threading
from collections.abc import Callable
from typing import Any, Self

import cffi

import pyobjpreserve as po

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
    void *g_thread_join(void *thread);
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


class Object(po.Handle, free=lib.g_object_unref, retain=lib.g_object_ref):
    """The constructor takes over the caller's reference, and ``of`` takes one of its own."""


class Action(Object):
    def __init__(self, name: str) -> None:
        super().__init__(lib.g_simple_action_new(name.encode(), ffi.NULL))
        self.handlers: list[Callable[[Self], object]] = []
        lib.g_signal_connect_data(self.pointer, b"activate", _on_activate, 0, ffi.NULL, 0)

    def activate(self) -> None:
        with self.borrow() as action:
            lib.g_action_activate(action, ffi.NULL)


@ffi.callback("void(void *, void *, void *)")
def _on_activate(pointer: Any, parameter: Any, data: Any) -> None:
    if action := Action.find(pointer):
        for handler in action.handlers[:]:
            handler(action)


def _free_store(store: Any) -> None:
    # Stores that hold each other also hold each other's GObject counts, and nothing collects those.
    lib.g_list_store_remove_all(store)
    lib.g_object_unref(store)


class ListStore(Object, free=_free_store):
    items = po.Field()

    def __init__(self) -> None:
        super().__init__(lib.g_list_store_new(lib.g_object_get_type()))
        self.lock, self.items = threading.RLock(), po.RefSet()  # a GListStore has no lock

    def append(self, item: Object) -> None:
        with self.lock, self.borrow() as store, item.borrow() as pointer:
            self.items.add(item)
            lib.g_list_store_append(store, pointer)

    def remove(self, item: Object) -> None:
        position = ffi.new("unsigned *")
        with self.lock, self.borrow() as store, item.borrow() as pointer:
            if not lib.g_list_store_find(store, pointer, position):
                raise ValueError(f"{item!r} is not in the store")
            lib.g_list_store_remove(store, position[0])
            if not lib.g_list_store_find(store, pointer, position):
                self.items.discard(item)

    def __len__(self) -> int:
        with self.lock, self.borrow() as store:
            return lib.g_list_model_get_n_items(store)

    def __getitem__(self, position: int) -> Any:
        with self.lock, self.borrow() as store:
            item = Object.of(lib.g_list_model_get_item(store, position), steal=True)
        if item is None:
            raise IndexError("the store has no such item")
        return item


class MainLoop(po.Handle, free=lib.g_main_loop_unref):
    """A loop on a thread that GLib starts. Use it in a with block, whose end waits for it."""

    def __init__(self) -> None:
        super().__init__(lib.g_main_loop_new(context := lib.g_main_context_new(), False))
        lib.g_main_context_unref(context)
        self.threads = [lib.g_thread_new(b"loop", lib.g_main_loop_run, self.pointer)]

    def call_soon(self, function: Callable[[], object]) -> None:
        """Only GLib holds the function from here on, and it says when it has finished with it."""
        with self.borrow() as loop:
            source, data = lib.g_idle_source_new(), po.userdata.new(function)
            lib.g_source_set_callback(source, _call_once, data, po.userdata.RELEASE)
            lib.g_source_attach(source, lib.g_main_loop_get_context(loop))
            lib.g_source_unref(source)

    def close(self) -> None:
        if self.threads:
            thread, loop = self.threads.pop(), self.pointer
            self.call_soon(lambda: lib.g_main_loop_quit(loop))
            lib.g_thread_join(thread)
        super().close()


@ffi.callback("int(size_t)")
def _call_once(data: int) -> bool:
    po.userdata.get(data)()
    return False
