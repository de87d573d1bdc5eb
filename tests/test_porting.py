"""The porting guide, followed step by step: each command prints what the page shows."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parent.parent / "docs" / "porting.md"


@pytest.mark.thread_unsafe(reason="starts processes")
@pytest.mark.iterations(1)
def test_the_audit_fails_before_the_port_and_passes_after_it(tmp_path):
    pytest.importorskip("cffi")
    pytest.importorskip("cloudpickle")
    blocks = re.findall(r"^```(\w+)\n(.*?)\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    statuses = []
    for language, first, rest in blocks:
        if language == "python":
            (tmp_path / first.removeprefix("# ")).write_text(rest, "utf-8")
        elif language == "console":
            done = subprocess.run(
                [sys.executable, "-u", *shlex.split(first.removeprefix("$ python "))],
                cwd=tmp_path,
                env=os.environ | {"TMPDIR": str(tmp_path)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=200,
            )
            shown = rest.rstrip("\n")
            printed = done.stdout.rstrip("\n")
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
            statuses.append(done.returncode)
    assert statuses == [1, 0, 0, 0]
