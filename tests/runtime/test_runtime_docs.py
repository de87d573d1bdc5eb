"""The examples of docs/runtime.md run as written."""

import re
import sys

import pytest
from isolation import ROOT, run_python


@pytest.mark.thread_unsafe
@pytest.mark.iterations(1)
def test_the_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/runtime.md").read_text(), re.DOTALL)
    usable = [block for block in blocks if sys.version_info >= (3, 14) or ".ffi" not in block]
    done = run_python("-c", "\n".join(usable))
    assert usable and (done.returncode, done.stderr) == (0, "")
