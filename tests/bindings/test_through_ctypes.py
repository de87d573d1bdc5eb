"""The examples that can use either cffi or ctypes, through the one that this run does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from examples.bindings import loader


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
@pytest.mark.skipif(not loader.WITH_CFFI, reason="this run uses ctypes already")
def test_sqlite_lmdb_and_cairo_through_ctypes():
    names = ["sqlite", "lmdb", "cairo"]
    files = [Path(__file__).with_name(f"test_{name}_binding.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    environment = os.environ | {"EXAMPLES_WITH_CTYPES": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
