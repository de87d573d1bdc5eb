"""Interleaved rounds, and the rows that they give."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# Runs one short round, and returns its figure.
type Round = Callable[[], float]


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # for each side of a round
    scale: float  # of the sizes that a figure is stated for

    def size(self, full: int) -> int:
        return max(int(full * self.scale), 1)


FULL = Effort(rounds=61, seconds=0.008, scale=1)
QUICK = Effort(rounds=3, seconds=0.001, scale=0.01)


@dataclass(frozen=True)
class Row:
    """Our figure over another side's, round by round."""

    work: str
    against: str
    ours: list[float]
    theirs: list[float]
    unit: str = "s"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [a / b if b else float("nan") for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def __str__(self) -> str:
        spread = ""
        if len(self.ours) > 1:
            low, _, high = statistics.quantiles(self.ratios, method="inclusive")
            spread = f"{low:.3f}-{high:.3f}"
        target = ""
        if self.at_most is not None:
            target = f"<= {self.at_most:g} {'met' if self.ratio <= self.at_most else 'MISSED'}"
        elif self.at_least is not None:
            target = f">= {self.at_least:g} {'met' if self.ratio >= self.at_least else 'MISSED'}"
        ours, theirs = (_amount(statistics.median(v), self.unit) for v in (self.ours, self.theirs))
        return _LINE.format(
            self.work, ours, self.against, theirs, f"{self.ratio:.3f}", spread, target
        )


_LINE = "{:<44} {:>10}  {:<15} {:>10} {:>6}  {:<12} {}"
HEADING = _LINE.format("work", "ours", "against", "", "ratio", "quartiles", "target")
_PREFIXES: dict[str, list[tuple[float, str]]] = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")],
    "B": [(2**20, "MiB"), (1, "B")],
    "/s": [(1e6, "M/s"), (1e3, "k/s"), (1, "/s")],
}


def _amount(value: float, unit: str) -> str:
    size, name = next((p for p in _PREFIXES[unit] if value >= p[0]), _PREFIXES[unit][-1])
    return f"{value / size:.4g} {name}"


def statement(code: str, effort: Effort, as_globals: bool = False, /, **names: Any) -> Round:
    """Seconds for one run of the code, with the collector on. The names are local by default."""
    copies = [] if as_globals else [f"{name} = _[{name!r}]" for name in names]
    setup = "\n".join(["import gc; gc.enable()", *copies])
    timer = timeit.Timer(code, setup, globals=names if as_globals else {"_": names})
    count = 1
    while (taken := timer.timeit(count)) < effort.seconds / 4:
        count *= 4
    count = max(int(count * effort.seconds / min(taken, timer.timeit(count))), 1)
    return lambda: timer.timeit(count) / count


def interleave(sides: Mapping[str, Round], rounds: int) -> dict[str, list[float]]:
    """Alternate the sides, and who goes first, so that drift and noise reach them all alike."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            figures[name].append(sides[name]())
    return figures


def compare(work: str, sides: Mapping[str, Round], effort: Effort, **targets: float) -> list[Row]:
    """A row for each side but "ours", with a target for those named."""
    figures = interleave(sides, effort.rounds)
    ours = figures.pop("ours")
    return [
        Row(work, name, ours, theirs, at_most=targets.get(name)) for name, theirs in figures.items()
    ]
