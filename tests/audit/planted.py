"""A ctypes binding of planted.c. ``Thing`` is sound, and each subclass has one fault."""

import atexit
import ctypes
import functools
import gc
import threading
import time

_exited = []
atexit.register(_exited.append, True)


@functools.cache
def load(path):
    lib = ctypes.CDLL(path)
    lib.thing_new.restype = lib.thing_text.restype = ctypes.c_void_p
    return lib


class Thing:
    def __init__(self, path):
        self.lib, self.lock = load(path), threading.RLock()
        self.pointer = ctypes.c_void_p(self.lib.thing_new())

    def call(self, name):
        with self.lock:
            if self.pointer is None:
                raise ValueError("closed")
            return getattr(self.lib, name)(self.pointer)

    def read(self):
        return self.call("thing_read")

    def work(self):
        self.call("thing_rebuild")

    def free(self):
        with self.lock:
            if self.pointer is not None:
                self.lib.thing_free(self.pointer)
            self.pointer = None

    def close(self):
        self.free()

    def __del__(self):
        self.free()


def crash():
    ctypes.string_at(0)


class Unlocked(Thing):
    close = None

    def work(self):
        self.lib.thing_rebuild(self.pointer)


class SharesState(Thing):
    def work(self):
        self.lib.library_rebuild()


class ClosesTwice(Thing):
    def close(self):
        with self.lock:
            self.first = getattr(self, "first", self.pointer)
            self.lib.thing_free(self.first)
            self.pointer = None


class ExitsTwice(ClosesTwice):
    close = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        ClosesTwice.close(self)


class Stale(Thing):
    def __init__(self, path):
        super().__init__(path)
        self.stale = self.pointer


class WorksAfterClose(Stale):
    def work(self):
        with self.lock:
            self.lib.thing_read(self.stale)


class PeeksAfterClose(Stale):
    def work(self):
        with self.lock:
            return self.lib.thing_peek(self.stale)


class ClosesUnderACall(Thing):
    def work(self):
        if pointer := self.pointer:
            self.lib.thing_read_slowly(pointer)


class Cursor:
    def __init__(self, thing, keep):
        self._lib, self._pointer, self._keep = thing.lib, thing.pointer, keep

    def get_value(self):
        return self._lib.thing_read(self._pointer)


class CursorIgnoresClose(Thing):
    def work(self):
        with self.lock:
            return Cursor(self, keep=self) if self.pointer else None


class ViewKeepsNothing(Thing):
    close = None

    def work(self):
        return memoryview((ctypes.c_char * 64).from_address(self.call("thing_text")))


class CursorKeepsNoCycle(Thing):
    """Once it has lent a cursor, dropping it frees nothing, but collecting it does."""

    close = None

    def __init__(self, path):
        super().__init__(path)
        if _note_collection not in gc.callbacks:
            gc.callbacks.append(_note_collection)

    def work(self):
        self.lent = True
        return Cursor(self, keep=None)

    def __del__(self):
        if _collecting or not hasattr(self, "lent"):
            self.free()
        else:
            _limbo.append(self.pointer)
            if len(_limbo) > 4:
                self.lib.thing_free(_limbo.pop(0))


_collecting, _limbo = [], []


def _note_collection(phase, info):
    _collecting[:] = [True] * (phase == "start")


class Child:
    def __init__(self, parent):
        self._parent, self._pointer = parent, parent.pointer

    def __del__(self):
        self._parent.lib.thing_read(self._pointer)


class FreedBeforeItsChild(Thing):
    """In a cycle, the finalizers of a parent and its child run in any order."""

    close = None

    def work(self):
        return Child(self)


class BoundToItsThread(Thing):
    close = None

    def __del__(self):
        self.call("thing_check_thread")
        self.free()


class FreedAfterShutdown(Thing):
    def __del__(self, exited=_exited, read=ctypes.string_at):
        if exited:
            read(0)
        self.free()


class BoundToItsProcess(Thing):
    def work(self):
        self.call("thing_check_process")


class LeaksMemory(Thing):
    def work(self):
        self.lib.leak_memory(2**20)


class LeaksDescriptors(Thing):
    def work(self):
        self.lib.leak_descriptor()


class Deadlocks(Thing):
    """It takes two locks in the order opposite to close()."""

    def __init__(self, path):
        super().__init__(path)
        self.inner = threading.RLock()

    def work(self):
        with self.inner:
            time.sleep(0.0003)
            self.read()

    def close(self):
        with self.lock:
            time.sleep(0.0003)
            with self.inner:
                self.free()


class NeedsTwoSteps(Thing):
    def arm(self):
        self.armed = True

    def work(self):
        if hasattr(self, "armed"):
            crash()
