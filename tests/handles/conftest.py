import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from stress.__main__ import POISON
from stress.strict import WAYS, binding

ROOT = Path(__file__).parents[2]
_binding = functools.cache(binding.make)


@pytest.fixture(params=WAYS)
def c(request):
    """The strict library's binding, in each way. No test may make it count a misuse."""
    yield (made := _binding(request.param))
    assert made.lib.misuses() == 0


@pytest.fixture
def one():
    """The same in one way, for tests that do not depend on it."""
    yield (made := _binding(WAYS[-1]))
    assert made.lib.misuses() == 0


@pytest.fixture
def run(tmp_path):
    """Runs a program as __main__ with poisoned memory, and returns what it printed."""

    def run(*parts, arguments=()):
        # Parallel threads share a fixture's tmp_path, so each program needs a file of its own.
        with tempfile.NamedTemporaryFile("w", suffix=".py", dir=tmp_path, delete=False) as program:
            program.write("\n".join(map(textwrap.dedent, parts)))
        path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)])
        done = subprocess.run(
            [sys.executable, "-W", "ignore", program.name, *arguments],
            cwd=tmp_path,
            env={**os.environ, **POISON, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=int(os.environ.get("POBJ_TEST_TIMEOUT", "120")),
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout.strip()

    return run
