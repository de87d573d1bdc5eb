"""Finding the lifetime and thread faults of any binding.

A *scenario* is a few lines of Python that use one object. A *round* goes through them once, and a
*run* is one child process doing rounds of one scenario.

In the caller, ``_sending`` pickles the functions, ``_search`` chooses among ``_scenarios``,
``_processes`` starts each run, ``_hangs`` watches it and ``_report`` writes up the result. In the
child, ``_child`` does the rounds with ``_steps``, ``_reading`` and ``_growth``. Both know ``_run``.
"""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from ._processes import Children
from ._report import Report, progress_line, write_up
from ._run import IN_CHILD
from ._search import Search
from ._sending import pack


def audit[T](make: Callable[[], T], *operations: Callable[[T], Any], seconds: float = 10) -> Report:
    """Try to crash, hang or leak the objects that ``make()`` builds, for about ``seconds``.

    Each operation takes such an object, and may raise. They run in child processes: on two threads,
    around ``close()``, in garbage, at exit and across ``fork``. A fault is an ``AssertionError``
    with the stacks and a script that repeats it. Otherwise what was tried is printed and returned.

    Functions that cannot be pickled are a ``TypeError``. If a child cannot load them, or ``make``
    raises, that is a ``RuntimeError``.

    >>> import io
    >>> from pyobjpreserve.testing import audit
    >>> report = audit(io.BytesIO, lambda file: file.tell(), seconds=1)
    The audit found no fault...
    >>> len(report.findings)
    0
    """
    __tracebackhide__ = True
    for function in (make, *operations):
        if not callable(function):
            raise TypeError(
                "audit() needs a function that makes the object, and then functions that take it, "
                f"not a {type(function).__name__}"
            )
    if not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise ValueError(f"audit() needs seconds to be a finite number above 0, not {seconds!r}")
    if IN_CHILD in os.environ:
        raise RuntimeError(
            "audit() was called in a child of audit(), which imports the modules that the "
            "functions come from. Call it from a function, not while such a module is imported."
        )
    parcel = pack(make, operations)
    with Children(parcel, float(seconds)) as children, progress_line() as show:
        search = Search(children, len(operations), float(seconds), show)
        search.run()
    report = write_up(search, parcel)
    if report.findings:
        error = AssertionError(str(report))
        vars(error)["report"] = report
        raise error
    print(report)
    return report
