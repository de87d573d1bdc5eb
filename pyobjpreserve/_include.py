"""Where the C headers are."""

import os


def get_include() -> str:
    """Return the folder that holds ``pyobjpreserve.h``."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
