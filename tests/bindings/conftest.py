import ctypes.util
import sys

import pytest


@pytest.fixture(scope="session")
def library():
    def find(name):
        if sys.version_info < (3, 14):
            pytest.skip("cffi does not support free-threaded 3.13")
        path = ctypes.util.find_library(name) or pytest.skip(f"lib{name} is not installed")
        try:
            ctypes.CDLL(path)
        except OSError:  # under an emulator, the search finds the host's libraries
            pytest.skip(f"lib{name} is not installed for this processor")
        return path

    return find
