"""Results and failures of launch(). Runs on threads and under mpiexec."""

import dataclasses
import itertools
import sys
import threading
import time

import numpy as np
import pytest
from ranks import ON_MPI, each_size, four_ranks, on_ranks

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import Partial, ProcessMesh, Shard, _threads

on_threads = pytest.mark.skipif(ON_MPI, reason="about ranks as threads")
on_mpi = pytest.mark.skipif(not ON_MPI, reason="about ranks as processes")


def gather(ranks=None, length=8):
    mesh = ProcessMesh(range(dist.get_world_size()) if ranks is None else ranks)
    return dist.shard_tensor(np.arange(length), mesh, [Shard(0)]).tolist()


def assert_launch_still_works(size):
    assert dist.launch(gather, size) == [list(range(8))] * size


@each_size
def test_results_come_in_rank_order(size):
    results = dist.launch(lambda: (dist.get_rank(), dist.get_world_size()), size)
    assert results == [(rank, size) for rank in range(size)]


@each_size
def test_large_results_and_shards(size):
    data, mesh = np.arange(50_001), ProcessMesh(range(size))
    results = dist.launch(lambda: dist.shard_tensor(data, mesh, [Shard(0)]).numpy(), size)
    assert np.array_equal(results, [data] * size)


@each_size
def test_ranks_start_with_gradients_on(size):
    with pt.no_grad():
        assert dist.launch(pt.is_grad_enabled, size) == [True] * size
        assert not pt.is_grad_enabled()


@each_size
def test_an_exception_ends_the_others_and_keeps_its_type(size):
    class Local(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    for error in (KeyError("no luck"), Local("no", "luck"), SystemExit("no luck")):
        with pytest.raises(type(error), match="no luck") as caught:

            @on_ranks(size)
            def _(error=error):
                if dist.get_rank() == size - 1:
                    gather()
                    raise error
                while True:
                    try:
                        gather()
                    except Exception:
                        continue

        assert f"raised on rank {size - 1} of {size}" in caught.value.__notes__
        assert not any("still running" in note for note in caught.value.__notes__)
    assert_launch_still_works(size)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@each_size
@pytest.mark.parametrize("in_a_stage", [False, True])
def test_an_exception_that_takes_no_attributes_keeps_its_type(size, in_a_stage):
    def fail(*_):
        raise Frozen(3)

    def run():
        if in_a_stage:
            return dist.Pipeline([fail] * size).forward([1])
        return gather() if dist.get_rank() else fail()

    with pytest.raises(Frozen) as caught:
        on_ranks(size)(run)
    assert caught.value.code == 3
    assert f"raised on rank 0 of {size}" in caught.value.__notes__


@four_ranks
def test_an_exception_ends_ranks_that_only_talk_to_each_other():
    with pytest.raises(ZeroDivisionError) as caught:

        @on_ranks(4)
        def _():
            while dist.get_rank() < 3:
                gather([0, 1, 2])
            return 1 / 0

    assert not any("still running" in note for note in caught.value.__notes__)


@each_size
def test_the_first_cause_wins_over_errors_made_while_unwinding(size):
    with pytest.raises(ZeroDivisionError):

        @on_ranks(size)
        def _():
            if dist.get_rank():
                return 1 / 0
            try:
                gather()
            finally:
                raise OSError("while cleaning up")


def partial_sum():
    return dist.shard_tensor(
        np.arange(8), ProcessMesh(range(dist.get_world_size())), [Partial()]
    ).numpy()


@each_size
@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        (lambda: None, "rank 1 returned while"),
        (lambda: gather(length=9), r"shape \(9,\)"),
        (lambda: (gather(), gather()), "returned while rank 1"),
        (partial_sum, "the sum of"),
        (lambda: gather(range(dist.get_world_size())[::-1]), r"1, 0\]"),
    ],
)
def test_mismatched_collectives_are_errors(size, odd_one, message):
    with pytest.raises(RuntimeError, match=f"mismatched collectives.*{message}"):
        on_ranks(size)(lambda: odd_one() if dist.get_rank() == 1 else gather())
    assert_launch_still_works(size)


@each_size
def test_a_rank_cannot_go_on_after_a_mismatch(size):
    @on_ranks(size)
    def _():
        with pytest.raises(RuntimeError, match="mismatched"):
            gather(length=8 + dist.get_rank())
        with pytest.raises(RuntimeError, match="cannot communicate after"):
            gather()

    assert_launch_still_works(size)


@four_ranks
def test_ranks_that_wait_in_a_ring_do_not_hang():
    kind, timeout = (TimeoutError, 0.5) if ON_MPI else (RuntimeError, 60)
    with pytest.raises(kind, match=r"rank \d wait"):
        on_ranks(4, timeout)(lambda: gather([dist.get_rank(), (dist.get_rank() + 1) % 4]))
    assert_launch_still_works(4)


@on_threads
def test_a_late_rank_is_a_timeout():
    gave_up = threading.Event()

    def run():
        try:
            return gave_up.wait(60) if dist.get_rank() else gather()
        finally:
            gave_up.set()

    with pytest.raises(TimeoutError, match="rank 0 waited 0.01 s for rank 1 in the gather"):
        dist.launch(run, 2, timeout=0.01)


@on_threads
def test_a_write_right_after_a_collective_does_not_reach_the_other_ranks():
    @on_ranks(2)
    def _():
        x = dist.shard_tensor(np.zeros(2), ProcessMesh([0, 1]), [Shard(0)])
        for step in range(50):
            assert x.tolist() == [step, step]
            x.add_(1)
            time.sleep(0)


@on_threads
def test_a_shard_belongs_to_its_rank():
    made_outside = dist.shard_tensor(np.arange(4), ProcessMesh([0, 1]), [Shard(0)])
    for use in (made_outside.numpy, made_outside.exp, made_outside.local_value):
        with pytest.raises(RuntimeError, match="rank 1 cannot use .* rank 0's shard"):
            dist.launch(use, 2)
    kept = dist.launch(lambda: dist.shard_tensor([1, 2], ProcessMesh([0, 1]), [Shard(0)]), 2)
    assert dist.launch(lambda: kept[dist.get_rank()].tolist(), 2) == [[1, 2]] * 2
    with pytest.raises(RuntimeError, match="different ranks"):
        kept[0] + kept[1]


@each_size
def test_launch_does_not_nest(size):
    with pytest.raises(RuntimeError, match="another launch"):
        dist.launch(lambda: dist.launch(int, size), size)


@on_mpi
@each_size
def test_what_mpi_refuses(size):
    with pytest.raises(ValueError, match=f"{size + 1} ranks, but MPI's world size is {size}"):
        dist.launch(int, size + 1)
    with pytest.raises(TypeError, match="pickle"):
        dist.launch(lambda: threading.Lock() if dist.get_rank() else None, size)
    assert_launch_still_works(size)


@each_size
def test_a_caller_may_choose_threads(size):
    idents = dist.launch(lambda: (gather(), threading.get_ident()), size + 1, backend="threads")
    assert len({ident for _, ident in idents} - {threading.get_ident()}) == size + 1
    with pytest.raises(ValueError, match="'threads', 'mpi' or None, not 'nccl'"):
        dist.launch(int, size, backend="nccl")


@each_size
@pytest.mark.parametrize("seed", [dist.get_rank, int])
def test_seeding_the_ranks_does_not_make_their_caller_repeat(size, seed):
    pt.seed(0)
    batches = set()
    for _ in range(4):
        batches.add(pt.randint(10**9).item())
        dist.launch(lambda: (pt.seed(seed()), pt.rand([2])), size)
    assert len(batches) == 4


@on_threads
@pytest.mark.thread_unsafe(reason="sets a profiler")
def test_a_ctrl_c_at_any_step_of_the_launcher_ends_every_rank():
    """Python delivers one when a native call returns, such as that which takes a lock."""

    def run():
        ranks.append(threading.current_thread())
        for _ in range(20):
            dist.barrier()
            time.sleep(0.001)

    def profile(frame, event, _):
        is_a_step = event == "c_return" and frame.f_code.co_filename == _threads.__file__
        if is_a_step and next(steps) == last:
            raise KeyboardInterrupt

    for last in range(12):
        ranks, steps = [], itertools.count()
        try:
            sys.setprofile(profile)
            dist.launch(run, 2, timeout=60)
        except KeyboardInterrupt:
            pass
        else:
            assert last > 1
        finally:
            sys.setprofile(None)
        for rank in ranks:
            rank.join(5)
            assert not rank.is_alive()
