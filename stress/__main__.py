"""Run stress scenarios, each in its own process under a watchdog."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from .scenario import all_scenarios

ROW = "{:<28} {:<8} {:>7} {:>7} {:>11} {:>8}"
POISON = {
    "MALLOC_PERTURB_": "165",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    "G_SLICE": "always-malloc",
}
SETTINGS = ("threads", "iterations", "seed", "seconds", "timeout")


def parse(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", help="names, or their beginnings (default: all)")
    add("--threads", type=int, default=4, help="worker threads (default: 4)")
    add("--iterations", type=int, default=2000, help="the size of one pass (default: 2000)")
    add("--seed", type=int, default=random.randrange(10**6), help="default: random")
    add("--seconds", type=float, default=0, help="repeat each scenario's pass for this long")
    add("--timeout", type=float, default=120, help="seconds before a pass is a hang (default: 120)")
    add("--growth", type=float, default=32, help="MiB that a long run may gain (default: 32)")
    add("--poison", action="store_true", help="have glibc overwrite memory as it is freed")
    add("--list", action="store_true", help="describe the scenarios")
    options = parser.parse_args()
    if min(options.threads, options.iterations, options.timeout) <= 0 or options.seconds < 0:
        parser.error("--threads, --iterations and --timeout must be positive, --seconds at least 0")
    chosen: list[str] = []
    for given in options.scenarios:
        matches = [given] if given in names else [name for name in names if name.startswith(given)]
        if not matches:
            parser.error(f"no scenario is named {given!r}; see --list")
        chosen += matches
    options.scenarios = list(dict.fromkeys(chosen)) or names
    return options


def run_child(name: str, options: argparse.Namespace) -> tuple[int | None, str, str]:
    """Return the exit status, or None if it had to be killed, and the two outputs."""
    settings = {"name": name} | {key: getattr(options, key) for key in SETTINGS}
    poison = POISON if options.poison else {}
    with subprocess.Popen(
        [sys.executable, "-m", "stress.child", json.dumps(settings)],
        cwd=Path(__file__).parent.parent,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONOPTIMIZE": "", **poison},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=options.seconds + options.timeout + 30)
            return child.returncode, output, errors
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(reason, KeyboardInterrupt):
                raise
            return None, *child.communicate()


def run_one(name: str, options: argparse.Namespace) -> bool:
    began = time.monotonic()
    status, output, errors = run_child(name, options)
    took = f"{time.monotonic() - began:.1f}"
    lines = output.splitlines()
    figures = ["-", "-", "-"]
    if status == 0:
        outcome = json.loads(lines[-1])
        if "skipped" in outcome:
            print(f"{name:<28} skipped  {outcome['skipped']}", flush=True)
            return True
        figures = [outcome["passes"], outcome["leaked"], f"{outcome['growth']:+.1f}"]
        grew = outcome["growth"] > options.growth
        verdict = "LEAK" if outcome["leaked"] else "GREW" if grew else "ok"
    elif status is None or "Timeout (" in errors:
        verdict = "HANG"
    else:
        verdict = "CRASH" if status < 0 else "FAIL"
    print(ROW.format(name, verdict, *figures, took), flush=True)
    if verdict != "ok":
        seeds = [line.split()[1] for line in lines if line.startswith("seed ")]
        again = f"--seed {seeds[-1] if seeds else options.seed}"
        if verdict == "GREW":
            again = f"--seed {options.seed} --seconds {options.seconds:g}"
        version = sysconfig.get_python_version() + sys.abiflags
        print(
            f"{errors}\nRepeat with: PY={version} ./dev stress {name} --threads {options.threads} "
            f"--iterations {options.iterations} {again}{' --poison' * options.poison}\n"
        )
    return verdict == "ok"


def main() -> int:
    scenarios = all_scenarios()
    options = parse(list(scenarios))
    if options.list:
        for name in options.scenarios:
            print(f"{name:<28} {(scenarios[name].__doc__ or '').partition(chr(10))[0]}")
        return 0
    gil = "on" if sys._is_gil_enabled() else "off"
    print(
        f"Python {sys.version.split()[0]}, GIL {gil}, {options.threads} threads, "
        f"{options.iterations} iterations, seed {options.seed}"
    )
    print(ROW.format("scenario", "result", "passes", "leaked", "growth MiB", "seconds"))
    failed = [name for name in options.scenarios if not run_one(name, options)]
    print(f"{len(options.scenarios) - len(failed)} of {len(options.scenarios)} without a fault")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
