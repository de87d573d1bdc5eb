"""The LMDB example."""

import sys
import tempfile

import pytest

from pyobjpreserve.testing import race


@pytest.fixture(scope="module")
def lmdb(example):
    return example("lmdb")


@pytest.fixture
def make(lmdb, tmp_path):
    def make(**options):
        env = lmdb.Environment(f"{tempfile.mkdtemp(dir=tmp_path)}/db", sync=False, **options)
        writer = lmdb.Writer(env)
        writer[b"b"], writer[b"a"], writer[b"empty"] = b"two", b"one", b""
        writer.commit()
        return env

    return make


def test_a_commit_keeps_the_writes_and_a_close_or_a_drop_does_not(lmdb, make):
    env = make()
    before = lmdb.Reader(env)
    with lmdb.Writer(env) as writer:
        writer[b"closed"] = b"1"
    lmdb.Writer(env)[b"dropped"] = b"1"
    with lmdb.Writer(env) as writer:
        del writer[b"a"]
        writer.commit()
    assert dict(lmdb.Reader(env)) == {b"b": b"two", b"empty": b""}
    assert [key for key, _ in before] == [b"a", b"b", b"empty"]


def test_a_commit_ends_the_transaction_and_its_cursors(lmdb, make):
    writer = lmdb.Writer(make())
    cursor = iter(writer)
    assert next(cursor) == (b"a", b"one")
    writer.commit()
    with pytest.raises(ValueError, match="Cursor is closed"):
        next(cursor)
    with pytest.raises(ValueError, match="Writer is closed"):
        writer.commit()


def test_errors_name_their_cause(lmdb, make):
    with pytest.raises(lmdb.Error, match="No such file"):
        lmdb.Environment("/no/such/folder/db")
    env = make(size=1 << 16)
    writer = lmdb.Writer(env)
    with pytest.raises(KeyError):
        writer[b"missing"]
    with pytest.raises(TypeError, match="not str"):
        writer["a"]
    with pytest.raises(lmdb.Error, match="has a Writer already"):
        lmdb.Writer(env)
    with pytest.raises(lmdb.Error, match="MDB_MAP_FULL"):
        writer[b"large"] = bytes(1 << 17)
    with pytest.raises(lmdb.Error, match="MDB_BAD_TXN"):
        writer.commit()
    assert writer.closed and lmdb.Writer(env)[b"a"] == b"one"


def test_a_view_outlasts_later_writes_and_the_close_of_the_environment(lmdb, make):
    env = make()
    with lmdb.Reader(env) as reader:
        value = reader[b"a"][1:]
    for step in range(10):  # which would reuse its page
        writer = lmdb.Writer(env)
        writer[b"a"] = b"%3d" % step
        writer.commit()
    env.close()
    assert type(value) is memoryview and value.readonly and value == b"ne"


def test_a_transaction_belongs_to_its_thread_and_ends_with_it(lmdb, make):
    env = make()
    reader = lmdb.Reader(env)

    def elsewhere():
        with pytest.raises(RuntimeError, match="belongs to the thread"):
            reader[b"a"]
        (writer := lmdb.Writer(env))[b"a"] = b"never committed"
        return writer

    (left_open,) = race(elsewhere)
    assert lmdb.Writer(env)[b"a"] == b"one" and left_open.closed


def test_a_writer_that_another_thread_drops_is_aborted_by_its_own(lmdb, make):
    env = make()
    writers = [lmdb.Writer(env)]
    writers[0][b"a"] = b"never committed"
    race(writers.clear)
    assert lmdb.Writer(env)[b"a"] == b"one"


def test_threads_take_turns_to_write(lmdb, make):
    env = make()

    def append():
        with lmdb.Writer(env) as writer:
            writer[b"empty"] += b"."
            writer.commit()

    race(append, append, rounds=100)
    assert len(lmdb.Reader(env)[b"empty"]) == 200


def test_a_thread_can_write_again_after_a_close_that_came_as_its_writer_began(lmdb, make):
    env = make()

    def close_in_the_check(frame, event, _):
        if event == "call" and frame.f_code is lmdb._ok.__code__:
            sys.setprofile(None)
            race(env.close)

    sys.setprofile(close_in_the_check)
    assert lmdb.Writer(env).closed
    assert lmdb.Reader(make())[b"a"] == b"one"
