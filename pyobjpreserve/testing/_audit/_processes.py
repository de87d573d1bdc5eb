"""Starting, watching and ending the children. Each run has a process of its own.

A new interpreter is slow to load a binding, so on Linux a *server* loads it once and forks for each
run. The order, the answer and the output of a run are files in a private folder.
"""

import contextlib
import dataclasses
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from ._hangs import Watch, describe_exit
from ._run import BEAT, PID, PULSE_SIZE, ROUNDS, Answer, Order, map_pulse, poisoning
from ._sending import Parcel

_LOOK_EVERY = 0.05
_MOST_OUTPUT = 2**15
_LOADING_PATIENCE = 60.0


class Children:
    def __init__(self, parcel: Parcel, seconds: float) -> None:
        self.parcel = parcel
        # The seconds of CPU time and of sleep that make a hang, until we know how long calls take.
        self.most_cpu = self.most_sleep = max(10.0, seconds)
        self.server: subprocess.Popen[bytes] | None = None
        self.serving = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="audit-", ignore_cleanup_errors=True)
            self.folder = Path(stack.enter_context(folder))
            (self.folder / "tmp").mkdir()
            (self.folder / "functions").write_bytes(self.parcel.pickled)
            (self.folder / "pulse").write_bytes(bytes(PULSE_SIZE))
            self.pulse = stack.enter_context(map_pulse(self.folder / "pulse"))
            self.output = stack.enter_context((self.folder / "output").open("a+b", buffering=0))
            stack.enter_context(self.serving)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup.close()

    def calibrate(self, longest_round: float) -> None:
        self.most_cpu = max(3.0, 10 * longest_round)
        self.most_sleep = max(self.most_sleep, 10 * longest_round)

    def start_server(self, modules: list[str]) -> None:
        """From now on fork each run from a process that has these modules, if that is sound."""
        if sys.platform != "linux":
            return
        self._reset()
        (self.folder / "modules").write_text(json.dumps(modules), encoding="ascii")
        self.server = self.serving.enter_context(self._process("serve", subprocess.PIPE))
        if self._watch(self.server.pid, self._reply) != (0, ""):
            self.stop_server()

    def stop_server(self) -> None:
        self.server = None
        self.serving.close()

    def run(self, order: Order, fresh: bool = False) -> Answer:
        self._reset()
        (self.folder / "order").write_text(json.dumps(dataclasses.asdict(order)), encoding="ascii")
        if self.server and self.server.stdin and not fresh:
            self.server.stdin.write(b"r")
            status, hang = self._watch(self.server.pid, self._reply)
            if hang and self._reply(self.most_sleep) is None:
                self.stop_server()
        else:
            with self._process("run", subprocess.DEVNULL) as process:
                status, hang = self._watch(process.pid, lambda wait: _status(process, wait))
        return self._answer(status, hang)

    def _reset(self) -> None:
        self.pulse[BEAT] = self.pulse[ROUNDS] = self.pulse[PID] = 0
        self.output.truncate(self.output.seek(0))
        (self.folder / "answer").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _process(self, role: str, channel: int) -> Iterator[subprocess.Popen[bytes]]:
        environment = os.environ | poisoning()
        environment["PYTHONPATH"] = os.pathsep.join(self.parcel.path)
        environment["TMPDIR"] = str(self.folder / "tmp")  # a crash cleans nothing up
        if (gil := getattr(sys.flags, "gil", None)) is not None:
            environment["PYTHON_GIL"] = str(gil)
        code = f"from {__package__}._child import main; main()"
        with contextlib.ExitStack() as stack:
            lifeline, our_end = os.pipe()
            stack.callback(os.close, lifeline)
            stack.callback(os.close, our_end)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, role, self.folder, str(lifeline)],
                bufsize=0,
                stdin=channel,
                stdout=channel if channel == subprocess.PIPE else self.output,
                stderr=self.output,
                env=environment,
                pass_fds=[lifeline] if sys.platform == "linux" else [],
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_kill_group, process)
            yield process

    def _reply(self, wait: float) -> int | None:
        """The server's next number. If the server has ended, its own status, which is not 0."""
        assert self.server and self.server.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.server.stdout, selectors.EVENT_READ)
            if not selector.select(wait):
                return None
        if reply := self.server.stdout.read(16):
            return int(reply)
        status = self.server.wait() or 1
        self.stop_server()
        return status

    def _watch(self, pid: int, wait: Callable[[float], int | None]) -> tuple[int, str]:
        """Return the exit status, or else the evidence of a hang. A hung process is killed."""
        loading = Watch(_LOADING_PATIENCE, _LOADING_PATIENCE)
        running = Watch(self.most_cpu, self.most_sleep)
        while (status := wait(_LOOK_EVERY)) is None:
            watched = self.pulse[PID] or pid
            watch = running if self.pulse[ROUNDS] else loading
            if hang := watch.verdict(watched, self.pulse[BEAT]):
                self._end_with_stacks(watched)
                return 0, hang
        return status, ""

    def _end_with_stacks(self, pid: int) -> None:
        if sys.platform == "win32":
            return
        with contextlib.suppress(ProcessLookupError):
            before = size = self.output.seek(0, os.SEEK_END)
            os.kill(pid, signal.SIGUSR1)
            for _ in range(40):
                time.sleep(_LOOK_EVERY)
                last, size = size, self.output.seek(0, os.SEEK_END)
                if before < last == size:
                    break
            os.kill(pid, signal.SIGKILL)

    def _answer(self, status: int, hang: str) -> Answer:
        try:
            answer = Answer(**json.loads((self.folder / "answer").read_bytes()))
        except (FileNotFoundError, ValueError):  # it did not get that far
            answer = Answer("crash", describe_exit(status))
        if hang:
            answer.fault, answer.detail = "hang", hang
        elif status:
            answer.fault, answer.detail = "crash", describe_exit(status)
        answer.rounds = self.pulse[ROUNDS]
        if answer.fault in ("crash", "hang"):
            self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
            answer.stacks = self.output.read().decode(errors="replace")
            if not answer.rounds:
                answer.error = "a child process could not load the functions: "
                answer.error += f"{answer.detail}\n\n{answer.stacks}"
        return answer


def _status(process: subprocess.Popen[bytes], wait: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(wait)
    return process.returncode


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):  # none of it is left
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for _ in range(50):  # the rest are not ours to wait for, and may never be reaped
            os.killpg(process.pid, 0)
            time.sleep(0.01)
