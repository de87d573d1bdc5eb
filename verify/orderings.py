"""Runs the core's C under Relacy: no fault as it is, and one when an ordering is weakened."""

import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .checks import ROOT, WORK, Check, Failed, Finished, build, compiler, execute, fresh_folder

HERE = ROOT / "verify" / "relacy"
SCENARIOS = ("count", "lock", "fields", "first-wrap", "upgrade", "deferred")
CORE = ("count", "deferred", "field", "keyed", "lock", "object", "registry", "weak")
C_FLAGS = (
    *("-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-fsanitize=thread"),
    *("-Dmalloc=bridge_malloc", "-Dfree=bridge_free"),
    *("-Dpthread_mutex_lock=host_lock", "-Dpthread_mutex_unlock=host_unlock"),
    '-D_Thread_local=__attribute__((section("fibers")))',
    *("-Ic", "-Ic/include", f"-I{ROOT / 'verify' / 'harness'}"),
)
RELAXED = "memory_order_relaxed"


class Weakening(NamedTuple):
    """An atomic call in c/, up to its last argument, and a scenario that must then fail."""

    file: str
    call: str
    scenario: str
    before: str = ""  # the text ahead of it, where the call alone is not unique

    def applied_to(self, source: str) -> str:
        name, _, arguments = self.call.partition("(")
        orders = ", ".join([RELAXED] * (2 if "compare_exchange" in name else 1))
        old = self.before + self.call + (", memory_order_release)" if "explicit" in name else ")")
        if source.count(old) != 1:
            raise Failed(f"{self.file} must have {old!r} exactly once")
        new = f"{name.removesuffix('_explicit')}_explicit({arguments}, {orders})"
        return source.replace(old, self.before + new)


WEAKENINGS = {
    "taking a lock": Weakening(
        "core/core.h", "atomic_compare_exchange_strong(lock, &unlocked, epoch", "lock"
    ),
    "taking a contended lock": Weakening(
        "core/lock.c", "atomic_compare_exchange_weak(lock, &seen, epoch", "lock"
    ),
    "dropping a lock": Weakening("core/core.h", "atomic_store_explicit(lock, 0", "fields"),
    "a release": Weakening(
        "core/count.c",
        "atomic_compare_exchange_weak(&object->word, &word, word - 1",
        "count",
        "else if (",
    ),
    "publishing a wrapper": Weakening(
        "core/count.c", "atomic_fetch_add(&object->word, POBJ_WRAPPED + 1", "first-wrap"
    ),
    "a weak release": Weakening(
        "core/weak.c", "atomic_fetch_sub(&object->word, POBJ_WEAK_ONE", "upgrade"
    ),
    "the look before a free": Weakening("core/registry.c", "atomic_load(&object->word", "upgrade"),
    "a push to the queue": Weakening(
        "core/deferred.c", "atomic_compare_exchange_weak(&incoming, &top, object", "deferred"
    ),
    "taking the queue": Weakening("core/deferred.c", "atomic_exchange(&incoming, NULL", "deferred"),
}


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def link(folder: Path, weakening: Weakening | None) -> None:
    shutil.copytree(ROOT / "c", folder / "c")
    if weakening:
        path = folder / "c" / weakening.file
        path.write_text(weakening.applied_to(path.read_text(encoding="utf-8")), encoding="utf-8")
    sources: list[str | Path] = [*(f"c/core/{name}.c" for name in CORE), HERE / "scenarios.c"]
    build([*compiler(), *C_FLAGS, "-c", *sources, ROOT / "verify/harness/host.c"], folder)
    build([*cxx(), *folder.glob("*.o"), WORK / "relacy" / "bridge.obj", "-o", "run"], folder)


def build_all() -> str:
    folder = fresh_folder("relacy")
    (folder / "probe.cpp").write_text("#include <relacy/defs.hpp>\n")
    if execute([*cxx(), "-E", "probe.cpp"], folder).status != 0:
        raise Failed("Relacy is missing: install it (apt install relacy-dev g++)")
    # Fortified longjmp refuses to jump between fibers' stacks.
    flags = ["-std=c++17", "-O1", "-w", "-U_FORTIFY_SOURCE", "-fno-omit-frame-pointer"]
    build([*cxx(), *flags, "-c", HERE / "bridge.cpp", "-o", "bridge.obj"], folder)
    link(folder, None)
    return ""


def fault_in(run: Finished) -> str | None:
    found = re.search(
        r"^(DATA RACE|USER ASSERT FAILED|LIVELOCK|[A-Z ]{8,}(?= \())", run.output, re.M
    )
    return found[1].lower() if found else None


def search_whole(scenario: str, schedules: int) -> str:
    run = execute(["./run", scenario, str(schedules)], WORK / "relacy")
    if run.status != 0:
        raise Failed(f"fault found: {fault_in(run)}", run.story)
    return f"no fault in {schedules:,} schedules"


def search_weakened(name: str, schedules: int) -> str:
    folder = fresh_folder(f"relacy-{name.replace(' ', '-')}")
    link(folder, WEAKENINGS[name])
    run = execute(["./run", WEAKENINGS[name].scenario, str(schedules)], folder)
    if fault_in(run) not in ("data race", "user assert failed"):
        raise Failed(f"expected a race or a stale read, found {fault_in(run)}", run.story)
    return f"fault found, as it must be: {fault_in(run)}"


def checks(schedules: int) -> list[Check]:
    runs = [Check(f"relacy {name}", partial(search_whole, name, schedules)) for name in SCENARIOS]
    for name in WEAKENINGS:
        runs.append(
            Check(
                f"relacy, relaxing {name}", partial(search_weakened, name, max(schedules, 20_000))
            )
        )
    return [Check("relacy (build)", build_all, runs)]
