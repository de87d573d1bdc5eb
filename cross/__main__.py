"""Set up another platform, build for it and, where it can be run, test it."""

import argparse

from . import compiled, emulated

TARGETS = {
    "aarch64": emulated.aarch64,
    "windows": emulated.windows,
    "clang": compiled.clang,
    "msvc": compiled.msvc,
    "macos": compiled.macos,
    "musl": compiled.musl,
    "3.15t": compiled.free_threaded_3_15,
    "oldest": compiled.oldest,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./dev cross",
        description=__doc__,
        epilog="\n".join(f"  {name:<8} {target.__doc__}" for name, target in TARGETS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("target", choices=list(TARGETS))
    parser.add_argument("tests", nargs=argparse.REMAINDER, help="other arguments for pytest")
    options = parser.parse_args()
    TARGETS[options.target](options.tests)
    print(f"cross: {options.target} passed")


if __name__ == "__main__":
    main()
