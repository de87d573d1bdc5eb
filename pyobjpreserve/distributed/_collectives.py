"""Collectives on plain tensors, for layers that do their own communication. Nothing is recorded."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import final

import numpy as np

from ..tensor import Tensor, is_grad_enabled, no_grad
from ..tensor._extend import adopt, warn
from ._groups import Group, new_group
from ._link import Array
from ._rank import get_rank, launches, link_for, running


class ReduceOp(enum.Enum):
    """How the members' elements combine."""

    __module__ = "pyobjpreserve.distributed"

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


_UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.MAX: np.maximum,
    ReduceOp.MIN: np.minimum,
    ReduceOp.PROD: np.multiply,
}


@final
class Task:
    """What a collective returns. It has always finished, whatever ``sync_op`` said."""

    def wait(self) -> None:
        """Return at once."""

    def is_completed(self) -> bool:
        """True."""
        return True


class _Call:
    """One rank's part in one collective."""

    def __init__(self, name: str, group: Group | None) -> None:
        if group is not None and not isinstance(group, Group):
            raise TypeError(
                f"{name}() needs a group from mesh.get_group() or new_group(), not {group!r}"
            )
        if running.link is None and launches:  # it would pass for a world of one, and do nothing
            raise RuntimeError(
                f"{name}() must be called on the thread that runs the function given to launch()"
            )
        self.name, self.rank = name, get_rank()
        self.members = tuple((group or new_group()).ranks)
        if self.rank not in self.members:
            raise ValueError(f"rank {self.rank} cannot call {name}() for {group}: it is no member")
        self.link = link_for(self.members) if len(self.members) > 1 else None

    def values(self, tensor: Tensor) -> Array:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.name}() needs a Tensor, not {type(tensor).__name__}")
        if tensor.is_dist():
            raise TypeError(
                f"{self.name}() needs a plain tensor: use reshard() on a distributed one, or pass "
                "its local_value()"
            )
        return tensor._array()

    def copies(self, tensors: Sequence[Tensor]) -> None:
        """These tensors' values go into others, and their gradients cannot follow."""
        if is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            warn(
                f"{self.name}() records nothing, so no gradient will flow back to what it is "
                "given: use dtensor_from_local() and reshard(), or a PyLayer; or detach() it first"
            )

    def replaces(self, tensor: Tensor) -> None:
        """The tensor keeps a history that is no longer true, which matters only in backward."""
        if is_grad_enabled() and tensor.requires_grad and not tensor.is_leaf and self.link:
            message = (
                f"a gradient flows through a tensor that {self.name}() overwrote, as if it had "
                "not: communicate in a PyLayer, or on a detached clone()"
            )
            tensor.register_hook(lambda _: warn(message))

    def what(self, detail: str, *arrays: Array) -> str:
        """All that the members must agree on."""
        forms = ", ".join(f"{array.dtype.name} {array.shape}" for array in arrays)
        return f"{self.name}({detail}) of {forms}"

    def gathered(self, what: str, array: Array) -> list[Array]:
        return [array] if self.link is None else self.link.all_gather(self.members, what, array)

    def reduced(self, op: ReduceOp, array: Array, forms: Sequence[Array]) -> Array:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}")
        if op is ReduceOp.AVG and array.dtype.kind not in "fc":
            raise TypeError(f"an average cannot be stored in a tensor of {array.dtype}")
        if self.link is None:
            return array.copy()
        what = self.what(op.name, *forms)
        total = array.astype(np.float32) if array.dtype.char == "e" else array
        if op in _UFUNCS:  # MPI's own treat NaN and bools differently from NumPy's
            return np.asarray(functools.reduce(_UFUNCS[op], self.gathered(what, total)))
        total = self.link.all_reduce(self.members, what, total)
        if op is ReduceOp.AVG:
            total /= len(self.members)
        return total


def _store(tensor: Tensor, values: Array) -> None:
    with no_grad():
        tensor.copy_(adopt(values))


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Overwrite each member's tensor with the reduction of them all."""
    call = _Call("all_reduce", group)
    array = call.values(tensor)
    _store(tensor, call.reduced(op, array, [array]))
    if op is not ReduceOp.SUM:  # which passes a gradient on to each of its terms unchanged
        call.replaces(tensor)
    return Task()


def broadcast(tensor: Tensor, src: int, group: Group | None = None, sync_op: bool = True) -> Task:
    """Overwrite each member's tensor with that of ``src``, a number among all ranks."""
    call = _Call("broadcast", group)
    array = call.values(tensor)
    if src not in call.members:
        raise ValueError(f"src must be one of the ranks {list(call.members)}, not {src!r}")
    position = call.members.index(src)
    given = array if call.rank == src else np.empty(0, array.dtype)
    values = call.gathered(call.what(f"src={call.members[position]}", array), given)[position]
    if call.rank != src:
        _store(tensor, values)
        call.replaces(tensor)
    return Task()


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Add a copy of each member's tensor to an empty list, or overwrite those in a full one."""
    call = _Call("all_gather", group)
    array, count = call.values(tensor), len(call.members)
    if not isinstance(tensor_list, list):
        raise TypeError(f"all_gather() needs a list to fill, not {type(tensor_list).__name__}")
    if len(tensor_list) not in (0, count):
        raise ValueError(
            f"all_gather() needs an empty list or one of {count} tensors, not of {len(tensor_list)}"
        )
    for target in tensor_list:
        _check_room("all_gather", call.values(target), array)
    call.copies([tensor])
    # Copies, since members on threads are given the same arrays, and ours may be a target's.
    parts = [part.copy() for part in call.gathered(call.what("", array), array)]
    for target, part in zip(tensor_list, parts, strict=False):
        _store(target, part)
    tensor_list += map(adopt, parts[len(tensor_list) :])
    return Task()


def reduce_scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Overwrite member ``i``'s tensor with the reduction of all the members' ``tensor_list[i]``."""
    call = _Call("reduce_scatter", group)
    if not isinstance(tensor_list, list | tuple):
        raise TypeError(f"reduce_scatter() needs a list to send, not {type(tensor_list).__name__}")
    parts, count = [call.values(part) for part in tensor_list], len(call.members)
    if len(parts) != count or any(part.dtype.name != parts[0].dtype.name for part in parts):
        raise ValueError(
            f"reduce_scatter() needs {count} tensors of one dtype, one for each member, not "
            f"{[part.dtype.name for part in parts]}"
        )
    position = call.members.index(call.rank)
    own, start = parts[position], sum(part.size for part in parts[:position])
    _check_room("reduce_scatter", call.values(tensor), own)
    call.copies(tensor_list)
    total = call.reduced(op, np.concatenate(parts, axis=None), parts)
    _store(tensor, total[start : start + own.size].reshape(own.shape))
    return Task()


def barrier(group: Group | None = None) -> None:
    """Wait until every member has called it."""
    call = _Call("barrier", group)
    if call.link is not None:
        call.link.exchange(call.members, "barrier()")


def _check_room(name: str, target: Array, values: Array) -> None:
    if (target.shape, target.dtype.name) != (values.shape, values.dtype.name):
        raise ValueError(
            f"{name}() cannot store {values.dtype.name} values of shape {values.shape} in a "
            f"{target.dtype.name} tensor of shape {target.shape}"
        )
