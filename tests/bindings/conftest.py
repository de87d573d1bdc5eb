import ctypes.util
import importlib
import sys

import pytest

LIBRARIES = {"sqlite": "sqlite3", "xmltree": "xml2", "gobject": "gio-2.0"}
NEED_CFFI = {"chipmunk", "xml2", "gio-2.0"}


@pytest.fixture(scope="session")
def library():
    def find(name):
        if sys.version_info < (3, 14) and name in NEED_CFFI:
            pytest.skip("cffi does not support free-threaded 3.13")
        path = ctypes.util.find_library(name) or pytest.skip(f"lib{name} is not installed")
        try:
            ctypes.CDLL(path)
        except OSError:  # under an emulator, the search finds the host's libraries
            pytest.skip(f"lib{name} is not installed for this processor")
        return path

    return find


@pytest.fixture(scope="session")
def example(library):
    def load(name):
        library(LIBRARIES.get(name, name))
        return importlib.import_module(f"examples.bindings.{name}")

    return load
