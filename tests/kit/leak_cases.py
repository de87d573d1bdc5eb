"""The tests that test_leak_check.py runs under --check-native-leaks. Each name says the verdict."""

import sys
import threading
import unittest
import warnings

import pytest

import pyobjpreserve as po
from pyobjpreserve.testing import assert_no_leaks, race

KEPT = []
OLDER = [po.Object() for _ in range(8)]
ASKING = threading.Lock()  # getfixturevalue() is not thread-safe


class Node(po.Object):
    child = po.Field()


class Planted(po.Object):
    pass


def make_fixture(scope):
    @pytest.fixture(scope=scope)
    def fixture():
        KEPT.append(Node())
        race(lambda: KEPT.append(Node()))
        yield po.RefList()
        KEPT.append(Node())

    return fixture


per_function, per_class = make_fixture("function"), make_fixture("class")
per_module, per_session = make_fixture("module"), make_fixture("session")
lazy_function, lazy_module = make_fixture("function"), make_fixture("module")


@pytest.fixture(scope="module")
def lazy_outer(request):
    request.getfixturevalue("lazy_module")
    KEPT.append(Node())


@pytest.fixture(scope="module")
def everything(request):
    return request, sys.modules, Node, make_fixture


def test_leak_in_a_global():
    KEPT.append(Planted())  # planted


def test_leak_while_an_older_object_is_freed():
    OLDER.pop()
    KEPT.append(Planted())  # planted


def test_leak_on_another_thread_beside_fixtures(everything, request):
    with ASKING:
        request.getfixturevalue("lazy_function")
    race(lambda: KEPT.append(Planted()))  # planted


def test_clean_fixtures(per_function, per_class, per_module, per_session):
    assert len(per_session) == 0


def test_clean_lazy_fixtures(request):
    with ASKING:
        request.getfixturevalue("lazy_function")
        request.getfixturevalue("lazy_outer")


def test_clean_stores_in_fixtures(per_function, per_module, per_session):
    per_function.append(Node())
    per_module.append(Node())
    per_session.note = {"attribute": po.Ref(Node())}


def test_clean_cycle():
    node = Node()
    node.child = po.RefList([node])
    node.itself = node


def test_clean_caught_exception():
    with pytest.raises(KeyError) as caught:
        raise KeyError(Node())
    assert caught.value


@pytest.mark.filterwarnings("always")
def test_clean_warning_that_pytest_records():
    warnings.warn("not closed", ResourceWarning, stacklevel=1, source=Node())


@pytest.mark.parametrize("given", [Node()])
def test_clean_parameter(given):
    given.child = Node()


class TestMethods:
    def test_clean_self(self):
        self.node = Node()


class TestWithUnittest(unittest.TestCase):
    def setUp(self):
        self.prepared = Node()

    def test_clean_self_of_a_test_case(self):
        self.node = Node()


@pytest.mark.allow_native_leaks
def test_clean_marked():
    KEPT.append(Node())


def test_clean_skipped():
    KEPT.append(Node())
    pytest.skip()


@pytest.mark.xfail(strict=True)
def test_clean_expected_failure():
    assert not Node()


def test_fails():
    assert not Node()


def test_clean_after_a_failure():
    assert Node()


def test_clean_assert_no_leaks():
    with assert_no_leaks():
        Node()
