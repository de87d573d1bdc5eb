"""The rules for what a layer returns.

``classify`` decides what stands for each tensor that ``forward`` returned, and changes nothing.
``attach`` then has the native side carry all of it out in one step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native, _nests, _warning
from .._graph import _changes, _hooks

if TYPE_CHECKING:
    from .._tensor import Tensor
    from ._context import PyLayerContext


class Marks(NamedTuple):
    """What ``forward`` has said about its outputs."""

    non_differentiable: tuple[Tensor, ...] = ()
    not_inplace: tuple[Tensor, ...] = ()
    dirty: tuple[Tensor, ...] = ()


class Input(NamedTuple):
    """A returned tensor that is also an input."""

    position: int
    tracked: bool  # it needed a gradient
    written: bool | None  # None if it had no data when the call began, or nothing is recorded
    not_inplace: bool
    dirty: bool


class Output(NamedTuple):
    """A decision, as commit.c reads it."""

    tensor: Tensor  # what the caller gets: the returned tensor, or an alias of it
    replaces: Tensor | None = None  # the returned tensor, if saving it means saving the alias
    input: int = -1  # the input that was returned
    stopped: bool = False
    in_place: bool = False  # that input takes the layer as its history
    strands_input: bool = False  # that input stays stopped, though its values now have a history


def classify(
    ctx: PyLayerContext,
    tensor: Tensor,
    given: Input | None,
    *,
    stopped: bool,
    recording: bool,
) -> Output:
    """Decide for one tensor, which has not been returned before."""
    if given is None:
        if ctx._is_fresh(tensor):
            return Output(tensor, stopped=stopped)
        # A result has no history of its own just because forward cleared its stop_gradient.
        is_new = _native.made_since(tensor, ctx._node_made)
        is_result = not tensor.requires_grad or (is_new and tensor.is_leaf)
        return Output(_alias(tensor), tensor if is_result else None, stopped=stopped)
    name = ctx._layer_class.__name__
    apart = stopped or given.not_inplace
    if not recording:
        return Output(_alias(tensor) if apart else tensor)
    if given.not_inplace and given.written and not stopped:
        _warning.warn(
            f"{name}.forward wrote to an input that it marked not in place, so the caller's "
            "tensor changed too and a second derivative may be wrong: use ctx.mark_dirty(), or "
            "write to a clone()"
        )
    if not apart and (given.tracked or given.dirty):
        _check_in_place(name, tensor, given)
        return Output(tensor, None, given.position, in_place=True, strands_input=not given.tracked)
    is_result = bool(given.written) and not given.tracked
    replaces = tensor if is_result else None
    return Output(
        _alias(tensor), replaces, given.position, stopped, strands_input=is_result and not stopped
    )


def _alias(tensor: Tensor) -> Tensor:
    return tensor._alias(None, True)


def _check_in_place(name: str, tensor: Tensor, given: Input) -> None:
    if tensor.is_leaf and given.tracked:
        raise ValueError(
            f"{name}.forward returned its input {tensor.name}, which counts as changing it in "
            "place, but that is a leaf that needs a gradient: call ctx.mark_not_inplace() on it"
        )
    if given.written is None:
        raise RuntimeError(
            f"{name}.forward returned its input {tensor.name}, which counts as changing it in "
            "place, but it was released by release_data() before the call: refill it first, or "
            "call ctx.mark_not_inplace() on it if the layer does not write to it"
        )
    if (given.written or given.dirty) and (tensor._guarded or tensor._is_early_view):
        raise ValueError(
            f"{name}.forward changed its input {tensor.name} in place, which cannot be recorded on "
            "a view of a leaf that needs a gradient or one made without history: pass a clone()"
        )
    if not given.written and not given.dirty:
        _warning.warn(
            f"{name}.forward returned an input that it did not write to, so every later use of "
            f"that tensor goes through {name}.backward too: call ctx.mark_not_inplace() on it, or "
            "ctx.mark_dirty() if this is meant"
        )


def _classify_all(
    ctx: PyLayerContext, inputs: Sequence[Tensor], tensors: list[Tensor], recording: bool
) -> list[Output]:
    name = ctx._layer_class.__name__
    stopped, not_inplace, dirty = (set(map(id, each)) for each in ctx._output_marks or Marks())
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    if dirty and not dirty <= positions.keys() & set(map(id, tensors)) - not_inplace:
        raise ValueError(
            f"{name}.forward must return each tensor that it marks dirty. Each must be one of its "
            "inputs, and not also marked not in place"
        )
    shapes, writes = ctx._edge_shapes, ctx._edge_writes
    outputs, seen = [], set()
    for tensor in tensors:
        key, given = id(tensor), None
        if (at := positions.get(key)) is not None:
            given = Input(at, shapes[at] is not None, writes[at], key in not_inplace, key in dirty)
        if key in seen:
            outputs.append(Output(_alias(tensor), None, -1 if at is None else at, key in stopped))
        else:
            outputs.append(
                classify(ctx, tensor, given, stopped=key in stopped, recording=recording)
            )
        seen.add(key)
    return outputs


def attach(ctx: PyLayerContext, inputs: Sequence[Tensor], returned: Any, recording: bool) -> Any:
    """Give the outputs the context as their history, and return what the caller gets."""
    name = ctx._layer_class.__name__

    def passed_through(value: Any) -> None:
        if recording and value is not returned and _nests.holds_tensor(value):
            _warning.warn(
                f"tensors that {name} returns in a dict get no history: return a list or a tuple"
            )

    nest, tensors = _nests.flatten(returned, f"{name}'s result", other=passed_through)
    if not tensors:
        raise ValueError(
            f"{name}.forward must return a tensor, or a list or tuple with one in it, not "
            f"{type(returned).__name__}"
        )
    outputs = _classify_all(ctx, inputs, tensors, recording)
    if recording:
        commit(ctx, outputs, inputs)
        if isinstance(nest, _nests.Branch):
            ctx._output_nest = _nests.tensors_only(nest)
    if ctx._output_marks is not None:
        ctx._output_marks = None  # or the context would keep their data
    return _nests.rebuild(nest, [output.tensor for output in outputs])


def commit(ctx: PyLayerContext, outputs: Sequence[Output], inputs: Sequence[Tensor]) -> None:
    """With no outputs, for a call that failed: its writes have still left histories behind."""
    ctx._commit_outputs(tuple(outputs), tuple(inputs))
    for tensor, written in zip(inputs, ctx._edge_writes, strict=False):
        if written:
            _changes.blame(tensor, ctx._layer_class)
    for output in outputs:
        if output.in_place:
            _hooks.follow_history(output.tensor)
