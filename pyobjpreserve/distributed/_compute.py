"""Running an op on shards: choose the placements, move the operands there, call its forward."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from ..tensor import Tensor
from ..tensor._extend import SHARDING, Labels, Op, Plan, Sharding, adopt_view, is_tensor
from ._link import Array
from ._placements import PARTIAL, REPLICATE, Placement, Shard
from ._rank import check_owner, running
from ._shards import Spread, collect, move

# For each mesh axis: the label that it cuts, or what it does to all the operands and the result.
type Choice = list[int | Placement]


def check_same_mesh(home: Spread, other: Spread) -> None:
    if other.mesh != home.mesh:
        raise ValueError(
            f"the inputs are on different meshes, {home.mesh} and {other.mesh}: reshard() one"
        )
    check_owner(other.rank)
    if other.rank != home.rank:
        raise RuntimeError(
            f"the inputs are shards of different ranks, {home.rank} and {other.rank}"
        )


def compute(home: Spread, op: Op, args: tuple[Any, ...]) -> Tensor:
    """``home`` is the spread of one of the arguments."""
    spreads: dict[int, Spread] = {}
    for i, arg in enumerate(args):
        if is_tensor(arg) or isinstance(arg, np.ndarray):
            spreads[i] = getattr(arg, "_layout", None) or home.replicated(arg.shape)
            check_same_mesh(home, spreads[i])
    sharding = SHARDING[op]
    plan = None if sharding.plan is None else sharding.plan(*args)
    choice: Choice = [REPLICATE] * home.mesh.ndim
    if plan is not None:
        choice = _choose(plan, spreads, sharding.linear and _share_a_float(op, args))
    if home.position is None:
        return _from_outside(home, op, args, plan, choice)

    viewed = args[0].detach() if sharding.view else None  # its storage cannot be taken away
    local = [viewed, *args[1:]] if viewed is not None else list(args)
    for i, spread in spreads.items():
        target = spread.placed(_placements(choice, plan.operands[i] if plan else ()))
        local[i] = move(local[i]._array() if is_tensor(local[i]) else local[i], spread, target)
    if plan is None:
        array = np.asarray(op.forward(*local))
        result = home.replicated(array.shape)
    else:
        result = _result_spread(home, sharding, plan, choice)
        if plan.shape_argument is not None:
            local[plan.shape_argument] = result.local_shape
        array = np.asarray(_forward(op, local, spreads, choice))
    if viewed is None:
        return adopt_shard(array, result)
    is_view = np.may_share_memory(array, viewed._array())
    if plan and plan.shape_argument and _any_copied(plan, spreads[0], array, is_view):
        return adopt_shard(array.copy() if is_view else array, result)
    if is_view:
        return adopt_view(array, viewed.storage())._alias(None, False, cast(Any, result))
    return adopt_shard(array, result)


def _any_copied(plan: Plan, source: Spread, array: Array, is_view: bool) -> bool:
    """Whether a reshape copied on some rank, so that a write through a view would be a partial one.

    Ranks differ only if axes merge, and a last shard of length 1 hides an axis that lies between
    them in memory.
    """
    sizes = dict(zip(plan.result, plan.shape, strict=True))
    copied = np.asarray(array.size > 0 and not is_view)
    axes = zip(source.shape, plan.operands[0], strict=True)
    merging = sum(n > 1 for n, label in axes if label is None or sizes[label] != n)
    if merging > 1 and running.link is not None:
        for mesh_axis, placement in enumerate(source.placements):
            if isinstance(placement, Shard) and source.ends_in_one(mesh_axis, placement.axis):
                copied = np.asarray(np.any(collect(copied, source, mesh_axis, "reshape")))
    return bool(copied)


def adopt_shard(array: Array, spread: Any) -> Tensor:
    """A tensor that takes over the array: distributed, unless ``spread`` is None."""
    tensor = Tensor.__new__(Tensor)
    tensor._initialize(array, spread)
    return tensor


def _share_a_float(op: Op, args: tuple[Any, ...]) -> bool:
    """A sum stays pending only within one floating dtype, and beside no number.

    Narrow integers and bools do not add up as wider ones do, and a number would be added by all.
    """
    terms = args if isinstance(op.forward, np.ufunc) else args[:1]
    return all(is_tensor(t) and t.dtype.kind in "fc" and t.dtype == args[0].dtype for t in terms)


def _choose(plan: Plan, spreads: dict[int, Spread], keeps_sums: bool) -> Choice:
    """Leave the largest operand where it is, and the others as far as they agree with it."""
    order = sorted(spreads, key=lambda i: -math.prod(spreads[i].shape))
    choice: Choice = [REPLICATE] * spreads[order[0]].mesh.ndim
    for i in order:
        for mesh_axis, placement in enumerate(spreads[i].placements):
            if isinstance(placement, Shard) and choice[mesh_axis] is REPLICATE:
                label = plan.operands[i][placement.axis]
                if label is None or label in choice:
                    continue
                size = spreads[i].shape[placement.axis]
                new_size = plan.shape[plan.result.index(label)] if label in plan.result else size
                if spreads[i].cuts_alike(mesh_axis, size, new_size):
                    choice[mesh_axis] = label
    for mesh_axis in range(len(choice)):
        if keeps_sums and all(s.placements[mesh_axis] == PARTIAL for s in spreads.values()):
            choice[mesh_axis] = PARTIAL
    return choice


def _placements(choice: Choice, labels: Labels, absent: Placement = REPLICATE) -> list[Placement]:
    return [
        cut if isinstance(cut, Placement) else Shard(labels.index(cut)) if cut in labels else absent
        for cut in choice
    ]


def _result_spread(home: Spread, sharding: Sharding, plan: Plan, choice: Choice) -> Spread:
    reduced = PARTIAL if sharding.merge is None else REPLICATE
    return home.placed(_placements(choice, plan.result, reduced), plan.shape)


def _forward(op: Op, local: list[Any], spreads: dict[int, Spread], choice: Choice) -> Any:
    merge, average = SHARDING[op].merge, SHARDING[op].average
    if merge is not None or average:
        array, axes, keep, shape = local
        across = [mesh_axis for mesh_axis, cut in enumerate(choice) if cut in axes]
        if across and merge is None:
            return _share_of_mean(array, axes, keep, math.prod(shape[axis] for axis in axes))
        if across and merge is not None:
            start = _loser(array, merge is np.maximum) if merge.identity is None else merge.identity
            best = merge.reduce(array, axes, keepdims=keep, initial=start)
            for mesh_axis in across:
                best = merge.reduce(collect(np.asarray(best), spreads[0], mesh_axis, op.name))
            return best
    return op.forward(*local)


def _share_of_mean(array: Array, axes: tuple[int, ...], keep: Any, count: int) -> Any:
    dtype = array.dtype.newbyteorder("=") if array.dtype.kind in "fc" else np.dtype(np.float64)
    total = np.sum(array, axes, np.result_type(dtype, np.float32), keepdims=keep)
    return (total / count).astype(dtype)


def _loser(array: Array, of_max: bool) -> Any:
    """What an empty shard puts forward."""
    if array.dtype.kind in "iu":
        return np.iinfo(array.dtype).min if of_max else np.iinfo(array.dtype).max
    if array.dtype.kind == "b":
        return not of_max
    return -np.inf if of_max else np.inf


def _from_outside(
    home: Spread, op: Op, args: tuple[Any, ...], plan: Plan | None, choice: Choice
) -> Tensor:
    """A rank outside the mesh follows the shapes and dtypes, by running the op on stand-ins."""
    sharding, local = SHARDING[op], list(args)
    if plan is not None and sharding.view:
        result = _result_spread(home, sharding, plan, choice)
        return adopt_shard(np.zeros(result.local_shape, args[0].dtype), result)
    for i, arg in enumerate(args):
        if is_tensor(arg) or isinstance(arg, np.ndarray):
            shape = arg.shape if plan is None else _shrunk(arg.shape, plan.operands[i])
            local[i] = np.broadcast_to(np.zeros((), arg.dtype), shape)
    if plan is not None and plan.shape_argument is not None:
        local[plan.shape_argument] = _shrunk(plan.shape, plan.result)
    with np.errstate(all="ignore"):
        model = np.asarray(op.forward(*local))
    result = (
        home.replicated(model.shape)
        if plan is None
        else _result_spread(home, sharding, plan, choice)
    )
    return adopt_shard(np.zeros(result.local_shape, model.dtype), result)


def _shrunk(shape: tuple[int, ...], labels: Labels) -> tuple[int, ...]:
    return tuple(size if label is None else 1 for size, label in zip(shape, labels, strict=True))
