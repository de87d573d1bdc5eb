"""assert_no_leaks, and the pytest plugin run on leak_cases.py."""

import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pyobjpreserve as po
from pyobjpreserve.testing import assert_no_leaks, race

CASES = Path(__file__).with_name("leak_cases.py")
SOURCE = CASES.read_text()
NAMES = re.findall(r"def (test_\w+)", SOURCE)
once = pytest.mark.iterations(1)
whole_process = pytest.mark.thread_unsafe(reason="counts the whole process")


class Node(po.Object):
    child = po.Field()


@whole_process
@once
def test_a_leak_is_named_even_if_an_older_object_is_freed():
    kept = [Node()]
    with pytest.raises(AssertionError) as caught, assert_no_leaks():
        line = sys._getframe().f_lineno + 1
        race(lambda: kept.__setitem__(0, Node()))
    assert str(caught.value).startswith(
        f"1 native object leaked:\n1 {__name__}.Node\n    1 made in {__file__}:{line}\n"
    )
    assert "- variable kept of " in str(caught.value)


@whole_process
@once
def test_cycles_older_objects_and_late_releases_are_not_leaks():
    older, later = Node(), []
    with assert_no_leaks():
        cycle = Node()
        cycle.child = cycle
        del cycle
        later.append(Node())
        timer = threading.Timer(0.01, later.clear)
        timer.start()
    timer.join()
    assert older.child is None


@whole_process
@once
def test_blocks_nest():
    kept = []
    with pytest.raises(AssertionError, match="^1 native"), assert_no_leaks():
        kept.append(Node())
        with assert_no_leaks():
            Node()
        kept.append("the inner block passed")
    assert len(kept) == 2


def test_an_exception_passes_through():
    with pytest.raises(KeyError), assert_no_leaks():
        kept = Node()
        raise KeyError(kept)


def start_pytest(folder, *options):
    shutil.copy(CASES, folder / "test_cases.py")
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    plugins = ["-p", "pyobjpreserve", "-p", "no:cacheprovider"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "--strict-markers", *plugins, *options],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


@pytest.fixture(scope="module", params=[1, 3], ids=["plain", "parallel"])
def outcome(request, tmp_path_factory):
    """The threads, pytest's output, and for each case the text of its failures."""
    folder = tmp_path_factory.mktemp("leaks")
    options = ["--junitxml=report.xml", "-p", "run-parallel", f"--parallel-threads={request.param}"]
    result = start_pytest(folder, "--check-native-leaks", *options)
    assert result.returncode == 1, result.stdout + result.stderr
    problems = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        texts = [child.text for child in case if child.tag in ("error", "failure")]
        problems.setdefault(case.get("name").partition("[")[0], []).extend(texts)
    return request.param, result.stdout, problems


def test_clean_tests_pass(outcome):
    clean = {name: found for name, found in outcome[2].items() if "_clean_" in name}
    assert clean == {name: [] for name in NAMES if "_clean_" in name}


def test_each_leak_is_caught_with_its_class_and_line(outcome):
    threads, _, problems = outcome
    planted = [n for n, text in enumerate(SOURCE.splitlines(), 1) if text.endswith("# planted")]
    for name, line in zip([name for name in NAMES if "_leak_" in name], planted, strict=True):
        (text,) = problems[name]
        expected = rf"{threads} native objects? leaked:\n{threads} test_cases.Planted\n"
        assert re.match(rf"{expected}    {threads} made in .*test_cases.py:{line}\n", text), text
        assert "- module test_cases\n    .KEPT -> list\n" in text


def test_a_failing_test_is_not_also_a_leak(outcome):
    (text,) = outcome[2]["test_fails"]
    assert "leaked" not in text


def test_tests_stay_parallel(outcome):
    threads, output, _ = outcome
    serial = re.findall(r"::(\w+) was not run in parallel", output)
    assert serial == (["test_clean_assert_no_leaks"] if threads > 1 else [])


@pytest.mark.thread_unsafe(reason="starts a subprocess")
@once
def test_unasked_the_plugin_loads_nothing(tmp_path):
    (tmp_path / "test_inert.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.allow_native_leaks\n"
        "def test_inert():\n"
        "    assert '_pyobjpreserve_pytest' in sys.modules\n"
        "    assert not {'pyobjpreserve', 'numpy', 'cffi'} & set(sys.modules)\n"
        "def test_leak():\n"
        "    import pyobjpreserve\n"
        "    sys.kept = pyobjpreserve.Object()\n"
    )
    result = start_pytest(tmp_path, "test_inert.py")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(
    sys.version_info < (3, 14) and "t" in sys.abiflags, reason="3.13t makes classes immortal"
)
def test_a_cycle_through_a_class_is_no_leak():
    def make():
        cls = type("Local", (po.Object,), {})
        cls.instance = cls()

    before = po.live_count()
    with assert_no_leaks():
        make()
    assert po.live_count() <= before
