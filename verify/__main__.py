"""Check the protocol's models, and run the C core and the Python tests under sanitizers."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

from . import model, orderings, sanitizers, suite
from .checks import Check, Failed

type Part = Callable[[argparse.Namespace], list[Check]]

ROW = "{:<44} {:<6} {:>7}  {}"
RUNTIME_TESTS = ["tests/runtime"]


def on_interpreter(name: str) -> Part:
    """A part that runs what the options choose or, if they choose nothing, its usual work."""

    def checks(options: argparse.Namespace) -> list[Check]:
        seconds = options.seconds or 10
        if options.tests is None and options.scenarios is None:
            return suite.checks(name, RUNTIME_TESTS, [], seconds)
        return suite.checks(name, options.tests, options.scenarios, seconds)

    return checks


# The longest first, so that the short ones fill the other cores.
PARTS: dict[str, Part] = {
    "python-tsan": on_interpreter("python-tsan"),
    "python-debug": on_interpreter("python-debug"),
    "python": lambda options: suite.checks("python", options.tests or [], None),
    "fuzz": lambda options: [Check("fuzz", partial(suite.run_fuzzer, options.seconds or 120))],
    "model": lambda options: model.checks(with_faults=not options.whole_models),
    "relacy": lambda options: orderings.checks(options.iterations // 2 + 1),
    "tsan": lambda options: sanitizers.checks("tsan", options.iterations),
    "asan": lambda options: sanitizers.checks("asan", options.iterations),
    "ubsan": lambda options: sanitizers.checks("ubsan", options.iterations),
}


class Outcome(NamedTuple):
    check: Check
    seconds: float
    summary: str
    failure: Failed | None


def attempt(check: Check) -> Outcome:
    began = time.monotonic()
    try:
        summary, failure = check.run(), None
    except Failed as caught:
        summary, failure = str(caught), caught
    return Outcome(check, time.monotonic() - began, summary, failure)


def run_all(checks: Sequence[Check], jobs: int) -> Iterator[Outcome]:
    pool = ThreadPoolExecutor(jobs)
    try:
        pending = {pool.submit(attempt, check) for check in checks}
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for outcome in (future.result() for future in done):
                if not outcome.failure:
                    pending |= {pool.submit(attempt, check) for check in outcome.check.then}
                yield outcome
    finally:
        pool.shutdown(cancel_futures=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m verify", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)} (default: all)")
    add(
        "--iterations",
        type=int,
        default=20_000,
        help="for each C program; half as many schedules under Relacy (default: 20000)",
    )
    add("--tests", nargs="+", metavar="PATH", help="run only these in the python parts")
    add(
        "--scenarios",
        nargs="*",
        metavar="NAME",
        help="run only these stress scenarios (no name: all) in python-tsan and python-debug",
    )
    add("--seconds", type=float, help="for each scenario (default: 10) and for fuzz (default: 120)")
    add("--whole-models", action="store_true", help="do not also switch off their protections")
    add("--jobs", type=int, default=os.process_cpu_count() or 1, help="default: one for each CPU")
    options = parser.parse_args()
    if min(options.iterations, options.jobs) <= 0:
        parser.error("--iterations and --jobs must be positive")
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"no part is named {part!r}: choose from {', '.join(PARTS)}")
    return options


def main() -> int:
    options, began = parse(), time.monotonic()
    parts = [part for name, part in PARTS.items() if name in options.parts or not options.parts]
    checks = [check for part in parts for check in part(options)]
    total = sum(1 + len(check.then) for check in checks)
    print(ROW.format("check", "result", "seconds", "").rstrip())
    passed, stories = 0, []
    for check, seconds, summary, failure in run_all(checks, options.jobs):
        row = ROW.format(check.name, "FAIL" if failure else "ok", f"{seconds:.1f}", summary)
        print(row.rstrip(), flush=True)
        passed += not failure
        if failure and failure.story:
            stories.append(f"\n---- {check.name} ----\n{failure.story}\n")
    print(f"{''.join(stories)}{passed} of {total} passed in {time.monotonic() - began:.0f} seconds")
    return 0 if passed == total else 1


if __name__ == "__main__":
    sys.exit(main())
