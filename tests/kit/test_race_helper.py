"""testing.race."""

import contextlib
import dataclasses
import os
import sys
import threading
import time

import pytest

from pyobjpreserve.testing import race


def test_results_come_in_order_from_separate_threads():
    assert race(lambda: "a", lambda: "b", lambda: None) == ["a", "b", None]
    assert len({*race(*[threading.current_thread] * 3), threading.current_thread()}) == 4


def test_functions_run_at_once():
    together = threading.Barrier(3)
    assert sorted(race(*[lambda: together.wait(30)] * 3, rounds=5)) == [0, 1, 2]


def test_a_round_waits_for_the_slowest_function():
    log = []

    def slow():
        time.sleep(0.002)
        log.append("slow")

    race(slow, lambda: log.append("fast"), rounds=5)
    assert [sorted(log[i : i + 2]) for i in range(0, len(log), 2)] == [["fast", "slow"]] * 5


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be pinned here")
def test_threads_are_pinned_apart_and_the_caller_is_not():
    allowed = os.sched_getaffinity(0)
    first, second = race(*[lambda: os.sched_getaffinity(0)] * 2)
    assert len(first) == len(second) == 1
    assert len(first | second) == min(2, len(allowed))
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("kind", [KeyError, SystemExit, DeprecationWarning])
def test_the_first_error_ends_the_race_and_keeps_its_type(kind):
    calls = []

    def fail_third():
        calls.append(1)
        if len(calls) == 3:
            raise kind("third")

    with pytest.raises(kind, match="third") as caught:
        race(lambda: None, fail_third, rounds=10**9)
    assert len(calls) == 3
    assert caught.value.__notes__ == ["raised by function 1 of race(), in round 3"]


def test_an_error_that_takes_no_note_is_still_raised():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def fail():
        raise Frozen

    with pytest.raises(Frozen):
        race(fail, lambda: None, rounds=2)


def test_a_failed_race_keeps_nothing():
    """A reference to the exception would be a cycle through its traceback, holding every local."""
    error = KeyError()

    def fail():
        raise error

    before = sys.getrefcount(error)
    with contextlib.suppress(KeyError):
        race(fail)
    assert error.__traceback__ and sys.getrefcount(error) == before


def test_the_watchdog_shows_where_a_thread_is_stuck(capsys):
    release = threading.Event()

    def stuck_here():
        release.wait()

    try:
        with pytest.raises(TimeoutError, match="round 1 "):
            race(stuck_here, lambda: None, timeout=0.3)
    finally:
        release.set()
    assert "in stuck_here" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "fns", "options"),
    [
        (TypeError, [], {}),
        (TypeError, [[int]], {}),
        (ValueError, [int], {"rounds": 0}),
        (ValueError, [int], {"rounds": 1.5}),
        (ValueError, [int], {"timeout": float("nan")}),
        (ValueError, [int], {"timeout": None}),
    ],
)
def test_bad_arguments(error, fns, options):
    with pytest.raises(error, match="race"):
        race(*fns, **options)


def test_a_failure_does_not_keep_the_others_out_of_its_round():
    for _ in range(30):
        ran = []
        with pytest.raises(ZeroDivisionError):
            race(*[lambda ran=ran: ran.append(1) or 1 / 0] * 8)
        assert len(ran) == 8
