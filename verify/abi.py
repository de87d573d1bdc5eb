"""Record the C ABI of a release, as assertions that every later header must pass.

``python -m verify.abi 0.3`` writes ``tests/kit/abi/0.3.c`` from the headers of HEAD.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .checks import ROOT, compiler

RECORDS = ROOT / "tests" / "kit" / "abi"


@dataclass(frozen=True)
class Declarations:
    """What ``pyobjpreserve.h`` declares. Each member and function has its text, by name."""

    constants: list[str]
    structs: dict[str, dict[str, str]]
    functions: dict[str, str]


def _output(*command: str | Path, given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def declared_name(declaration: str) -> str:
    """The name of a function, of a pointer to one, or of any other member."""
    found = re.search(r"\( ?\*(\w+)\)|(\w+) ?(?:\((?! ?\*)|\[|$)", declaration)
    assert found, declaration
    return found[1] or found[2]


def _by_name(declarations: list[str]) -> dict[str, str]:
    return {declared_name(each.strip()): each.strip() for each in declarations if each.strip()}


def read_header(folder: Path) -> Declarations:
    header = folder / "pyobjpreserve.h"
    code = " ".join(_output(*compiler(), "-E", "-P", header).split())
    defined = re.findall(
        r"^#define (POBJ_\w*[A-Z\d])\b(.*)", _output(*compiler(), "-E", "-dM", header), re.M
    )
    numbers = [name for name, text in defined if re.fullmatch(r" (\(\(\w+\))?[\d <)]+", text)]
    enums = "".join(re.findall(r"enum \{(.*?\})", code))
    return Declarations(
        constants=[*re.findall(r"(POBJ_\w+) =", enums), *sorted(numbers)],
        structs={
            name: _by_name(body.split(";"))
            for name, body in re.findall(r"struct (pobj_\w+) \{(.*?)\}", code)
        },
        functions=_by_name(re.findall(r"static inline ([^;{]*\bpobj_\w*[a-z] ?\([^;{]*)", code)),
    )


def _evaluate(folder: Path, expressions: list[str]) -> dict[str, str]:
    prints = "".join(f'printf("%lld\\n", (long long)({each}));' for each in expressions)
    source = f"#include <pyobjpreserve.h>\nint main(void) {{ {prints} }}"
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "values")
        _output(*compiler(), "-I", folder, "-x", "c", "-", "-o", program, given=source)
        return dict(zip(expressions, _output(program).split(), strict=True))


def record(folder: Path, release: str) -> str:
    found = read_header(folder)
    offsets = [
        f"offsetof({kind}, {name})" for kind in found.structs for name in found.structs[kind]
    ]
    sizes = [f"sizeof({kind})" for kind in found.structs]
    value = _evaluate(folder, [*found.constants, *offsets, *sizes])
    capsule = re.search(r"POBJ_CAPSULE_NAME (.*)", (folder / "pyobjpreserve_table.h").read_text())
    assert capsule
    lines = [
        f"/* The C ABI of release {release}, as verify/abi.py recorded it. Never edit it. */",
        '#include "frozen.h"',
        "",
        f"TABLE({capsule[1]}, {value['POBJ_API_VERSION']}, {value['sizeof(pobj_table)']})",
    ]
    for kind, members in found.structs.items():
        lines += ["", f"SIZE({kind}, {value[f'sizeof({kind})']})"] if kind != "pobj_table" else [""]
        for name, text in members.items():
            offset, its_type = (
                value[f"offsetof({kind}, {name})"],
                re.sub(rf"\b{name}\b", "", text, count=1),
            )
            lines.append(f"MEMBER({kind}, {name}, {offset}, {its_type.strip()})")
    lines.append("")
    for name in found.constants:
        if name != "POBJ_API_VERSION":
            number = int(value[name])
            lines.append(
                f"CONSTANT({name}, {number if abs(number) < 2**31 else hex(number % 2**64)})"
            )
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m verify.abi", description=__doc__)
    parser.add_argument("release", help="such as 0.3")
    parser.add_argument("commit", nargs="?", default="HEAD", help="default: HEAD")
    options = parser.parse_args()
    path = RECORDS / f"{options.release}.c"
    if path.exists():
        parser.error(f"{path} exists, and the ABI of a release never changes")
    git: list[str | Path] = ["git", "-C", ROOT]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("pyobjpreserve.h", "pyobjpreserve_table.h"):
            text = _output(*git, "show", f"{options.commit}:c/include/{name}")
            Path(folder, name).write_text(text, encoding="utf-8")
        path.write_text(record(Path(folder), options.release), encoding="utf-8")
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
