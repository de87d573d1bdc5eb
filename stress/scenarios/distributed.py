"""Ranks as threads, in several launches at once. Values are small integers, so sums are exact."""

import gc
import threading
from functools import partial
from typing import Any

import numpy as np

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

from ..scenario import Run, scenario
from .interrupts import interrupt

GRID = dist.ProcessMesh([[3, 0], [1, 2]])


class Scale(pt.PyLayer):
    """Saves its output, which the pipeline releases while the next stage reads the same storage."""

    @staticmethod
    def forward(ctx: Any, x: pt.Tensor, w: pt.Tensor) -> pt.Tensor:
        y = x * w
        ctx.save_for_backward(y, w)
        y.made_by = threading.get_ident()  # type: ignore[attr-defined]
        return y

    @staticmethod
    def backward(ctx: Any, dy: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor]:
        y, w = ctx.saved_tensor()
        if dist.get_rank() < 2:  # nothing holds the last stage's output, so that one is remade
            assert y.made_by == threading.get_ident()
        return dy * w, (dy * y / w).sum()


class Planned(Exception):
    pass


@scenario
def pipelines(run: Run) -> None:
    """Pipelines add to shared weights while one of them collects, and some fail half way."""
    weights = [pt.to_tensor(2.0, "float64", stop_gradient=False) for _ in range(3)]
    inputs = [pt.full([64], 1.0, "float64")] * 8

    def one_rank(own: list[pt.Tensor], fails_at: tuple[int, int] | None, collects: bool) -> float:
        turns = iter(range(len(inputs)))

        def stage(x: pt.Tensor) -> Any:
            place = dist.get_rank(), next(turns)
            if place == fails_at:
                raise Planned(place)
            if collects and place == (1, 4):
                gc.collect()
            return Scale.apply(x, own[place[0]])

        return dist.Pipeline([stage] * 3, pt.sum).forward_backward(inputs)

    def work(index: int) -> int:
        choices, finished = run.random(index), 0
        for turn in range(rounds):
            if choices.random() < 0.7:
                collects = index == 0 and turn % 8 == 0
                assert dist.launch(partial(one_rank, weights, None, collects), 3) == [512.0] * 3
                finished += 1
                continue
            spare = [pt.to_tensor(w, stop_gradient=False) for w in weights]
            place = choices.randrange(3), choices.randrange(len(inputs))
            try:
                dist.launch(partial(one_rank, spare, place, False), 3)
            except Planned as error:
                assert error.args == (place,)
            else:
                raise AssertionError("a stage's exception was lost")
        return finished

    rounds = max(run.iterations // 400, 1)
    finished = sum(run.on_threads(work))
    assert [0 if w.grad is None else w.grad.item() for w in weights] == [256 * finished] * 3


@scenario
def collectives(run: Run) -> None:
    """Meshes reshard at random, and write to their shards as soon as each collective returns."""
    kinds = [dist.Replicate(), dist.Partial(), dist.Shard(0), dist.Shard(1)]
    data = np.arange(15.0).reshape(3, 5)

    def one_rank(stream: int) -> None:
        choices = run.random(stream)  # the same on the mesh's four ranks
        x = dist.shard_tensor(data, GRID, [])
        for turn in range(max(run.iterations // 400, 1)):
            x = dist.reshard(x, GRID, choices.sample(kinds, 2))
            x.stop_gradient = False
            (x @ x.T).sum().backward()
            assert x.grad is not None
            assert np.array_equal(x.grad, np.broadcast_to(2 * (data + turn).sum(0), data.shape))
            x = x.detach()
            assert np.array_equal(x, data + turn)
            x.add_(1)

    run.on_threads(lambda index: dist.launch(partial(one_rank, index), 4))


@scenario
def interrupted_launch(run: Run) -> None:
    """A Ctrl-C at any moment of a launch comes out of it, and every rank ends."""
    ranks: list[threading.Thread] = []

    def one_rank() -> None:
        ranks.append(threading.current_thread())
        for _ in range(5):
            dist.barrier()

    chance = run.random()
    for _ in range(run.iterations):
        interrupt(partial(dist.launch, one_rank, 3), chance)
        while ranks:
            (rank := ranks.pop()).join(5)
            assert not rank.is_alive()
