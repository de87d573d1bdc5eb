"""The table of scenarios, and which of them is a simpler form of which.

A scenario is source text, so the report and the script show exactly what ran. The functions that
it calls are in ``_steps``. ``{a}`` and ``{b}`` are operations, a line with ``{each}`` is repeated
for every operation, and ``{tidy}`` closes the object if that is known to work.
"""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence

from ._run import Mode


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    title: str
    section: str  # of docs/audit.md
    mode: Mode
    lines: str


def _kind(title: str, section: str, *lines: str, mode: Mode = "plain") -> Kind:
    return Kind(title, section, mode, "\n".join(lines))


_NEW, _USE, _TIDY = "obj = make()", "{each}(obj)", "{tidy}(obj)"
_KEEP = ("kept = [make()]", "kept.append({each}(kept[0]))")
_CYCLE = (*_KEEP, "kept.append(kept)", "del kept")
_RESULT = (_NEW, "result = {a}(obj)")

# fmt: off
PROBE = _kind("making the object", "plain-use", "keep(make())", mode="probe")
DROP = _kind("dropping the object", "plain-use", _NEW, _USE, "del obj")
CLOSE = _kind("closing the object", "closing", _NEW, "{close}(obj)")
CALLS = _kind("calls on one thread", "plain-use", _NEW, _USE, _USE, _TIDY)
AWAY = _kind("a call from another thread", "another-thread", _NEW, "elsewhere({a}, obj)", _TIDY)
SHARED = _kind(
    "two threads on one object", "two-threads-on-one-object",
    _NEW, "race({a}, obj, {b}, obj)", _TIDY, mode="race")
APART = _kind(
    "two threads on two objects", "two-threads-on-two-objects",
    "obj, theirs = make(), [elsewhere(make)]", "race({a}, obj, {b}, theirs[0])", _TIDY,
    "elsewhere(lambda: {tidy}(theirs.pop()))", "elsewhere(theirs.clear)", mode="race")
MAKING = _kind(
    "making objects on two threads", "two-threads-on-two-objects",
    "race(lambda _: {tidy_new}, None, lambda _: {tidy_new}, None)", mode="race")
TWICE = _kind("closing twice", "closing", _NEW, "{close}(obj)", "{close}(obj)")
BOTH_CLOSE = _kind(
    "closing on two threads", "closing-during-a-call",
    _NEW, "interrupt({close}, {close}, obj)", mode="race")
AFTER = _kind("a call after closing", "closing", _NEW, "{close}(obj)", "use({a}(obj))")
DURING = _kind(
    "closing during a call", "closing-during-a-call",
    _NEW, "interrupt({a}, {close}, obj)", mode="race")
RESULT = _kind("using a result", "plain-use", *_RESULT, "use(result)", "del result", _TIDY)
RESULT_CLOSED = _kind(
    "a result after its object was closed", "results-that-outlive-their-object",
    *_RESULT, "{close}(obj)", "use(result)")
RESULT_DROPPED = _kind(
    "a result after its object was dropped", "results-that-outlive-their-object",
    *_RESULT, "del obj", "use(result)")
RESULT_COLLECTED = _kind(
    "a result after its object was collected", "results-that-outlive-their-object",
    *_RESULT, "cycle = [obj]", "cycle.append(cycle)", "del obj, cycle", "collect()", "use(result)")
GARBAGE = _kind("cyclic garbage", "cyclic-garbage", *_CYCLE, "collect()")
GARBAGE_AWAY = _kind(
    "collected on another thread", "another-thread", *_CYCLE, "elsewhere(collect)")
# With no GIL, an object that is dropped elsewhere goes back to its creator, if that still runs.
DROP_AWAY = _kind(
    "dropped on another thread", "another-thread",
    "def build():", "    obj = make()", "    {each}(obj)", "    return obj",
    "obj = on_new_thread(build)", "del obj")
EXIT = _kind("left alive at exit", "exit", *_KEEP, "keep(kept)", mode="exit")
FORK = _kind(
    "across fork", "fork",
    _NEW, _USE, "with fork() as in_child:", "    if in_child:", "        {each}(obj)",
    "        del obj", "        collect()", _USE, _TIDY)
LOOP = _kind("making and dropping in a loop", "growth", _NEW, _USE, "del obj", mode="growth")
LOOP_CLOSED = _kind(
    "making and closing in a loop", "growth", _NEW, _USE, "{close}(obj)", mode="growth")
# fmt: on


@dataclasses.dataclass(frozen=True)
class Scenario:
    kind: Kind
    operations: tuple[int, ...] = ()  # numbered from 1
    closer: str = ""  # "close" or "leave"

    @property
    def title(self) -> str:
        return self.kind.title + (", by a with block" if self.closer == "leave" else "")

    def source(self, tidy: str) -> str:
        names = [f"op{number}" for number in self.operations]
        fields = dict(zip("ab", names, strict=False), close=self.closer, tidy=tidy)
        fields["tidy_new"] = f"{tidy}(make())" if tidy else "make()"
        lines = [
            line.format(each=name, **fields)
            for line in self.kind.lines.splitlines()
            if tidy or "{tidy}" not in line
            for name in (names if "{each}" in line else [""])
        ]
        if self.kind is CALLS:  # a, b, a, b: each operation comes both before and after the others
            calls = [f"{name}(obj)" for name in names]
            lines[1 : 1 + 2 * len(calls)] = calls * 2
        return "def scenario():\n" + textwrap.indent("\n".join(lines), "    ") + "\n"

    def shorter(self) -> Iterator["Scenario"]:
        """The same with one operation less, where that leaves more than ``simpler`` offers."""
        if len(self.operations) > 2:
            for rest in itertools.combinations(self.operations, len(self.operations) - 1):
                yield dataclasses.replace(self, operations=rest)

    def simpler(self) -> Iterator["Scenario"]:
        """The scenarios whose fault, if they have one, would show in this one too."""
        kind, operations, closer = self.kind, self.operations, self.closer
        distinct = tuple(dict.fromkeys(operations))
        if "{each}" in kind.lines and operations:
            fewer = [(number,) for number in operations] if len(operations) > 1 else [()]
            yield from (Scenario(kind, some, closer) for some in fewer)
        if closer and kind is not CLOSE:
            yield Scenario(CLOSE, (), closer)
        if kind not in (PROBE, CALLS):
            yield Scenario(CALLS, distinct)
        if kind in (GARBAGE, DROP_AWAY, FORK, LOOP, RESULT_DROPPED):
            yield Scenario(DROP, operations)
        if kind in (AFTER, RESULT_CLOSED, RESULT_DROPPED):
            yield Scenario(RESULT, operations)
        if kind is SHARED:
            yield Scenario(APART, operations)
        if kind in (SHARED, DURING):
            yield Scenario(AWAY, operations[-1:])
        if kind is DURING:
            yield Scenario(AFTER, operations, closer)
        if kind is BOTH_CLOSE:
            yield Scenario(TWICE, (), closer)
        if kind is GARBAGE_AWAY:
            yield Scenario(GARBAGE, operations)
            yield Scenario(DROP_AWAY, operations)
        if kind in (RESULT_COLLECTED, GARBAGE, EXIT) and len(operations) == 1:
            yield Scenario(RESULT_DROPPED, operations)


def plan(operations: Sequence[int], closers: Sequence[str], can_fork: bool) -> list[Scenario]:
    """What an audit tries once plain use works. The simpler of two comes first."""
    every = tuple(operations)
    each = [(number,) for number in every]
    pairs = list(itertools.combinations_with_replacement(every, 2))
    first = closers[:1]
    scenarios = [Scenario(CALLS, every), Scenario(DROP, every)]
    scenarios += [Scenario(RESULT, one) for one in each]
    scenarios += [Scenario(TWICE, (), closer) for closer in closers]
    scenarios += [Scenario(AFTER, one, closer) for closer in closers for one in each]
    scenarios += [Scenario(RESULT_CLOSED, one, closer) for closer in first for one in each]
    scenarios += [Scenario(k, one) for k in (RESULT_DROPPED, RESULT_COLLECTED) for one in each]
    scenarios += [Scenario(kind, every) for kind in (GARBAGE, DROP_AWAY, GARBAGE_AWAY, EXIT)]
    scenarios += [Scenario(FORK, every)] if can_fork else []
    scenarios += [Scenario(LOOP_CLOSED, every, closer) for closer in first]
    scenarios += [Scenario(LOOP, every), Scenario(MAKING)]
    scenarios += [Scenario(kind, pair) for kind in (APART, SHARED) for pair in pairs]
    scenarios += [Scenario(BOTH_CLOSE, (), closer) for closer in closers]
    scenarios += [Scenario(DURING, one, closer) for closer in closers for one in each]
    return scenarios
