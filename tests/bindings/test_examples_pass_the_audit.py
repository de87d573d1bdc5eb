"""testing.audit finds nothing in the examples."""

import io
import os
import tempfile

import pytest

from pyobjpreserve.testing import audit

pytestmark = [pytest.mark.thread_unsafe(reason="starts processes"), pytest.mark.iterations(1)]
SECONDS = float(os.environ.get("AUDIT_SECONDS", "0.2"))  # 0.2 runs each scenario once


def sqlite_case(sqlite):
    def make():
        db = sqlite.Connection()
        db.define("twice", lambda value: 2 * value)
        return db

    return (
        make,
        lambda db: db.execute("select twice(?)", "text"),
        lambda db: sqlite.Statement(db, "select twice(1) union all select 3"),
    )


def xmltree_case(xml):
    def move(document):
        (first := document.root.children[0]).remove()
        document.root.append(first)

    return (
        lambda: xml.Document("<a><b>one</b><b>two</b><b>three</b></a>"),
        move,
        lambda document: document.root.children[0],
    )


def gobject_case(g):
    def make():
        (store := g.ListStore()).append(action := g.Action("first"))
        action.handlers.append(lambda _: len(store))
        return store

    def add_and_remove(store):
        store.append(item := g.ListStore())
        store.remove(item)

    return make, add_and_remove, lambda store: store[0].activate


def lmdb_case(lmdb):
    def write(env):
        with lmdb.Writer(env) as writer:
            writer[b"key"] = b"value"
            writer.commit()

    def make():
        with tempfile.TemporaryDirectory() as folder:
            write(env := lmdb.Environment(f"{folder}/db", sync=False))
        return env

    return make, write, lambda env: lmdb.Reader(env)[b"key"], lambda env: iter(lmdb.Reader(env))


def cairo_case(cairo):
    def print_it(image):
        context = cairo.Context(cairo.PDFSurface(io.BytesIO(), 8, 8))
        context.set_source_surface(image, 0, 0)
        context.paint()
        return context.paint

    return (
        lambda: cairo.ImageSurface(8, 8, bytearray(256)),
        lambda image: (cairo.Context(image).paint(), image.pixels)[1],
        print_it,
    )


@pytest.mark.parametrize("case", [sqlite_case, xmltree_case, gobject_case, lmdb_case, cairo_case])
def test_the_audit_finds_nothing(example, case):
    report = audit(*case(example(case.__name__.removesuffix("_case"))), seconds=SECONDS)
    assert not report.findings and not any("raised" in note for note in report.notes)
