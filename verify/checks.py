"""What a check is, and how its commands are run."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".dev" / "verify"


class Failed(Exception):
    """A check did not pass. The arguments are a summary for the table, and the full story."""

    def __init__(self, summary: str, story: str = "") -> None:
        super().__init__(summary)
        self.story = story


@dataclass(frozen=True)
class Check:
    """One row of the table. ``run`` returns a summary or raises Failed."""

    name: str
    run: Callable[[], str]
    then: Sequence["Check"] = ()  # checks that need this one to have passed


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    repeat: str  # a shell command that does the same

    @property
    def story(self) -> str:
        return f"{self.output.strip()[-12_000:]}\n\nRepeat with: {self.repeat}"


def execute(
    command: Sequence[str | Path],
    folder: Path,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Finished:
    """Run a command, with both outputs together. Taking too long is a failure."""
    words, env = [str(word) for word in command], env or {}
    settings = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    repeat = f"(cd {shlex.quote(str(folder))} && {' '.join([*settings, shlex.join(words)])})"
    with subprocess.Popen(
        words,
        cwd=folder,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        try:
            output = child.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired as hang:
            child.kill()
            partial = (hang.output or b"").decode(errors="replace")
            story = Finished(-signal.SIGKILL, partial, repeat).story
            raise Failed(f"no end after {timeout:.0f} seconds", story) from None
    return Finished(child.returncode, output, repeat)


def build(
    command: Sequence[str | Path],
    folder: Path,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> None:
    finished = execute(command, folder, env, timeout)
    if finished.status != 0:
        raise Failed("did not build", finished.story)


def fresh_folder(name: str) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise Failed(f"no C compiler {command[0]!r}: install one (apt install gcc), or set CC")
    return command
