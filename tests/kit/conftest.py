"""Builds the modules in native/ as another author would, against the installed headers."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import pyobjpreserve as po

NATIVE = Path(__file__).with_name("native")
COMPILERS = {
    ".c": [*shlex.split(os.environ.get("CC", "cc")), "-std=c11"],
    ".cpp": [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17"],
}


@pytest.fixture(scope="session")
def compile_source():
    def run(source, *options, include=None):
        folders = ["-I", include or po.get_include(), "-isystem", sysconfig.get_path("include")]
        command = [*COMPILERS[source.suffix], "-Wall", "-Wextra", "-Werror", *folders, *options]
        result = subprocess.run([*command, source], capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr

    return run


@pytest.fixture(scope="session")
def build_module(compile_source, tmp_path_factory):
    def build(name, include=None, options=()):
        source = NATIVE / name
        library = tmp_path_factory.mktemp("native") / f"{source.stem}.so"
        linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        options = ["-shared", "-fPIC", "-pthread", *linking, *options, "-o", library]
        compile_source(source, *options, include=include)
        spec = importlib.util.spec_from_file_location(source.stem, library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return build


@pytest.fixture(scope="session")
def cpp(build_module):
    module = build_module("cpp_module.cpp")

    class Cell(po.Object, native="cpp_module.Cell"):
        pass

    module.Cell = Cell
    return module
