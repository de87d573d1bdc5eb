"""Runs the other files' tests under mpiexec, and what can only be seen from outside a job."""

import math
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SHARED = [
    HERE / f"test_dist_{name}.py"
    for name in ("launch", "tensors", "ops", "pipeline", "collectives", "ownership", "replicas")
]
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
# With pytest's default folder, the ranks would race to delete the same old ones as they exit.
PYTEST_IN_OWN_FOLDER = """
import os, sys, pytest
sys.exit(pytest.main([f"--basetemp={sys.argv[1]}/{os.getpid()}", *sys.argv[2:]]))
"""

pytestmark = [pytest.mark.thread_unsafe, pytest.mark.iterations(1)]
needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec: pip install mpi4py mpich")


@pytest.fixture
def only_in_the_plain_run(request):
    if int(request.config.getoption("iterations", 1)) > 1:
        pytest.skip("the job would be the same as in the run with no --iterations")


def python(ranks, *arguments, **variables):
    launcher = [] if ranks is None else [MPIEXEC, "-n", str(ranks)]
    quick_start = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [*launcher, sys.executable, "-W", "error", *arguments],
        env={
            **os.environ,
            **quick_start,
            "PYTEST_ADDOPTS": "",
            "MPIEXEC_TIMEOUT": "180",
            **variables,
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_same_tests_pass_under_mpiexec(ranks, only_in_the_plain_run, tmp_path):
    options = ["-qx", "--tb=short", "-pno:cacheprovider", "-omarkers=iterations\nthread_unsafe"]
    job = python(ranks, "-c", PYTEST_IN_OWN_FOLDER, tmp_path, *options, *SHARED)
    assert job.returncode == 0 and job.stdout.count(" passed") == ranks, job.stdout + job.stderr


@needs_mpi
def test_the_example_has_the_same_loss_both_ways(only_in_the_plain_run):
    example = HERE.parents[1] / "examples" / "pipeline_digits.py"
    jobs = [python(ranks, example, "--epochs", "2") for ranks in (None, 2)]
    assert [job.returncode for job in jobs] == [0, 0], jobs
    threads, processes = (job.stdout.splitlines() for job in jobs)
    assert "threads" in threads[0] and "MPI" in processes[0]
    assert threads[1:] == processes[1:]
    assert float(threads[1].split()[-1]) < math.log(10) / 2  # half the loss of guessing


STUCK = """
import time
import pyobjpreserve.distributed as dist
from pyobjpreserve.distributed import _mpi, _rank, _threads

_mpi.GRACE_SECONDS = _threads.GRACE_SECONDS = 0.1

def run():
    _rank.running.link.timeout = 0.1  # only now: the processes may be slow to start
    x = dist.shard_tensor([1, 2], dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    time.sleep(1000) if dist.get_rank() else x.numpy()

try:
    dist.launch(run, 2)
except TimeoutError as error:
    print(error, error.__notes__, flush=True)
    raise
"""


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=needs_mpi)])
def test_a_rank_that_never_comes_back_does_not_hang_the_program(ranks):
    job = python(ranks, "-c", STUCK)
    assert job.returncode == 1, job.stdout + job.stderr
    assert "rank 0 waited 0.1 s for rank 1" in job.stdout
    assert "ranks [1] are still running" in job.stdout


def test_threads_do_not_import_mpi4py():
    code = (
        "import sys, pyobjpreserve.distributed as d; print(d.launch(d.get_rank, 2), *sys.modules)"
    )
    output = python(None, "-c", code).stdout
    assert output.startswith("[0, 1]") and "mpi4py" not in output


CHILD = "import pyobjpreserve.distributed as d; assert d.launch(d.get_rank, 3) == [0, 1, 2]"


@needs_mpi
@pytest.mark.parametrize(
    ("before", "close_fds"), [("pass", True), ("import pyobjpreserve.distributed", False)]
)
def test_a_subprocess_of_a_rank_is_no_rank(before, close_fds, only_in_the_plain_run):
    code = f"""
import subprocess, sys
{before}
subprocess.run([sys.executable, "-c", {CHILD!r}], check=True, close_fds={close_fds})
import pyobjpreserve.distributed as d
assert d.launch(d.get_rank, 2) == [0, 1] and "mpi4py" in sys.modules
"""
    job = python(2, "-c", code)
    assert job.returncode == 0, job.stdout + job.stderr
