"""Prints what a compiler or CMake needs in order to build against this package."""

import argparse
import shlex
import sysconfig
from pathlib import Path

from ._include import get_include


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pyobjpreserve", description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    for flag, text in {
        "--includes": "the flags for an extension module: our headers and Python's",
        "--standalone": "the flags and sources for a C program that has no Python",
        "--cmake-dir": "the folder to give CMake as pyobjpreserve_DIR",
    }.items():
        choice.add_argument(flag, action="store_true", help=text)
    options = parser.parse_args()
    package = Path(get_include()).parent
    if options.cmake_dir:
        print(package / "cmake")
    elif options.includes:
        print(shlex.join([f"-I{get_include()}", f"-I{sysconfig.get_path('include')}"]))
    else:
        sources = sorted(map(str, package.glob("c/*/*.c")))
        print(shlex.join(["-DPOBJ_STANDALONE", f"-I{get_include()}", "-pthread", *sources]))


if __name__ == "__main__":
    main()
