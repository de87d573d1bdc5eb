"""The example bindings, on the real libraries. Run them with --poison.

In each, any thread calls, closes and drops whatever any other has made.
"""

import contextlib
import gc
import importlib
import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import pyobjpreserve as po

from ..scenario import Run, Unavailable, scenario
from .references import with_collector


def binding(name: str) -> Any:
    try:
        return importlib.import_module(f"examples.bindings.{name}")
    except (ImportError, OSError) as error:
        raise Unavailable(str(error).partition("\n")[0]) from None


class Pool:
    """A few objects that all threads share. Putting one in drops another."""

    def __init__(self, make: Callable[[], Any] | None = None) -> None:
        self.make = make
        self.items: list[Any] = [make and make() for _ in range(3)]

    def any(self, chance: Random) -> Any:
        if (item := chance.choice(self.items)) is None:
            raise ValueError("it was closed or dropped")
        return item

    def put(self, chance: Random, item: Any) -> Any:
        self.items[chance.randrange(len(self.items))] = item
        return item

    def disturb(self, chance: Random) -> None:
        """Close or drop one, or leave it to the collector."""
        item, fate = self.items[slot := chance.randrange(len(self.items))], chance.randrange(3)
        self.items[slot] = self.make and self.make()
        if isinstance(item, po.Handle) and fate == 0:
            item.close()
        elif isinstance(item, po.Handle) and fate == 1:
            vars(item)["cycle"] = item


def share(
    run: Run,
    pools: list[Pool],
    *steps: Callable[[Random], object],
    refusals: tuple[str, ...] = (),
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    """Have threads take steps at random. Only these refusals, and "closed", may stop one."""
    succeeded = set()

    def disturb(chance: Random) -> None:
        chance.choice(pools).disturb(chance)

    def work(index: int) -> None:
        chance = run.random(index)
        with around():
            for _ in range(run.iterations):
                step = chance.choice(steps) if chance.randrange(10) else disturb
                try:
                    step(chance)
                    succeeded.add(step)
                except Exception as error:
                    if not any(words in str(error) for words in ("closed", *refusals)):
                        raise

    with_collector(run, work)
    assert run.iterations < 1000 or succeeded == {disturb, *steps}
    for pool in pools:
        pool.items.clear()
    gc.collect()


@scenario
def binding_sqlite(run: Run) -> None:
    """Threads share connections and statements, with SQLite's own mutex turned off."""
    sqlite = binding("sqlite")

    def connect() -> Any:
        db = sqlite.Connection()
        db.define("twice", lambda value: 2 * value if db else None)
        return db

    connections, statements = Pool(connect), Pool()

    def query(chance: Random) -> None:
        number = chance.randrange(1000)
        assert connections.any(chance).execute("select twice(?)", number) == [(2 * number,)]

    def prepare(chance: Random) -> None:
        sql = "select twice(?) union all select 'text'"
        statements.put(chance, sqlite.Statement(connections.any(chance), sql, 1))

    def step(chance: Random) -> None:
        assert next(iter(statements.any(chance)), None) in ((2,), ("text",), None)

    share(run, [connections, statements], query, prepare, step)
    assert sqlite.lib.sqlite3_memory_used() == 0


@scenario
def binding_libxml2(run: Run) -> None:
    """Threads move the elements of documents, some of which they know only by an element."""
    xml = binding("xmltree")
    documents, elements = Pool(lambda: xml.Document(f"<a>{'<b><c>7</c></b>' * 5}</a>")), Pool()

    def add(chance: Random) -> None:
        document = documents.any(chance)
        document.root.append(elements.put(chance, document.new_element("new", "7")))

    def walk(chance: Random) -> None:
        element = elements.any(chance)
        for each in (element.parent or element).children:
            assert each.name in ("a", "b", "c", "new") and set(each.text) <= {"7"}
            elements.put(chance, each)

    def move(chance: Random) -> None:
        elements.any(chance).append(elements.any(chance))

    def remove(chance: Random) -> None:
        elements.any(chance).remove()

    refusals = ("inside itself", "another document")
    share(run, [documents, elements], add, walk, move, remove, refusals=refusals)


@scenario
def binding_gobject(run: Run) -> None:
    """Cycles through stores and handlers, whose signals GLib's own thread emits too."""
    g = binding("gobject")
    stores, actions = Pool(g.ListStore), Pool(lambda: g.Action("step"))
    asked: list[None] = []
    answered: list[None] = []

    def append(chance: Random) -> None:
        stores.any(chance).append(chance.choice([stores, actions]).any(chance))

    def remove(chance: Random) -> None:
        store = stores.any(chance)
        store.remove(store[chance.randrange(len(store) or 1)])

    def connect(chance: Random) -> None:
        store = stores.any(chance)
        actions.any(chance).handlers[:] = [lambda _: len(store)]

    def activate(chance: Random) -> None:
        actions.any(chance).activate()

    def activate_on_the_loop(chance: Random) -> None:
        def call(action: Any = actions.any(chance)) -> None:  # noqa: B008
            answered.append(None)
            with contextlib.suppress(ValueError):
                action.activate()

        loop.call_soon(call)
        asked.append(None)

    with g.MainLoop() as loop:
        steps = append, remove, connect, activate, activate_on_the_loop
        share(run, [stores, actions], *steps, refusals=("no such item", "not in the store"))
    po.drain(60)
    assert len(answered) == len(asked)


@scenario
def binding_lmdb(run: Run) -> None:
    """Threads share environments, transactions, cursors and views, and commit or abandon writes."""
    lmdb, mine = binding("lmdb"), threading.local()

    def write(chance: Random, environment: Any) -> Any:
        mine.writer = weakref.ref(writer := lmdb.Writer(environment))
        writer[b"a"] = writer[b"b"] = bytes([size := chance.randrange(1, 256)]) * size * 20
        return writer

    def create() -> Any:
        return lmdb.Environment(f"{tempfile.mkdtemp(dir=folder)}/db", sync=False)

    def commit(chance: Random) -> None:
        write(chance, environments.any(chance)).commit()

    def begin(chance: Random) -> None:
        environment = environments.any(chance)
        made = lmdb.Reader(environment) if chance.randrange(9) else write(chance, environment)
        cursors.put(chance, iter(transactions.put(chance, made)))

    def get(chance: Random) -> None:
        transaction = transactions.any(chance)
        assert values.put(chance, transaction[b"a"]) == transaction[b"b"]

    def advance(chance: Random) -> None:
        values.put(chance, next(cursors.any(chance), (None, None))[1])

    def look(chance: Random) -> None:
        value = values.any(chance)
        assert bytes(value) == bytes([len(value) // 20]) * len(value)

    @contextlib.contextmanager
    def ending_its_writer() -> Iterator[None]:
        """The thread itself ends only after the others, which may be waiting to write."""
        try:
            yield
        finally:
            if writer := getattr(mine, "writer", lambda: None)():
                writer.close()
            while lmdb.Writer._is_second():
                gc.collect()

    with tempfile.TemporaryDirectory() as folder:
        pools = environments, transactions, cursors, values = [Pool(create), Pool(), Pool(), Pool()]
        refusals = ("belongs to the thread", "a Writer already", "MDB_NOTFOUND", "READERS_FULL")
        steps = commit, begin, get, advance, look
        share(run, pools, *steps, refusals=refusals, around=ending_its_writer)
    assert not lmdb._writing


@scenario
def binding_cairo(run: Run) -> None:
    """Threads draw from each other's surfaces and buffers, and every PDF comes out whole."""
    cairo = binding("cairo")
    files: list[io.BytesIO] = []
    images = Pool(lambda: cairo.ImageSurface(8, 8, bytearray(256)))
    contexts, views, fonts = Pool(), Pool(), Pool(lambda: cairo.font("serif"))

    def begin(chance: Random) -> None:
        if chance.randrange(20):
            surface = images.any(chance) if chance.randrange(4) else cairo.ImageSurface(8, 8)
        else:
            files.append(file := io.BytesIO())
            surface = cairo.PDFSurface(file, 8, 8)
        contexts.put(chance, cairo.Context(surface))

    def draw(chance: Random) -> None:
        (context := contexts.any(chance)).set_source_rgb(0, 0, 0)
        context.rectangle(chance.randrange(8), 0, 2, 8)
        context.fill()

    def copy(chance: Random) -> None:
        (context := contexts.any(chance)).set_source_surface(images.any(chance), 0, 0)
        context.paint()

    def set_font(chance: Random) -> None:
        (context := contexts.any(chance)).font = fonts.any(chance)
        assert context.font.family == "serif"

    def view(chance: Random) -> None:
        if isinstance(surface := contexts.any(chance).target, cairo.ImageSurface):
            views.put(chance, surface.pixels)

    def look(chance: Random) -> None:
        assert set(views.any(chance)) <= {0, 255}

    share(run, [images, contexts, views, fonts], begin, draw, copy, set_font, view, look)
    assert all(file.getvalue().endswith(b"%%EOF\n") for file in files)
