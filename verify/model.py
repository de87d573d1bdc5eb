"""Checks each Promela model with spin: no fault when whole, and one without each protection."""

import re
import shutil
from functools import partial
from pathlib import Path

from .checks import ROOT, WORK, Check, Failed, Finished, build, compiler, execute, fresh_folder

MODELS = ROOT / "verify" / "models"
SWITCH = re.compile(r"^#define WITHOUT_(\w+) +(\d+) +/\* (\w+)", re.MULTILINE)
# What pan prints, while still reporting no errors, when it has not seen every state.
INCOMPLETE = ("Search not completed", "max search depth too small", "out of memory", "-DMEMLIM")
SEARCH = ("./pan", "-n", "-m1000000")
# Trying threads and choices in reverse covers the same states, and meets the faults much sooner.
FLAGS = ("-w", "-DSAFETY", "-DREVERSE", "-DT_REVERSE", "-DMEMLIM=4096")


def generate(model: Path) -> str:
    if not shutil.which("spin"):
        raise Failed("spin is missing: install it (apt install spin, or brew install spin)")
    cc, folder = compiler(), fresh_folder(f"model-{model.stem}")
    shutil.copytree(MODELS, folder, dirs_exist_ok=True)
    build(["spin", f"-P{' '.join(cc)} -E -x c", "-a", model.name], folder)
    # Optimising a large verifier takes far longer than it saves.
    level = "-O1" if (folder / "pan.m").stat().st_size < 200_000 else "-O0"
    build([*cc, level, *FLAGS, "pan.c", "-o", "pan"], folder)
    return ""


def fault_in(search: Finished) -> str | None:
    """The guarantee that a search found broken, or "deadlock"."""
    found = re.search(r"^pan:1: (?:assertion violated \(*(G\d+)|invalid end)", search.output, re.M)
    return (found[1] or "deadlock") if found else None


def states_cleared(search: Finished) -> int:
    """How many states a search saw, if those were all and none had a fault."""
    if fault := fault_in(search):
        raise Failed(f"fault found: {fault}", f"{search.story}\nThen ./pan -r replays the trail.")
    states = re.search(r"^ *([\d.e+]+) states, stored", search.output, re.M)
    clean = search.status == 0 and "errors: 0" in search.output
    if not states or not clean or any(sign in search.output for sign in INCOMPLETE):
        raise Failed("the search was not completed", search.story)
    return int(float(states[1]))


def search_whole(folder: Path) -> str:
    states = states_cleared(execute([*SEARCH, "-w25"], folder, {"WITHOUT": "0"}))
    return f"no fault in {states:,} states"


def search_without(folder: Path, number: str, expected: str) -> str:
    search = execute([*SEARCH, "-w22", f"-twithout{number}"], folder, {"WITHOUT": number})
    fault = fault_in(search)
    if fault != expected:
        raise Failed(f"expected the fault {expected}, found {fault or 'none'}", search.story)
    return f"fault found, as it must be: {fault}"


def checks(with_faults: bool) -> list[Check]:
    found = []
    for model in sorted(MODELS.glob("*.pml")):
        folder, title = WORK / f"model-{model.stem}", f"model {model.stem}"
        searches = [Check(title, partial(search_whole, folder))]
        for name, number, expected in SWITCH.findall(model.read_text()) if with_faults else []:
            search = partial(search_without, folder, number, expected)
            searches.append(Check(f"{title} without {name.lower()}", search))
        found.append(Check(f"{title} (build)", partial(generate, model), searches))
    return found
