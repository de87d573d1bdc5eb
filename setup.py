"""Builds the extensions. Everything else is in pyproject.toml."""

import os
import shutil
import sys
from glob import glob

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# What other packages build with, and where the installed package keeps it.
SHIPPED = {
    "c/include": "include",
    "c/cmake": "cmake",
    "c/core": "c/core",
    "c/tensor": "c/tensor",
    "docs": "docs",  # which the findings of an audit link to
}


class Build(build_ext):
    """Chooses the compiler's flags, and puts the shipped sources beside the runtime."""

    def build_extension(self, ext: Extension) -> None:
        if ext in extensions and self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/std:c11", "/experimental:c11atomics"]
        elif ext in extensions:
            ext.extra_compile_args = ["-std=gnu11", "-fvisibility=hidden", "-flto=auto"]
            ext.extra_compile_args += ["-fno-plt"] if sys.platform == "linux" else []
            ext.extra_link_args = ["-flto=auto", *(["-ldl"] if sys.platform == "linux" else [])]
        super().build_extension(ext)

    def run(self) -> None:
        super().run()
        package = os.path.dirname(self.get_ext_fullpath("pyobjpreserve._runtime"))
        for source, place in SHIPPED.items():
            shutil.copytree(source, os.path.join(package, place), dirs_exist_ok=True)


def extension(name: str, folders: list[str], *include_dirs: str) -> Extension:
    sources = sorted(path for folder in folders for path in glob(f"c/{folder}/*.c"))
    headers = sorted(glob("c/*/*.h"))
    return Extension(name, sources, depends=headers, include_dirs=["c/include", *include_dirs])


extensions = [
    extension("pyobjpreserve._runtime", ["core", "tensor", "python", "handles"]),
    extension("pyobjpreserve.tensor._native", ["autograd"], numpy.get_include()),
]

# cffi does not support free-threaded 3.13, and a marker cannot tell that build from the other.
binding = {"cffi_modules": ["build_ffi.py:ffibuilder"]} if sys.version_info >= (3, 14) else {}

setup(ext_modules=list(extensions), cmdclass={"build_ext": Build}, **binding)
