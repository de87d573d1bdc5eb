"""The child's side: doing one run, forking for each run, or repeating a finding for its script."""

import base64
import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._growth import look_for_growth, resident_bytes
from ._hangs import BLIND_PATIENCE, describe_exit
from ._run import IN_CHILD, PID, ROUNDS, Answer, Mode, Order, map_pulse, poisoning
from ._steps import ForkDied, Found, MakeFailed, Steps

_FEW_ROUNDS = 8
_OVERTIME = 0.15
_MOST_GROWTH = 2**29  # a run of a leaking binding stops here
_REPEAT_SECONDS = 60.0

_gil_warnings: list[str] = []


def main() -> None:
    role, folder, lifeline = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if sys.platform == "linux":
        _die_with_caller(lifeline)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    warnings.showwarning = _note_warning
    warnings.filterwarnings("always", "The global interpreter lock")
    if role == "serve":
        _serve(folder)
    else:
        _run(folder, lambda: pickle.loads((folder / "functions").read_bytes()))


def _die_with_caller(lifeline: int) -> None:
    """Have the kernel kill our whole process group when the caller's end of this pipe closes."""
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline)
    if poll.poll(0):
        os._exit(1)


def _note_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    if "global interpreter lock" in str(message):
        _gil_warnings.append(str(message).partition(", which")[0] + ".")


def _serve(folder: Path) -> None:
    """Load the binding once, then fork for each byte of input, and reply with the exit status."""
    if sys.platform != "linux":
        return
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    functions = pickle.loads((folder / "functions").read_bytes())
    for name in json.loads((folder / "modules").read_bytes()):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.collect()
    gc.freeze()  # or each fork's first collection would copy the whole heap
    # A fork would lack the binding's threads. Count after one, since some stop theirs for it.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        os._exit(0)
    os.write(replies, b"0")
    while os.read(requests, 1):
        if (pid := os.fork()) == 0:
            try:
                os.close(replies)
                _run(folder, lambda: functions)
            finally:
                os._exit(1)
        os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(folder: Path, load: Callable[[], list[Callable[..., Any]]]) -> None:
    order = Order(**json.loads((folder / "order").read_bytes()))
    pulse = map_pulse(folder / "pulse")
    pulse[PID] = os.getpid()
    if not hasattr(signal, "SIGUSR1"):
        faulthandler.dump_traceback_later(BLIND_PATIENCE - 1, repeat=True)
    answer = Answer()
    known = set(sys.modules)
    try:
        steps = Steps(load(), pulse)
    except BaseException:
        answer.error = f"a child process could not load the functions:\n\n{traceback.format_exc()}"
    else:
        names = steps.names()
        exec(compile(order.source, "<scenario>", "exec"), names)
        _do_rounds(names["scenario"], steps, pulse, order, answer)
        answer.always_raised = "" if steps.returned else steps.raised
    if order.mode == "probe" and not answer.error:
        answer.closers = _closers(sys.modules["__main__"].kept)
    answer.modules = [name for name in list(sys.modules) if name not in known]
    if sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled():
        answer.gil = _gil_warnings[0] if _gil_warnings else "It was on from the start."
    (folder / "answer").write_text(json.dumps(dataclasses.asdict(answer)), encoding="ascii")
    if order.mode != "exit":
        os._exit(0)


def _closers(obj: object) -> list[str]:
    found = {"close": getattr(obj, "close", None), "leave": getattr(type(obj), "__exit__", None)}
    return [name for name, method in found.items() if callable(method)]


def _do_rounds(
    scenario: Callable[[], None], steps: Steps, pulse: memoryview, order: Order, answer: Answer
) -> None:
    def do_round() -> None:
        pulse[ROUNDS] += 1
        began = time.monotonic()
        scenario()
        if pulse[ROUNDS] % 256 == 0:
            steps.collect()  # a little garbage can hold a lot in C
        answer.longest_round = max(answer.longest_round, time.monotonic() - began)

    try:
        if order.mode == "growth":
            answer.doubt = look_for_growth(do_round, order.seconds, order.grace)
            return
        began, most_memory = time.monotonic(), resident_bytes() + _MOST_GROWTH
        steps.deadline = began + order.seconds + _OVERTIME
        do_round()
        while _goes_on(order, pulse[ROUNDS], time.monotonic() - began):
            if pulse[ROUNDS] % 8 == 0 and resident_bytes() > most_memory:
                break
            do_round()
    except Found as found:
        answer.fault, answer.detail = found.fault, found.detail
    except ForkDied as died:
        answer.fault, answer.detail = "crash", f"{describe_exit(died.args[0])} in the new process"
    except MakeFailed as failure:
        answer.error = f"make() raised in round {pulse[ROUNDS]} of:\n\n{order.source}\n{failure}"
    except Exception:
        answer.error = f"this could not be run:\n\n{order.source}\n{traceback.format_exc()}"


def _goes_on(order: Order, rounds: int, elapsed: float) -> bool:
    # On a busy machine, the time may pass before much has been done.
    in_time = elapsed < order.seconds + (_OVERTIME if rounds < _FEW_ROUNDS else 0)
    return in_time and (order.most_rounds is None or rounds < order.most_rounds)


def repeat(scenario: Callable[[], None], mode: Mode, patience: float, functions: str) -> None:
    """Run a finding's scenario in this process, with poisoned memory, until it goes wrong."""
    if IN_CHILD not in os.environ:
        command, environment = [sys.executable, *sys.orig_argv[1:]], os.environ | poisoning()
        if sys.platform == "win32":
            sys.exit(subprocess.call(command, env=environment))
        os.execve(sys.executable, command, environment)
    faulthandler.enable()
    pulse = map_pulse(None)
    steps = Steps(pickle.loads(base64.b64decode(functions)), pulse)
    scenario.__globals__.update(steps.names())
    armed = -float("inf")

    def watched() -> None:
        nonlocal armed
        if time.monotonic() > armed + 1:
            faulthandler.dump_traceback_later(patience + 1, exit=True)
            armed = time.monotonic()
        scenario()

    answer = Answer()
    most_rounds = 1 if mode in ("probe", "exit") else None
    order = Order("", mode, _REPEAT_SECONDS, most_rounds, grace=_REPEAT_SECONDS)
    _do_rounds(watched, steps, pulse, order, answer)
    if answer.fault or answer.error:
        sys.exit(answer.error or f"{answer.fault}: {answer.detail}")
    if mode != "exit":
        print(f"Nothing went wrong in {pulse[ROUNDS]:,} rounds.")
