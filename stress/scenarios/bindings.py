"""The example bindings, on the real libraries. Run them with --poison."""

import contextlib
import gc
import importlib
from typing import Any

import pyobjpreserve as po

from ..scenario import Run, Unavailable, scenario
from .references import with_collector


def binding(name: str) -> Any:
    try:
        return importlib.import_module(f"examples.bindings.{name}")
    except (ImportError, OSError) as error:
        raise Unavailable(str(error).partition("\n")[0]) from None


@scenario
def binding_sqlite(run: Run) -> None:
    """Threads query, abandon statements in cycles and close connections under each other."""
    sqlite = binding("sqlite")

    def connect() -> Any:
        db = sqlite.Connection()
        db.define("twice", lambda value: 2 * value if db else None)
        return db

    shared = [connect() for _ in range(3)]

    def work(index: int) -> None:
        chance = run.random(index)
        for step in range(run.iterations):
            db = shared[slot := chance.randrange(len(shared))]
            try:
                assert db.execute("select twice(?)", step) == [(2 * step,)]
                abandoned = sqlite.Statement(db, "select twice(1) union all select 3")
                abandoned.rows = iter(abandoned)
                assert next(abandoned.rows) == (2,)
            except (ValueError, sqlite.Error) as error:
                assert "closed" in str(error), error
            if step % 20 == 0:
                shared[slot] = connect()
                if chance.random() < 0.5:
                    db.close()

    with_collector(run, work)
    shared.clear()
    gc.collect()
    assert sqlite.lib.sqlite3_memory_used() == 0


@scenario
def binding_libxml2(run: Run) -> None:
    """Threads move the elements of documents that they know only by an element."""
    xml = binding("xmltree")

    def parse() -> Any:
        return xml.Document(f"<a>{'<b><c>text</c></b>' * 5}</a>").root

    shared = [parse() for _ in range(3)]

    def work(index: int) -> None:
        chance = run.random(index)
        for step in range(run.iterations):
            root = shared[slot := chance.randrange(len(shared))]
            try:
                root.append(new := root.document.new_element("new", str(step)))
                new.step = step
                for child in root.children:
                    assert child.name == "b" or int(child.text) == getattr(
                        child, "step", int(child.text)
                    )
                chance.choice([new, *root.children]).remove()
            except ValueError as error:
                assert "closed" in str(error), error
            if step % 20 == 0:
                shared[slot] = parse()
                if chance.random() < 0.5:
                    root.document.close()

    with_collector(run, work)


@scenario
def binding_gobject(run: Run) -> None:
    """Cycles through stores and handlers, whose signals GLib's own thread emits."""
    g = binding("gobject")
    calls: list[bool] = []

    def work(index: int) -> None:
        for step in range(run.iterations):
            store, action = g.ListStore(), g.Action("step")
            store.append(action)
            store.append(store)
            action.handlers.append(lambda it, store=store: calls.append(store[0] is it))
            loop.call_soon(action.activate)
            shared.append(store)
            if step % 8:
                shared.remove(store)
            elif len(shared) > 20:
                with shared.lock, contextlib.suppress(StopIteration):
                    shared.remove(next(each for each in shared if getattr(each, "done", False)))
            store.done = step % 8 == 0

    shared = g.ListStore()
    with g.MainLoop() as loop:
        with_collector(run, work)
    po.drain(60)
    assert calls == [True] * run.threads * run.iterations
