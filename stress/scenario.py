"""What a scenario is, and what it is given."""

import importlib
import pkgutil
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyobjpreserve.testing import race

from . import scenarios


@dataclass(frozen=True)
class Run:
    """One pass of a scenario. With the default iterations it should take a second or two."""

    threads: int
    iterations: int
    seed: int

    def random(self, stream: int = 0) -> random.Random:
        return random.Random(f"{self.seed}/{stream}")

    def on_threads(self, work: Callable[[int], Any], *others: Callable[[], Any]) -> list[Any]:
        """Race ``work(index)`` on each of the run's threads, and ``others`` on one more each."""
        workers = [partial(work, index) for index in range(self.threads)]
        return race(*workers, *others, timeout=float("inf"))  # the process has its own watchdog


class Unavailable(Exception):
    """The scenario cannot run on this interpreter. The message says why."""


Scenario = Callable[[Run], None]
_registry: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    """Register a function, which asserts on values. Its docstring's first line describes it."""
    _registry[function.__name__.replace("_", "-")] = function
    return function


def all_scenarios() -> dict[str, Scenario]:
    for module in pkgutil.iter_modules(scenarios.__path__):
        importlib.import_module(f"{scenarios.__name__}.{module.name}")
    return dict(_registry)
