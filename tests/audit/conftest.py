import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def planted_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("planted") / "planted.so"
    source = Path(__file__).with_name("planted.c")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
    return str(library)


@pytest.fixture(autouse=True)
def scripts_go_with_the_test(tmp_path):
    before, tempfile.tempdir = tempfile.tempdir, str(tmp_path)
    yield
    tempfile.tempdir = before
