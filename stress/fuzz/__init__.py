"""A seeded fuzzer for the collector, on one thread.

An entry of ``gc.callbacks`` that comes after the runtime's runs between the mirror's walk and the
collector's verdict, and a finalizer runs between that verdict and the clearing. Either can make any
edit that another thread could. Both do so here, to a random graph and to a plain model of it.
"""

from .window import fuzz

__all__ = ["fuzz"]
