"""Control of the test build, for a child of ``isolated(hooks=True)``."""

import functools
import threading

from specimens import eventually

from pyobjpreserve import _runtime
from stress.native.build import load


@functools.cache
def hooks():
    return load("hooks", _runtime.__file__)


class Paused:
    """Calls a function on another thread, and returns once some thread has reached the point."""

    def __init__(self, point, function, *args):
        self.outcome = []
        self.thread = threading.Thread(
            target=lambda: self.outcome.append(function(*args)), daemon=True
        )
        hooks().arm(point)
        self.thread.start()
        eventually(hooks().is_paused)

    def finish(self):
        hooks().resume()
        self.thread.join()
        return self.outcome.pop()
