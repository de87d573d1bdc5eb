"""LMDB: transactions that belong to their thread and that a commit consumes, and values as views.

Any threads may share an environment, and any of them may close it. LMDB itself asks that a process
opens each file only once at a time, and does not use it across a fork.
"""

import os
import threading
from collections.abc import Iterator
from typing import Any, Self

import pyobjpreserve as po
from pyobjpreserve import bind

from .loader import address, load, new, read, string, typeof

DECLARATIONS = """
    const char *mdb_strerror(int status);
    int mdb_env_create(void **env);
    int mdb_env_set_mapsize(void *env, size_t size);
    int mdb_env_open(void *env, const char *path, unsigned flags, unsigned mode);
    void mdb_env_close(void *env);
    int mdb_txn_begin(void *env, void *parent, unsigned flags, void **txn);
    int mdb_txn_commit(void *txn);
    void mdb_txn_abort(void *txn);
    int mdb_dbi_open(void *txn, const char *name, unsigned flags, unsigned *table);
    int mdb_get(void *txn, unsigned table, void *key, void *value);
    int mdb_put(void *txn, unsigned table, void *key, void *value, unsigned flags);
    int mdb_del(void *txn, unsigned table, void *key, void *value);
    int mdb_cursor_open(void *txn, unsigned table, void **cursor);
    int mdb_cursor_get(void *cursor, void *key, void *value, int move);
    void mdb_cursor_close(void *cursor);
"""
lib = load("lmdb", DECLARATIONS)

ONE_FILE, NO_SYNC, READ_ONLY, MANY_READERS_PER_THREAD = 0x4000, 0x10000, 0x20000, 0x200000
NEXT, NOT_FOUND = 8, -30798
SPAN = typeof("size_t[2]")  # an MDB_val: a size and an address
span_out = bind.out(SPAN, returns=tuple)


class Error(Exception):
    """LMDB refused something."""


def _ok(status: int, *_: Any) -> None:
    if status:
        raise (KeyError if status == NOT_FOUND else Error)(
            string(lib.mdb_strerror(status)).decode()
        )


def _moved(status: int, *_: Any) -> None:
    if status == NOT_FOUND:
        raise StopIteration
    _ok(status)


def _span(data: bytes) -> Any:
    if not isinstance(data, bytes):
        raise TypeError(f"keys and values are bytes, not {type(data).__name__}")
    return new(SPAN, [len(data), address(data)])


class Environment(po.Handle, free=lib.mdb_env_close, threads="shared"):
    _create = bind.constructor(lib.mdb_env_create, bind.out, check=_ok)
    _set_size = bind.function(lib.mdb_env_set_mapsize, check=_ok)
    _open = bind.function(lib.mdb_env_open, check=_ok)

    def __init__(self, path: str, size: int = 1 << 26, sync: bool = True) -> None:
        self._create()
        self._set_size(size)
        flags = ONE_FILE | MANY_READERS_PER_THREAD | (0 if sync else NO_SYNC)
        self._open(os.fsencode(path), flags, 0o666)
        with Reader(self) as reader:
            self.table = reader._open_table(None, 0)


class Transaction(po.Handle, free=lib.mdb_txn_abort, threads="creator"):
    """It is aborted when it is closed or dropped, and when its thread ends."""

    _begin = bind.constructor(lib.mdb_txn_begin, Environment, ..., ..., bind.out, check=_ok)
    _open_table = bind.function(lib.mdb_dbi_open, Self, ..., ..., bind.out, check=_ok)
    _get = bind.function(lib.mdb_get, Self, ..., ..., span_out, check=_ok)

    def __getitem__(self, key: bytes) -> memoryview | bytes:
        return self._value(*self._get(self.owner.table, _span(key)))

    def __iter__(self) -> "Cursor":
        return Cursor(self, self.owner.table)


class Reader(Transaction):
    """Its values are views of the file, and each holds off the end of the transaction."""

    def __init__(self, environment: Environment) -> None:
        self._begin(environment, None, READ_ONLY)

    def _value(self, size: int, start: int) -> memoryview:
        return bind.view(self, start, size)


_writing: set[int] = set()  # the threads that have a Writer: a second one would wait forever


def _begun(status: int, *_: Any) -> None:
    _ok(status)
    _writing.add(threading.get_ident())  # in the check, which no abort can come before


def _abort(txn: Any) -> None:
    _writing.discard(threading.get_ident())
    lib.mdb_txn_abort(txn)


def _committed(status: int, _: Any) -> None:
    _writing.discard(threading.get_ident())
    _ok(status)


class Writer(Transaction, free=_abort):
    """It waits for the one before it. Its values are copies, since the next write may move them.

    End it with commit(), close() or a with block. Another thread's collection can delay a drop.
    """

    _begin = bind.constructor(lib.mdb_txn_begin, Environment, ..., ..., bind.out, check=_begun)
    _put = bind.function(lib.mdb_put, check=_ok)
    _delete = bind.function(lib.mdb_del, check=_ok)
    _value = bind.function(lambda _, size, start: read(start, size))
    _is_second = staticmethod(bind.function(lambda: threading.get_ident() in _writing))
    commit = bind.function(lib.mdb_txn_commit, bind.consumed, check=_committed)

    def __init__(self, environment: Environment) -> None:
        if self._is_second():  # declared, so that it first runs the aborts left to this thread
            raise Error("this thread has a Writer already")
        self._begin(environment, None, 0)

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._put(self.owner.table, _span(key), _span(value), 0)

    def __delitem__(self, key: bytes) -> None:
        self._delete(self.owner.table, _span(key), None)


class Cursor(po.Handle, free=lib.mdb_cursor_close):
    """An iterator over the keys and values, in order. It is freed before its transaction ends."""

    __init__ = bind.constructor(lib.mdb_cursor_open, Transaction, ..., bind.out, check=_ok)
    _move = bind.function(lib.mdb_cursor_get, Self, span_out, span_out, check=_moved)

    def __iter__(self) -> Iterator[tuple[bytes, memoryview | bytes]]:
        return self

    def __next__(self) -> tuple[bytes, memoryview | bytes]:
        key, value = self._move(NEXT)
        return bytes(self.owner._value(*key)), self.owner._value(*value)
