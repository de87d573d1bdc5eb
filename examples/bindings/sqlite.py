"""SQLite: owned pointers, a parent that must be freed last, and callbacks.

Any threads may share a connection, and any of them may close it while the others run queries.
SQLite's own mutex is turned off, since a connection and its statements have one lock already.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import pyobjpreserve as po
from pyobjpreserve import bind

from .loader import callback, load, read, string

DECLARATIONS = """
    int sqlite3_open_v2(const char *path, void **db, int flags, void *file_system);
    int sqlite3_close(void *db);
    const char *sqlite3_errstr(int status);
    const char *sqlite3_errmsg(void *db);
    int sqlite3_create_function(void *db, const char *name, int count, int encoding, void *data,
                                void *function, void *step, void *final);
    int sqlite3_prepare_v2(void *db, const char *sql, int size, void **statement, void *rest);
    int sqlite3_finalize(void *statement);
    int sqlite3_step(void *statement);
    int sqlite3_column_count(void *statement);
    void *sqlite3_column_value(void *statement, int column);
    int sqlite3_bind_null(void *statement, int index);
    int sqlite3_bind_int64(void *statement, int index, long long);
    int sqlite3_bind_double(void *statement, int index, double);
    int sqlite3_bind_text(void *statement, int index, const char *, int size, long long how);
    void sqlite3_result_null(void *context);
    void sqlite3_result_int64(void *context, long long);
    void sqlite3_result_double(void *context, double);
    void sqlite3_result_text(void *context, const char *, int size, long long how);
    void sqlite3_result_error(void *context, const char *, int size);
    int sqlite3_value_type(void *value);
    long long sqlite3_value_int64(void *value);
    double sqlite3_value_double(void *value);
    void *sqlite3_value_blob(void *value);
    int sqlite3_value_bytes(void *value);
    long long sqlite3_memory_used(void);
"""
lib = load("sqlite3", DECLARATIONS)

type Value = int | float | str | bytes | None

OK, ROW, DONE = 0, 100, 101
INTEGER, FLOAT, TEXT, BLOB = 1, 2, 3, 4
READ_WRITE_CREATE, NO_MUTEX, UTF8, COPY_IT = 0x6, 0x8000, 1, -1


class Error(Exception):
    """SQLite refused something."""


def _opened(status: int, *_: Any) -> None:
    if status != OK:  # even a failed open leaves something to close, which bind sees to
        raise Error(string(lib.sqlite3_errstr(status)).decode())


def _ok(status: int, connection: "Connection", *_: Any) -> None:
    if status not in (OK, ROW, DONE):  # the call still has the lock, so the message is its own
        raise Error(connection._message().decode())


def _owner_ok(status: int, statement: "Statement", *_: Any) -> None:
    _ok(status, statement.owner)


class Connection(po.Handle, free=lib.sqlite3_close):
    _open = bind.constructor(lib.sqlite3_open_v2, ..., bind.out, check=_opened)
    _message = bind.function(lib.sqlite3_errmsg, returns=string)
    _define = bind.function(lib.sqlite3_create_function, *[...] * 5, bind.kept, check=_ok)

    def __init__(self, path: str = ":memory:") -> None:
        self._open(os.fsencode(path), READ_WRITE_CREATE | NO_MUTEX, None)

    def execute(self, sql: str, *parameters: Value) -> list[tuple[Value, ...]]:
        with Statement(self, sql, *parameters) as statement:
            return list(statement)

    def define(self, name: str, function: Callable[..., Value]) -> None:
        """Make a function callable from SQL. The connection keeps it, and cycles are collected."""

        @callback("void(void *, int, void **)")
        @bind.callback()
        def call(context: Any, count: int, values: Any) -> None:
            try:
                _put("result", function(*(_get(values[i]) for i in range(count))), context)
            except BaseException as error:  # SQLite must be told, so that it undoes the statement
                lib.sqlite3_result_error(context, repr(error).encode(), -1)
                if not isinstance(error, Exception):
                    raise

        self._define(name.encode(), -1, UTF8, None, call, None, None)


def _step(statement: Any) -> tuple[int, tuple[Value, ...]]:
    status = lib.sqlite3_step(statement)
    columns = range(lib.sqlite3_column_count(statement) if status == ROW else 0)
    return status, tuple(_get(lib.sqlite3_column_value(statement, i)) for i in columns)


class Statement(po.Handle, free=lib.sqlite3_finalize):
    """An iterator over the rows of one query."""

    _prepare = bind.constructor(lib.sqlite3_prepare_v2, Connection, ..., ..., bind.out, check=_ok)
    # A Python function gets the pointers, and makes several raw calls in one step.
    _set = bind.function(lambda self, i, value: _put("bind", value, self, i), check=_owner_ok)
    _step = bind.function(
        _step, check=lambda result, self: _owner_ok(result[0], self), reentrant=False
    )

    def __init__(self, connection: Connection, sql: str, *parameters: Value) -> None:
        self._prepare(connection, sql.encode(), -1, None)
        for index, value in enumerate(parameters, 1):
            self._set(index, value)

    def __iter__(self) -> Iterator[tuple[Value, ...]]:
        while row := self._step()[1]:
            yield row


def _get(value: Any) -> Value:
    kind = lib.sqlite3_value_type(value)
    if kind in (TEXT, BLOB):
        data = read(lib.sqlite3_value_blob(value), lib.sqlite3_value_bytes(value))
        return data.decode() if kind == TEXT else data
    if kind == INTEGER:
        return lib.sqlite3_value_int64(value)
    return lib.sqlite3_value_double(value) if kind == FLOAT else None


def _put(verb: str, value: Value, *where: Any) -> Any:
    """Call the sqlite3_bind or sqlite3_result function for the value's type."""
    match value:
        case None:
            kind, arguments = "null", ()
        case int() if -(2**63) <= value < 2**63:
            kind, arguments = "int64", (value,)
        case float():
            kind, arguments = "double", (value,)
        case str():
            kind, arguments = "text", (data := value.encode(), len(data), COPY_IT)
        case _:
            raise TypeError(f"this binding cannot give SQLite the value {value!r}")
    return getattr(lib, f"sqlite3_{verb}_{kind}")(*where, *arguments)
