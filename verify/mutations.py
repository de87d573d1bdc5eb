"""Remove one protection at a time, in a temporary copy, and require the named tests to fail.

``python -m verify.mutations [NAME ...]``, where a name may be a beginning such as ``g6``. It takes
some minutes and is not part of CI, and it is meant for a free-threaded build.

The tables are in ``protections/``, one for each topic. Each entry replaces `old` by `new` in
`file`. Each of `tests` is a pytest -k expression over `folder` in tests/ (runtime by default) that
must then fail, as must each of the stress `scenarios`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
COPIED = ("c", "examples", "pyobjpreserve", "stress", "tests")
HANG_SECONDS = 25  # more than any test waits by itself
TESTS_FAILED = 1  # the exit status of pytest and of stress; a crash of pytest itself is negative


@dataclass(frozen=True)
class Mutation:
    name: str
    file: str
    old: str
    new: str
    tests: list[str] = field(default_factory=list)  # pytest -k expressions
    folder: str = "runtime"  # the one in tests/ that they choose from
    scenarios: list[str] = field(default_factory=list)  # of the stress suite
    python: str = ""  # the one version on which the protection matters

    def applied_to(self, source: str) -> str:
        if source.count(self.old) != 1:
            raise SystemExit(f"{self.name}: {self.file} must have {self.old!r} exactly once")
        return source.replace(self.old, self.new)


def read_table() -> list[Mutation]:
    mutations = [
        Mutation(name, **row)
        for path in sorted(Path(__file__).with_name("protections").glob("*.toml"))
        for name, row in tomllib.loads(path.read_text(encoding="utf-8")).items()
    ]
    return [each for each in mutations if each.python in ("", sysconfig.get_python_version())]


class Copy:
    """A copy of the project whose extension is the test build, which compiles quickly."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for part in COPIED:
            shutil.copytree(
                ROOT / part,
                folder / part,
                ignore=shutil.ignore_patterns("_runtime*.so", "_native*.so"),
            )
        shutil.copy(ROOT / "pyproject.toml", folder)

    def python(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env={**os.environ, "POBJ_TEST_TIMEOUT": str(HANG_SECONDS)},
            capture_output=True,
            text=True,
            timeout=600,
        )

    def build(self) -> None:
        code = "from tests.runtime.isolation import build_with_hooks as build; print(build())"
        done = self.python("-c", code)
        if done.returncode:
            raise SystemExit(done.stderr)
        for module in ("_runtime", "tensor/_native"):
            name = f"{module}{sysconfig.get_config_var('EXT_SUFFIX')}"
            shutil.copy(done.stdout.strip(), self.folder / "pyobjpreserve" / name)

    def pytest(self, folder: str, expression: str) -> subprocess.CompletedProcess[str]:
        options = ["-qx", f"--basetemp={self.folder / 'scratch'}"]
        return self.python("-m", "pytest", *options, f"tests/{folder}", "-k", expression)

    def stress(self, *scenarios: str) -> subprocess.CompletedProcess[str]:
        return self.python(
            "-m", "stress", *scenarios, "--timeout", str(HANG_SECONDS), "--seconds", "3"
        )

    def check_unchanged(self, mutations: list[Mutation]) -> None:
        """A failure means something only if the same test passes with the protection."""
        self.build()
        runs = []
        for folder in sorted({each.folder for each in mutations if each.tests}):
            tests = [test for each in mutations if each.folder == folder for test in each.tests]
            runs.append(self.pytest(folder, " or ".join(f"({test})" for test in tests)))
        if scenarios := sorted({name for each in mutations for name in each.scenarios}):
            runs.append(self.stress(*scenarios))
        for run in runs:
            if run.returncode:
                raise SystemExit(f"{run.stdout}{run.stderr}\nThe tests fail with no mutation.")

    def survivors(self, mutation: Mutation) -> list[str]:
        """Return the named tests and scenarios that did not notice."""
        path = self.folder / mutation.file
        source = path.read_text(encoding="utf-8")
        path.write_text(mutation.applied_to(source), encoding="utf-8")
        try:
            self.build()
            statuses = {
                test: self.pytest(mutation.folder, test).returncode for test in mutation.tests
            }
            statuses |= {name: self.stress(name).returncode for name in mutation.scenarios}
        finally:
            path.write_text(source, encoding="utf-8")
        return [test for test, status in statuses.items() if status != TESTS_FAILED and status >= 0]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m verify.mutations", description=__doc__)
    parser.add_argument("names", nargs="*", help="names, or their beginnings (default: all)")
    names = tuple(parser.parse_args().names or [""])
    chosen = [mutation for mutation in read_table() if mutation.name.startswith(names)]
    if not chosen:
        parser.error("no mutation for this Python has such a name")
    for mutation in chosen:
        mutation.applied_to((ROOT / mutation.file).read_text(encoding="utf-8"))
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(Path(folder).resolve())
        copy.check_unchanged(chosen)
        for mutation in chosen:
            survivors = copy.survivors(mutation)
            missed += bool(survivors)
            verdict = f"MISSED by {', '.join(survivors)}" if survivors else "caught"
            print(f"{mutation.name:<36} {verdict}", flush=True)
    print(f"{len(chosen) - missed} of {len(chosen)} caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
