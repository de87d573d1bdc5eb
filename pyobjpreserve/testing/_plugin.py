"""What ``pytest --check-native-leaks`` does.

The check runs on pytest's own thread after teardown, when the threads of pytest-run-parallel have
ended. It wraps no test function and adds no fixture, so it cannot make a test serial.
"""

import contextlib
import sys
import types
import unittest
import warnings
import weakref
from collections.abc import Generator
from typing import Any

import pytest

from ..debug._census import Record
from ..debug._heap import Heap
from ..debug._sites import now, tracking
from ._leaks import describe_leak, settle, survivors

_SHARED = (type, types.ModuleType, pytest.Config, pytest.Collector, pytest.Item)


class LeakCheck:
    def __init__(self, config: pytest.Config) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(tracking())
        config.add_cleanup(stack.close)
        self.start = self.end = 0
        self.passed = False
        self.case: weakref.ref[unittest.TestCase] | None = None
        self.fixture_sites: list[range] = []
        self.fixture_values: dict[pytest.FixtureDef[Any], object] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self.passed = True
        self.start = self.end = 0
        self.case = None
        self.fixture_sites = []
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        # After teardown, the item would give a new TestCase instead of the one that ran.
        if isinstance(instance := getattr(item, "instance", None), unittest.TestCase):
            self.case = weakref.ref(instance)
        self.start = now()
        try:
            return (yield)
        finally:
            self.end = now()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        start = now()  # a test may ask for a fixture while it runs
        try:
            value = self.fixture_values[fixturedef] = yield
            return value
        finally:
            self.fixture_sites.append(range(start, now()))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self.fixture_values.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # The traceback of a failure, a skip or an expected failure holds the test's variables.
        self.passed = self.passed and report.passed and call.excinfo is None
        if report.when == "teardown" and self.passed and (leaked := self.leaks(item)):
            report.outcome = "failed"
            report.longrepr = describe_leak(leaked)
        return report

    def leaks(self, item: pytest.Item) -> list[Record]:
        if not self.end or item.get_closest_marker("allow_native_leaks") or not self.suspects():
            return []
        if isinstance(item, pytest.Function):
            item.funcargs = {}  # pytest drops them a moment later
        left = settle(self.suspects, wait=False)
        if not left:
            return []
        owned = self.owned_by_pytest(item)
        return settle(lambda: [r for r in self.suspects() if r.address not in owned])

    def owned_by_pytest(self, item: pytest.Item) -> set[int]:
        """Return what a fixture still in use, a parameter, ``self`` or a warning can reach."""
        instance = self.case() if self.case else getattr(item, "instance", None)
        owners = [*self.fixture_values.values(), instance, *_warning_logs()]
        if callspec := getattr(item, "callspec", None):
            owners += callspec.params.values()
        return Heap().reachable(owners, avoid=_leads_everywhere)

    def suspects(self) -> list[Record]:
        return [
            record
            for record in survivors(self.start, self.end)
            if not any(record.site in sites for sites in self.fixture_sites)
        ]


def _warning_logs() -> list[object]:
    """What leads to pytest's list of the test's warnings, for which there is no public way."""
    names = vars(warnings)
    context = names["_get_context"]() if "_get_context" in names else None
    return [context, getattr(names.get("_showwarnmsg_impl"), "__self__", None)]


def _leads_everywhere(node: Any) -> bool:
    """Whether this is a class, a module, its globals or a part of pytest: no fixture owns those."""
    if type(node) is dict:
        return "__builtins__" in node or node is sys.modules
    return issubclass(type(node), _SHARED)
