"""Builds the extensions. Everything else is in pyproject.toml."""

import os
import shutil
import sys
from glob import glob

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithHeaders(build_ext):
    """Puts the public headers beside the extension, where get_include() looks."""

    def run(self) -> None:
        super().run()
        package = os.path.dirname(self.get_ext_fullpath("pyobjpreserve._runtime"))
        shutil.copytree("c/include", os.path.join(package, "include"), dirs_exist_ok=True)


runtime = Extension(
    "pyobjpreserve._runtime",
    sources=sorted(glob("c/*/*.c")),
    depends=sorted(glob("c/*/*.h")),
    include_dirs=[numpy.get_include()],
    extra_compile_args=["-std=gnu11", "-fvisibility=hidden", "-fno-plt", "-flto=auto"],
    extra_link_args=["-flto=auto"],
)

# cffi does not support free-threaded 3.13, and a marker cannot tell that build from the other.
binding = {"cffi_modules": ["build_ffi.py:ffibuilder"]} if sys.version_info >= (3, 14) else {}

setup(ext_modules=[runtime], cmdclass={"build_ext": BuildWithHeaders}, **binding)
