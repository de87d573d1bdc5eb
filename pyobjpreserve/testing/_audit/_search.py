"""Choosing what to run in the time given, and cutting each fault down to its simplest scenario."""

import dataclasses
import os
import time
from collections.abc import Callable

from . import _scenarios as table
from ._processes import Children
from ._run import Answer, Order
from ._scenarios import Scenario

_PASSES = 3
_MOST_ROUNDS = {"probe": 1, "exit": 1, "plain": 16}
_SHORTEST_RUN = 0.01
_LONGEST_RUN = 2.0  # a new process has a new layout of memory, so many runs beat a long one


class Search:
    def __init__(
        self, children: Children, operations: int, seconds: float, show: Callable[[str], None]
    ) -> None:
        self.children, self.seconds, self.show = children, seconds, show
        self.operations = range(1, operations + 1)
        self.began = time.monotonic()
        self.answers: dict[Scenario, list[Answer]] = {}
        self.failed: set[Scenario] = set()
        self.shortened: dict[Scenario, Scenario] = {}
        self.planned: list[Scenario] = []
        self.closers: list[str] = []
        self.tidy = ""
        self.sources: dict[Scenario, str] = {}
        self.error = ""
        self.run_seconds = min(max(seconds / 200, _SHORTEST_RUN), _LONGEST_RUN)
        self.race_seconds = self.run_seconds

    def run(self) -> None:
        probe = self.attempt(Scenario(table.PROBE))
        if probe.error:
            raise RuntimeError(f"audit() could not start: {probe.error}")
        if probe.fault:
            return
        self.children.start_server(probe.modules)
        self.closers = probe.closers
        closers = [name for name in self.closers if self.works(Scenario(table.CLOSE, (), name))]
        self.tidy = closers[0] if closers else ""
        if self.works(Scenario(table.CALLS)):
            operations = [n for n in self.operations if self.works(Scenario(table.CALLS, (n,)))]
            self.learn_from_plain_use()
            self.planned = table.plan(operations, closers, can_fork=hasattr(os, "fork"))
            self.go_through_plan()
        self.repeat_findings()
        # A leak of descriptors makes make() fail in the end, and is the better thing to report.
        if self.error and not self.findings():
            raise RuntimeError(f"audit() could not finish: {self.error}")

    def learn_from_plain_use(self) -> None:
        answers = [answer for answers in self.answers.values() for answer in answers]
        self.children.calibrate(max(answer.longest_round for answer in answers))
        if self.children.server and any(answer.modules for answer in answers[1:]):
            self.children.stop_server()  # the operations import things too
            self.children.start_server([name for answer in answers for name in answer.modules])

    def works(self, scenario: Scenario) -> bool:
        answer = self.attempt(scenario)
        if (answer.fault or answer.error) and self.children.server:
            again = self.children.run(self.order(scenario), fresh=True)
            if not (again.fault or again.error):  # it was our own fork that the binding minded
                self.children.stop_server()
                self.answers[scenario], self.error = [again], ""
                self.failed.discard(scenario)
        return scenario not in self.failed

    def go_through_plan(self) -> None:
        races = [scenario for scenario in self.planned if scenario.kind.mode == "race"]
        for scenario in self.planned:
            if scenario not in races:
                self.explore(scenario)
        # Races get the rest of the time, and a share of it even if the machine is slow.
        end = max(self.began + self.seconds, time.monotonic() + self.seconds / 3)
        shortest = max(self.seconds / (2 * _PASSES * len(races)), _SHORTEST_RUN)
        passes = 0
        while races and (passes == 0 or time.monotonic() < end):
            for place, scenario in enumerate(races):
                left = end - time.monotonic()
                if passes and left <= 0:
                    break
                runs = len(races) * max(_PASSES - passes, 1) - place
                self.race_seconds = min(max(left / runs, shortest), _LONGEST_RUN)
                self.explore(scenario, again=True)
            races = [s for s in races if s not in self.failed and not self.explained(s)]
            passes += 1
            self.repeat_findings()

    def repeat_findings(self) -> None:
        """Learn how often each happens. Hangs and leaks take too long to see twice."""
        for scenario in self.findings():
            answers = self.answers[scenario]
            is_quick = all(answer.fault not in ("hang", "growth") for answer in answers)
            while is_quick and len(answers) < _PASSES:
                is_quick = self.attempt(scenario).fault != "hang"

    def explore(self, scenario: Scenario, again: bool = False) -> None:
        if not self.explained(scenario) and (again or scenario not in self.answers):
            self.attempt(scenario)
        if scenario in self.failed or self.explained(scenario):
            for simpler in self.simpler(scenario):
                self.explore(simpler)
        if scenario in self.failed and not self.explained(scenario):
            for shorter in scenario.shorter():
                self.explore(shorter)
                if shorter in self.failed:
                    self.shortened[scenario] = shorter
                    break

    def simpler(self, scenario: Scenario) -> list[Scenario]:
        found = list(scenario.simpler())
        if scenario.closer == "leave" and self.tidy == "close":
            found.append(dataclasses.replace(scenario, closer="close"))
        if scenario.kind is table.LOOP and self.tidy:
            found.append(Scenario(table.LOOP_CLOSED, scenario.operations, self.tidy))
        return found

    def explained(self, scenario: Scenario) -> bool:
        """Whether a simpler scenario has failed, so that this one has nothing new to show."""
        return bool(self.failed) and (
            scenario in self.shortened
            or any(s in self.failed or self.explained(s) for s in self.simpler(scenario))
        )

    def findings(self) -> list[Scenario]:
        failed = [scenario for scenario in self.answers if scenario in self.failed]
        return [s for s in failed if not self.explained(s) and not self.is_unreadable(s)]

    def is_unreadable(self, scenario: Scenario) -> bool:
        """Reading a sound result may block, and its own data may look like freed memory."""
        faults = {answer.fault for answer in self.answers[scenario]}
        return scenario.kind is table.RESULT and scenario in self.failed and "crash" not in faults

    def order(self, scenario: Scenario) -> Order:
        mode = scenario.kind.mode
        source = self.sources.setdefault(scenario, scenario.source(self.tidy))
        shares = {"race": self.race_seconds, "growth": self.seconds / 30}
        seconds = shares.get(mode, self.run_seconds)
        return Order(
            source, mode, seconds, _MOST_ROUNDS.get(mode), grace=max(2.0, self.seconds / 4)
        )

    def attempt(self, scenario: Scenario) -> Answer:
        elapsed = time.monotonic() - self.began
        found = len(self.findings())
        self.show(f"audit: {elapsed:.0f} of {self.seconds:g} s, {found} found; {scenario.title}")
        # An exit runs the modules' own cleanup, which must not touch what the server shares.
        answer = self.children.run(self.order(scenario), fresh=scenario.kind is table.EXIT)
        self.answers.setdefault(scenario, []).append(answer)
        self.error = self.error or answer.error
        if answer.fault:
            self.failed.add(scenario)
        return answer
