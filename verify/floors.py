"""Holds the C files to the order in ``floors.toml``: ``python -m verify.floors``.

Each file is compiled, and ``nm`` says which symbols it defines and which it uses. So a call counts
however it was declared, and so does taking a function's address or reading a variable.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

ROOT = Path(__file__).parents[1]


def symbols(source: Path) -> tuple[set[str], set[str]]:
    """Those that a file defines for others, and those that it needs of others."""
    folders = [ROOT / "c/include", sysconfig.get_path("include"), numpy.get_include()]
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", "-DPOBJ_ASSERTIONS", "-w"]
    with tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch, "file.o")
        flags = [f"-I{folder}" for folder in folders]
        subprocess.run([*compiler, *flags, "-c", source, "-o", compiled], check=True)
        listing = subprocess.check_output(["nm", "-gP", compiled], text=True)
    prefix = "_" if sys.platform == "darwin" else ""
    kinds = {row.split()[0].removeprefix(prefix): row.split()[1] for row in listing.splitlines()}
    # A weak definition comes from a header, and is in every file.
    defined = {name for name, kind in kinds.items() if kind not in "UVWvw"}
    return defined, {name for name, kind in kinds.items() if kind == "U"}


def c_faults(folder: Path, floors: Sequence[str], hooks: str | None = None) -> Iterator[str]:
    """For one extension, whose floors name files under ``folder``."""
    floor_of = {
        f"{place}/{name}": number
        for number, (place, names) in enumerate(floor.split(":") for floor in floors)
        for name in names.split()
    }
    for place in sorted({Path(name).parent for name in floor_of}):
        for path in sorted((folder / place).glob("*.[ch]")):
            if f"{place}/{path.name}" not in floor_of:
                yield f"{place}/{path.name} is on no floor: add it to floors.toml"
    for name, floor in floor_of.items():
        text = (folder / name).read_text(encoding="utf-8")
        if not text.startswith("/*"):
            yield f"{name} does not open with a comment that says what it is for"
        for included in re.findall(r'^#include "(.*)"', text, re.M):
            header = Path(os.path.normpath(Path(name).parent / included)).as_posix()
            if floor_of.get(header, 0) > floor:
                yield f"{name} includes {header}, of a higher floor"

    declarations = (folder / hooks).read_text(encoding="utf-8") if hooks else ""
    allowed = set(re.findall(r"(\w+)\(", re.sub(r"/\*.*?\*/", "", declarations, flags=re.S)))
    above: dict[str, str] = {}
    for name in reversed([name for name in floor_of if name.endswith(".c")]):
        defined, used = symbols(folder / name)
        for symbol in sorted(used & above.keys() - allowed):
            yield f"{name} uses {symbol}, but {above[symbol]} is above it"
        above |= dict.fromkeys(defined, name)


def python_faults(root: Path, package: str) -> Iterator[str]:
    """What import-linter must overlook: a name taken from the package's top, where all floors meet.

    To import-linter, ``from . import _native`` looks the same.
    """
    top = root.joinpath(*package.split("."))
    modules = {path.name.partition(".")[0] for path in top.iterdir()}
    for path in sorted(top.rglob("*.py")):
        home = path.relative_to(root).parent.parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            names: list[str] = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = home[: len(home) + 1 - node.level] if node.level else ()
                source = ".".join([*start, *filter(None, [node.module])])
                names = [f"{source}.{alias.name}" for alias in node.names]
            for name in names:
                module = name[len(package) + 1 :].partition(".")[0]
                if f"{name}.".startswith(f"{package}.") and module not in modules:
                    yield f"{path.relative_to(root)} imports {name}, which is above every floor"


def extensions() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def main() -> int:
    faults = [fault for each in extensions().values() for fault in c_faults(ROOT / "c", **each)]
    faults += python_faults(ROOT, "pyobjpreserve.tensor")
    for fault in faults:
        print(fault)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
