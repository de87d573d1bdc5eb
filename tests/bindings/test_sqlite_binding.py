"""The SQLite example, through cffi where there is one and through ctypes."""

import faulthandler
import gc
import threading
import time
import weakref

import pytest

from pyobjpreserve.testing import race

sqlite = pytest.importorskip("examples.bindings.sqlite", exc_type=ImportError)
Connection, Error, Statement = sqlite.Connection, sqlite.Error, sqlite.Statement
COUNT = "with recursive n(i) as (select 1 union all select i + 1 from n limit ?) select {} from n"


def test_values_go_in_and_come_back():
    with Connection() as db:
        db.define("same", lambda value: value)
        values = (None, -(2**63), 1.5, "", "naïve\0text")
        assert db.execute(f"select {', '.join(['same(?)'] * 5)}, x'00ff'", *values) == [
            (*values, b"\0\xff")
        ]


def test_errors_name_their_cause():
    db = Connection()
    db.define("fail", lambda: 1 / 0)
    with pytest.raises(Error, match="no such table: missing"):
        db.execute("select * from missing")
    with pytest.raises(Error, match="ZeroDivisionError"):
        db.execute("select fail()")
    with pytest.raises(Error, match="unable to open"):
        Connection("/no/such/folder/file.db")


def test_a_statement_keeps_its_connection_and_is_closed_with_it():
    rows = iter(statement := Statement(Connection(), COUNT.format("i"), 5))
    assert next(rows) == (1,)
    statement.owner.close()
    with pytest.raises(ValueError, match="Statement is closed"):
        next(rows)


@pytest.mark.thread_unsafe(reason="counts SQLite's memory")
def test_a_cycle_through_a_function_frees_the_statements_and_then_the_connection():
    gc.collect()
    before = sqlite.lib.sqlite3_memory_used()
    db = Connection()
    db.define("me", lambda db=db: id(db))
    db.cache, ref = [Statement(db, "select me()") for _ in range(3)], weakref.ref(db)
    del db
    gc.collect()  # sqlite3_close() would refuse, and leak, if a statement were left
    assert (ref(), sqlite.lib.sqlite3_memory_used()) == (None, before)


def test_close_races_with_queries():
    for _ in range(30):
        db = Connection()
        db.define("twice", lambda i: 2 * i)

        def query(db=db):
            with pytest.raises((ValueError, Error), match="closed"):
                while True:
                    assert db.execute(COUNT.format("sum(twice(i))"), 10) == [(110,)]

        race(query, query, lambda db=db: (time.sleep(0.001), db.close()))


def test_each_thread_gets_the_message_of_its_own_error():
    db = Connection()

    def ask_for(table):
        for _ in range(500):
            with pytest.raises(Error, match=f"no such table: {table}$"):
                db.execute(f"select * from {table}")

    race(lambda: ask_for("left_one"), lambda: ask_for("right_one"))


def test_a_query_waits_for_another_on_the_same_connection():
    db, inside, done = Connection(), threading.Event(), threading.Event()
    db.define("overlaps", lambda: (inside.set(), done.wait(0.2))[1])
    rows, _ = race(
        lambda: db.execute("select overlaps()"),
        lambda: (inside.wait(60), db.execute("select 1"), done.set()),
    )
    assert rows == [(0,)]


def test_a_function_may_query_but_not_step_its_own_statement():
    db = Connection()
    db.define("other", lambda: db.execute("select 7")[0][0])
    db.define("own", lambda: len(list(statement)))
    assert db.execute("select other()") == [(7,)]
    statement = Statement(db, COUNT.format("own(), i") + " order by i desc", 5)
    with pytest.raises(Error, match="RuntimeError.*Statement._step"):
        list(statement)


def test_an_interrupt_in_a_function_comes_out_and_undoes_the_statement():
    def interrupt():
        raise KeyboardInterrupt

    db = Connection()
    db.define("interrupt", interrupt)
    db.execute("create table t(x)")
    with pytest.raises(KeyboardInterrupt):
        db.execute("insert into t values (1), (interrupt())")
    assert db.execute("select * from t") == []


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_a_free_may_wait_for_a_mutex_whose_holder_collects():
    class WithMutex(Connection):
        def __init__(self):
            self._open(b":memory:", sqlite.READ_WRITE_CREATE | 0x10000, None)

    db, inside = WithMutex(), threading.Event()
    db.define("collect", lambda: (inside.set(), time.sleep(0.05), gc.collect())[-1])
    collect, statements = Statement(db, "select collect()"), [Statement(db, "select 1")]
    faulthandler.dump_traceback_later(20, exit=True)  # nothing else can end a stopped world
    # A raw call has only SQLite's mutex, so the free is not left to it.
    race(
        lambda: sqlite.lib.sqlite3_step(collect.pointer),
        lambda: (inside.wait(), statements.clear()),
    )
    faulthandler.cancel_dump_traceback_later()
    assert not statements
