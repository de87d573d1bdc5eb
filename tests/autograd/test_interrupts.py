"""What a Ctrl-C or a fork leaves behind. Each stress scenario says what it checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs interval timers and fork()")
@pytest.mark.parametrize(
    "scenario", ["interrupted-autograd", "interrupted-no-grad", "forked-offload"]
)
def test_autograd_stays_whole(scenario):
    command = [sys.executable, "-m", "stress", scenario]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and " ok " in done.stdout, done.stdout + done.stderr
