"""Declares pyobjpreserve as a dependency, to build and to run.

It is not on PyPI, so it is named by where it lies: $PYOBJPRESERVE_URL, or else the clone that this
example is in. With a fixed URL, two lines of pyproject.toml do the same: see docs/tutorial.md.
"""

import os
from importlib.metadata import Distribution
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent
if url := os.environ.get("PYOBJPRESERVE_URL"):
    runtime = f"pyobjpreserve @ {url}"
elif (HERE / "PKG-INFO").exists():  # an sdist, which remembers where it was made
    runtime = next(r for r in Distribution.at(HERE).requires if r.startswith("pyobjpreserve"))
else:
    runtime = f"pyobjpreserve @ {HERE.parents[1].as_uri()}"


class Build(build_ext):
    def run(self) -> None:
        import pyobjpreserve  # not earlier: this file is first run to learn that it is needed

        self.include_dirs.append(pyobjpreserve.get_include())
        super().run()


threads = ["-pthread"]
setup(
    setup_requires=[runtime],
    install_requires=[runtime],
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(
            "loader._loader", ["loader.c"], extra_compile_args=threads, extra_link_args=threads
        )
    ],
)
