"""SQLite: owned pointers, a parent that must be freed last, and callbacks.

Any threads may share a connection, and any of them may close it while the others run queries.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pyobjpreserve as po

from .sqlite_lib import NULL, lib, new_cell, read, sql_function, string

type Value = int | float | str | bytes | None

OK, ROW, DONE = 0, 100, 101
INTEGER, FLOAT, TEXT, BLOB = 1, 2, 3, 4
READ_WRITE_CREATE_AND_LOCK, UTF8, COPY_IT = 0x10006, 1, -1


class Error(Exception):
    """SQLite refused something."""


class Connection(po.Handle, free=lib.sqlite3_close):
    def __init__(self, path: str = ":memory:") -> None:
        cell = new_cell()
        status = lib.sqlite3_open_v2(path.encode(), cell, READ_WRITE_CREATE_AND_LOCK, NULL)
        super().__init__(cell[0])  # even a failed open leaves something to close
        self.functions: dict[int, Callable[..., Value]] = {}
        _check(cell[0], status)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Any]:
        """Hold SQLite's own mutex, so that an error message is that of our own call."""
        with self.borrow() as db:
            lib.sqlite3_mutex_enter(mutex := lib.sqlite3_db_mutex(db))
            try:
                yield db
            finally:
                lib.sqlite3_mutex_leave(mutex)

    def execute(self, sql: str, *parameters: Value) -> list[tuple[Value, ...]]:
        with Statement(self, sql, *parameters) as statement:
            return list(statement)

    def define(self, name: str, function: Callable[..., Value]) -> None:
        """Make a function callable from SQL. C gets only a key, so cycles through it are freed."""
        self.functions[key := id(function)] = function
        with self.locked() as db:
            arguments = (name.encode(), -1, UTF8, key, _call_function, NULL, NULL)
            _check(db, lib.sqlite3_create_function(db, *arguments))


class Statement(po.Handle, free=lib.sqlite3_finalize):
    """An iterator over the rows of one query."""

    def __init__(self, connection: Connection, sql: str, *parameters: Value) -> None:
        cell = new_cell()
        with connection.locked() as db:
            _check(db, lib.sqlite3_prepare_v2(db, sql.encode(), -1, cell, NULL))
            try:
                super().__init__(cell[0], owner=connection)
            except ValueError:  # another thread closed the connection, so the pointer is still ours
                lib.sqlite3_finalize(cell[0])
                raise
            with self.borrow() as statement:
                for index, value in enumerate(parameters, 1):
                    _check(db, _put("bind", value, statement, index))

    def __iter__(self) -> Iterator[tuple[Value, ...]]:
        while True:
            with self.owner.locked() as db, self.borrow() as statement:
                if (status := lib.sqlite3_step(statement)) == DONE:
                    return
                _check(db, OK if status == ROW else status)
                columns = range(lib.sqlite3_column_count(statement))
                row = tuple(_get(lib.sqlite3_column_value(statement, i)) for i in columns)
            yield row


@sql_function
def _call_function(context: Any, count: int, arguments: Any) -> None:
    try:
        connection = Connection.find(lib.sqlite3_context_db_handle(context))
        if connection is None:
            raise Error("the connection is closed")
        function = connection.functions[lib.sqlite3_user_data(context)]
        _put("result", function(*(_get(arguments[i]) for i in range(count))), context)
    except Exception as error:
        lib.sqlite3_result_error(context, repr(error).encode(), -1)


def _check(db: Any, status: int) -> None:
    if status != OK:
        raise Error(string(lib.sqlite3_errmsg(db)).decode())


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
