import ctypes.util
import sys

import pytest


@pytest.fixture(scope="session")
def library():
    def find(name):
        if sys.version_info < (3, 14):
            pytest.skip("cffi does not support free-threaded 3.13")
        return ctypes.util.find_library(name) or pytest.skip(f"lib{name} is not installed")

    return find
