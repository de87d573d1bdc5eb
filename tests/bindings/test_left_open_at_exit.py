"""Each example, with everything still open when Python exits, under poisoned memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stress.__main__ import POISON

pytestmark = [pytest.mark.thread_unsafe(reason="starts processes"), pytest.mark.iterations(1)]
RUNS = int(os.environ.get("EXIT_RUNS", "2"))

SQLITE = """
db = Connection(path)
db.define("twice", lambda value: 2 * value if db else None)
db.execute("pragma journal_mode = wal")
db.execute("pragma synchronous = off")
db.execute("create table t as select twice(21)")
db.execute("begin")
db.execute("insert into t values (0)")
next(rows := iter(Statement(db, "select * from t")))
"""
LMDB = """
env = Environment(path, sync=False)
(writer := Writer(env))[b"key"] = b"committed"
writer.commit()
value = (reader := Reader(env))[b"key"]
(writer := Writer(env))[b"key"] = b"abandoned"
env.cursors = [iter(reader), iter(writer)]
"""
CAIRO = """
image = ImageSurface(4, 4, bytearray(b"\\xff" * 64))
image.context = context = Context(PDFSurface(open(path, "wb"), 4, 4))
context.font, pixels = font("serif"), image.pixels
context.set_source_surface(image, 0, 0)
context.paint()
"""
XML = """
loose = Document("<a><b>text</b></a>").root.children[0]
loose.remove()

class Saver:
    def __del__(self, open=open):
        with open(path, "w") as file:
            file.write(loose.text)

saver = Saver()
"""
GOBJECT = """
import time
store, action, loop, file = ListStore(), Action("save"), MainLoop(), open(path, "w")
store.append(store)
store.append(action)
action.handlers.append(lambda _: file.write(str(len(store))))
loop.call_soon(lambda: time.sleep(0.02))
loop.call_soon(action.activate)
"""


def sqlite_is_saved(sqlite, path):
    assert not Path(f"{path}-wal").exists()  # which only a close that succeeds removes
    with sqlite.Connection(path) as db:
        return db.execute("select * from t") == [(42,)]


def lmdb_is_saved(lmdb, path):
    with lmdb.Environment(path) as env:
        return dict(lmdb.Writer(env)) == {b"key": b"committed"}


CASES = {
    "sqlite": (SQLITE, sqlite_is_saved),
    "lmdb": (LMDB, lmdb_is_saved),
    "cairo": (CAIRO, lambda _, path: path.read_bytes().endswith(b"%%EOF\n")),
    "xmltree": (XML, lambda _, path: path.read_text() == "text"),
    "gobject": (GOBJECT, lambda _, path: path.read_text() == "2"),
}


@pytest.mark.parametrize("name", CASES)
def test_nothing_goes_wrong_and_nothing_is_lost(example, name, tmp_path):
    module, (program, is_saved) = example(name), CASES[name]
    for run in range(RUNS):
        path = tmp_path / str(run)
        done = subprocess.run(
            [
                sys.executable,
                "-c",
                f"from {module.__name__} import *\npath = {str(path)!r}{program}",
            ],
            cwd=Path(__file__).parents[2],
            env=os.environ | POISON | {"PYTHONMALLOC": "debug"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stderr) == (0, "")
        assert is_saved(module, path)
