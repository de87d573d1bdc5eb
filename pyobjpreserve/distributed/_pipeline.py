"""Stages on different ranks, on a one-forward-one-backward schedule.

A stage runs ahead by one micro-batch for each stage after it, then alternates. So the number of
graphs that it keeps depends on its place in the pipeline, and not on the number of micro-batches.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .._notes import add_note
from ..tensor import PyLayer, Tensor, backward, is_grad_enabled, no_grad, to_tensor, zeros
from ..tensor._extend import Moment, made_since, now
from ._link import Link, Parcel
from ._rank import get_rank, get_world_size, link_for

type Stage = Callable[..., Any]


class Pipeline:
    """Stage ``i`` runs on ``ranks[i]``, by default on rank ``i``, and feeds the next.

    A stage takes the tensor that the one before it returned, or the tensors of its tuple. Each rank
    calls only its own stage, so the others may be None there.
    """

    __module__ = "pyobjpreserve.distributed"

    def __init__(
        self,
        stages: Iterable[Stage | None],
        loss_fn: Callable[..., Tensor] | None = None,
        *,
        ranks: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(stages, Iterable):
            raise TypeError(f"stages must be a list of functions, not {type(stages).__name__}")
        self._stages, self._loss_fn = tuple(stages), loss_fn
        for function in (*self._stages, loss_fn):
            if function is not None and not callable(function):
                raise TypeError(f"stages and loss_fn must be callable, and {function!r} is not")
        count = len(self._stages)
        if not count:
            raise ValueError("a pipeline needs at least one stage")
        self._ranks = tuple(range(count) if ranks is None else map(operator.index, ranks))
        if len(self._ranks) != count or len(set(self._ranks)) != count or min(self._ranks) < 0:
            raise ValueError(f"{count} stages need {count} distinct ranks, not {list(self._ranks)}")

    def forward_backward(
        self, inputs: Sequence[Any] | None, targets: Sequence[Any] | None = None
    ) -> float:
        """Add the gradients of the micro-batches' mean loss to ``.grad``, and return that loss.

        The first stage reads ``inputs[i]``, and the last ``targets[i]``, when their turn comes. The
        loss is ``loss_fn(output, targets[i])``, or ``loss_fn(output)``, or the output itself.
        """
        step = _Step(self, "forward_backward", inputs, targets)
        losses: list[float] = []

        def score(output: Any, number: int) -> list[_Root]:
            if self._loss_fn is not None:
                given = () if targets is None else (_converted(targets[number]),)
                output = self._loss_fn(output, *given)
            elif targets is not None:
                raise ValueError("a pipeline that is given targets needs a loss_fn")
            if not isinstance(output, Tensor):
                raise TypeError(f"a pipeline's loss must be a Tensor, not {type(output).__name__}")
            if output.size != 1:
                raise ValueError(
                    f"a pipeline's loss must be one number, not of shape {output.shape}"
                )
            losses.append(float(output))
            return [output]

        step.run(score)
        total = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
        return float(step.exchange("the end", total / step.count)[-1])

    def forward(self, inputs: Sequence[Any] | None) -> list[Any] | None:
        """Run without gradients. The last stage's rank gets its outputs, and the others None."""
        step = _Step(self, "forward", inputs, None)
        outputs: list[Any] = []

        def keep(output: Any, _: int) -> list[_Root]:
            outputs.append(output)
            return []

        with no_grad():
            step.run(keep)
        step.exchange("the end", None)
        return outputs if step.next is None else None


type _Root = Tensor | None


class _InFlight(NamedTuple):
    """A micro-batch between its forward and its backward."""

    roots: list[_Root]  # one for each output; None if it needs no gradient
    input_grads: list[Tensor | None]  # which backward fills in


class Received(PyLayer):
    """Starts a stage's graph. Unlike a leaf, it can be offloaded and changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor], deliver: Any) -> Tensor:
        ctx.deliver = deliver
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        ctx.deliver(grad)


class _Step:
    """One rank's part in one pass over the micro-batches."""

    def __init__(self, pipeline: Pipeline, name: str, inputs: Any, targets: Any) -> None:
        self.ranks, self.name, self.inputs = pipeline._ranks, name, inputs
        rank = get_rank()
        if len(self.ranks) > 1:
            self.link: Link = link_for(self.ranks)
        if rank not in self.ranks:
            raise ValueError(
                f"rank {rank} of {get_world_size()} has no stage in this pipeline, which runs on "
                f"ranks {list(self.ranks)}"
            )
        self.index = self.ranks.index(rank)
        self.previous = self.ranks[self.index - 1] if self.index else None
        self.next = self.ranks[self.index + 1] if rank != self.ranks[-1] else None
        if pipeline._stages[self.index] is None:
            raise TypeError(f"stage {self.index} is None on rank {rank}, which has to run it")
        self.stage = cast(Stage, pipeline._stages[self.index])
        self.anchor = zeros(())
        self.anchor.stop_gradient = False

        lengths = self.exchange(
            "the start",
            (
                _length(inputs, "inputs") if self.previous is None else None,
                _length(targets, "targets") if self.next is None and targets is not None else None,
            ),
        )
        self.count: int = lengths[0][0]
        if lengths[-1][1] not in (None, self.count):
            raise ValueError(
                f"got {self.count} micro-batches of inputs, {lengths[-1][1]} of targets"
            )

    def exchange(self, moment: str, value: Any) -> list[Any]:
        if len(self.ranks) == 1:
            return [value]
        return self.link.exchange(self.ranks, f"{moment} of Pipeline.{self.name}()", value)

    def run(self, finish: Callable[[Any, int], list[_Root]]) -> None:
        """``finish`` takes the last stage's output, and gives the roots for backward."""
        ahead = len(self.ranks) - 1 - self.index
        in_flight: deque[_InFlight] = deque()
        for turn in range(self.count + ahead):
            try:
                if (number := turn) < self.count:
                    in_flight.append(self.forward(number, finish))
                if turn >= ahead:
                    number = turn - ahead
                    self.backward(in_flight.popleft())
            except Exception as error:
                add_note(error, f"raised in pipeline stage {self.index}, micro-batch {number}")
                raise

    def forward(self, number: int, finish: Callable[[Any, int], list[_Root]]) -> _InFlight:
        input_grads: list[Tensor | None] = []
        if self.previous is None:
            given = _converted(self.inputs[number])
            args = given if isinstance(given, tuple) else (given,)
            began = now()
        else:
            began = now()
            args = self.receive(self.previous, input_grads)
        output = self.stage(*args)
        del args
        if self.next is None:
            return _InFlight(finish(output, number), input_grads)
        return _InFlight(self.send(self.next, output, began), input_grads)

    def receive(self, peer: int, grads: list[Tensor | None]) -> tuple[Tensor, ...]:
        tracked, parcel = self.link.receive(peer)
        grads += [None] * len(parcel)

        def deliver(i: int, grad: Tensor) -> None:
            earlier = grads[i]  # from a backward pass that the stage ran itself
            grads[i] = grad if earlier is None else earlier + grad

        def start(i: int, tensor: Any) -> Any:
            if not tracked[i]:
                return None if tensor is None else tensor.detach()
            return Received.apply(self.anchor, tensor.detach, lambda g: deliver(i, g))

        return tuple(start(i, tensor) for i, tensor in enumerate(parcel))

    def send(self, peer: int, output: Any, began: Moment) -> list[_Root]:
        roots: list[_Root] = []
        parcel: list[Tensor | None] = []
        for tensor in output if isinstance(output, tuple | list) else (output,):
            if tensor is None:
                parcel.append(None)
                roots.append(None)
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    "a stage must return a Tensor or a tuple of them and None, not "
                    f"{type(tensor).__name__}"
                )
            tracked = tensor.requires_grad and is_grad_enabled()
            if tensor._layout is not None:
                tensor = tensor._layout.gather(tensor)
            elif tracked and (tensor.is_leaf or not made_since(tensor, began)):
                tensor = tensor.clone()  # a parameter or the caller's: not ours to release
            parcel.append(tensor.detach())
            roots.append(tensor if tracked else None)
        for root in roots:
            if root is not None:
                root.release_data()
        # A thread gets the memory itself, and MPI reads it later, so nothing else may reach it.
        owned = [t if t is None or t._is_sole_user() else t.clone() for t in parcel]
        self.link.send(peer, [root is not None for root in roots], owned)
        return roots

    def backward(self, batch: _InFlight) -> None:
        grads: Sequence[Any]
        if self.next is None:
            grads = [np.full(cast(Tensor, loss).shape, 1 / self.count) for loss in batch.roots]
        else:
            grads = self.link.receive(self.next)[1]
        pairs = zip(batch.roots, grads, strict=True)
        seeded = [(root, grad) for root, grad in pairs if root is not None and grad is not None]
        if seeded:
            backward(
                [root for root, _ in seeded], [grad for _, grad in seeded], all_or_nothing=False
            )
        if self.previous is not None:  # also with no gradient: it is what holds that stage back
            parcel: Parcel = batch.input_grads.copy()
            self.link.send(self.previous, None, parcel)


def _length(batches: Any, what: str) -> int:
    if isinstance(batches, Tensor | np.ndarray | Mapping) or not hasattr(batches, "__getitem__"):
        raise TypeError(
            f"{what} must be a sequence of micro-batches, such as tensor.split(8) gives, not "
            f"{type(batches).__name__}"
        )
    if not len(batches):
        raise ValueError(f"{what} has no micro-batches")
    return len(batches)


def _converted(batch: Any) -> Any:
    if type(batch) is tuple:
        return tuple(map(_converted, batch))
    return to_tensor(batch) if isinstance(batch, np.ndarray) else batch
