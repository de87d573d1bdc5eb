"""Layers with a hand-written backward."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from ..._notes import add_note
from .. import _native, _nests
from .._convert import is_tensor
from .._graph import _anomaly, _hooks, _modes
from .._native import call_with_grad
from .._saved._packing import pack_saved
from . import _slots
from ._context import PyLayerContext

if TYPE_CHECKING:
    from .._tensor import Tensor


class PyLayer:
    """Subclass this with static methods ``forward(ctx, ...)`` and ``backward(ctx, *grads)``."""

    __module__ = "pyobjpreserve.tensor"

    _backward_function: ClassVar[type[PyLayerContext]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _give_context_class(cls)

    @staticmethod
    def forward(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Nothing is recorded here."""
        raise NotImplementedError(f"{ctx._layer_class.__name__} has no forward() method")

    @staticmethod
    def backward(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Given a gradient for each tensor output, return one for each tensor input."""
        raise NotImplementedError(f"{ctx._layer_class.__name__} has no backward() method")

    @classmethod
    def apply(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Run ``forward``, and record the call if an input needs a gradient."""
        ctx = cls._backward_function()
        recording = None if kwargs else ctx._link_inputs(args, True)
        if recording is None:
            return _apply_in_full(ctx, args, kwargs)
        try:
            returned = call_with_grad(False, cls.forward, ctx, *args)
        except BaseException as error:
            _name_layer(error, cls)
            _abandon(ctx, args)
            raise
        if ctx._made_here(returned) and ctx._output_marks is None:
            if recording:
                ctx._attach_outputs((returned,), (), (), args)
            return returned
        return _finish(ctx, [arg for arg in args if is_tensor(arg)], returned, recording)


def _give_context_class(layer: type[PyLayer]) -> None:
    namespace = {"_layer_class": layer, "__module__": layer.__module__}
    layer._backward_function = type(f"{layer.__name__}Backward", (PyLayerContext,), namespace)


_give_context_class(PyLayer)


def _name_layer(error: BaseException, layer: type[PyLayer]) -> None:
    add_note(error, f"raised in {layer.__name__}.forward")


def _abandon(ctx: PyLayerContext, inputs: Sequence[Any]) -> None:
    """The call has failed, but its writes to its inputs have still left their histories behind."""
    if not ctx._output_forms:
        ctx._attach_outputs((), (), (), tuple(inputs))


def _apply_in_full(ctx: PyLayerContext, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a call with keywords, containers or distributed tensors, or one that is being watched."""
    layer, state = ctx._layer_class, _modes.current()
    slots, inputs = _slots.find_inputs(ctx, args, kwargs)
    layout = next((t._layout for t in inputs if t._layout is not None), None)
    if layout is not None:
        args, kwargs, inputs = _slots.replicate_inputs(layout, slots, args, kwargs)
    ctx._input_slots = slots
    recording = bool(ctx._link_inputs(tuple(inputs), False))
    given = _anomaly.worst(inputs) if state.anomaly else 0

    forward = functools.partial(call_with_grad, False, layer.forward, ctx, *args, **kwargs)
    try:
        returned = _modes.call_with({"inside_node": True}, forward) if state.anomaly else forward()
    except BaseException as error:
        _name_layer(error, layer)
        _abandon(ctx, inputs)
        raise
    returned = _finish(ctx, inputs, returned, recording)

    if state.anomaly:
        stack = ctx._forward_stack = _anomaly.forward_stack()
        if not state.inside_node:
            _anomaly.check(layer.__name__, "forward", given, _nests.tensors_in(returned), stack)
    if state.hooks and recording:
        pack_saved(ctx, state.hooks[-1])
    return returned


def _finish(ctx: PyLayerContext, inputs: Sequence[Tensor], returned: Any, recording: bool) -> Any:
    try:
        return _attach(ctx, inputs, returned, recording)
    except BaseException:
        _abandon(ctx, inputs)
        raise


def _attach(ctx: PyLayerContext, inputs: Sequence[Tensor], returned: Any, recording: bool) -> Any:
    """Decide which tensors stand for the outputs, and give them the context as their history."""
    name = ctx._layer_class.__name__

    def passed_through(value: Any) -> None:
        if recording and value is not returned and _nests.holds_tensor(value):
            text = f"tensors that {name} returns in a dict get no history"
            warnings.warn(text, skip_file_prefixes=(_anomaly.PACKAGE,))

    nest, tensors = _nests.flatten(
        returned, f"{name}'s result", _nests.holds_tensor, passed_through
    )
    if not tensors:
        raise ValueError(
            f"{name}.forward must return a tensor, or a list or tuple with one in it, not "
            f"{type(returned).__name__}"
        )
    stopped, not_inplace = ({id(t) for t in marked} for marked in ctx._output_marks or ((), ()))
    is_stopped = tuple(id(tensor) in stopped for tensor in tensors)
    shapes, writes = ctx._edge_shapes, ctx._edge_writes
    given = {id(tensor): position for position, tensor in enumerate(inputs)}

    outputs: list[Tensor] = []
    in_place: set[int] = set()  # the indexes of outputs
    aliases: dict[int, Tensor] = {}
    used: set[int] = set()
    for tensor in tensors:
        key = id(tensor)
        if key in used:
            as_itself = is_result = False
        elif key not in given:
            as_itself = ctx._made_here(tensor)
            is_result = as_itself or not _has_own_history(tensor, ctx)
        else:
            tracked, written = shapes[given[key]] is not None, writes[given[key]]
            as_itself = key not in stopped and key not in not_inplace and tracked == recording
            is_result = not tracked and bool(written)
            if as_itself and recording:
                _check_writable(name, tensor, written)
                in_place.add(len(outputs))
        outputs.append(tensor if as_itself else tensor._alias(None, True))
        if is_result and not as_itself:
            aliases[tensor._serial] = outputs[-1]  # higher orders need the output's history
        used.add(key)
    if aliases:
        ctx._replace_saved(aliases)

    if recording:
        sources = tuple(given.get(id(tensor)) for tensor in tensors)
        ctx._attach_outputs(tuple(outputs), is_stopped, sources, tuple(inputs))
        for index in in_place:
            ctx._count_write(given[id(outputs[index])])
            _hooks.follow_history(outputs[index])
        if in_place:
            ctx._renew_saved(tuple(t if i in in_place else None for i, t in enumerate(outputs)))
        if isinstance(nest, _nests.Branch):
            ctx._output_nest = _nests.tensors_only(nest)
    if ctx._output_marks is not None:
        ctx._output_marks = None  # or the context would keep their data
    return _nests.rebuild(nest, outputs)


def _has_own_history(tensor: Tensor, ctx: PyLayerContext) -> bool:
    """A result has none just because ``forward`` cleared its ``stop_gradient``."""
    if not tensor.requires_grad:
        return False
    return not (tensor.is_leaf and _native.made_since(tensor, ctx._node_serial))


def _check_writable(name: str, tensor: Tensor, written: bool | None) -> None:
    if tensor.is_leaf:
        raise ValueError(
            f"{name}.forward returned its input {tensor.name}, which counts as changing it in "
            "place, but that is a leaf that needs a gradient: call ctx.mark_not_inplace() on it"
        )
    if written is None:
        raise RuntimeError(
            f"{name}.forward returned its input {tensor.name}, which counts as changing it in "
            "place, but it was released by release_data() before the call: refill it first, or "
            "call ctx.mark_not_inplace() on it if the layer does not write to it"
        )
    if written and tensor._guarded:
        raise ValueError(
            f"{name}.forward changed its input {tensor.name} in place, which cannot be recorded on "
            "a view of a leaf that needs a gradient or one made without history: pass a clone()"
        )


class DifferentiatedOnce(PyLayer):
    """Gives gradients a history that leads to all that they might depend on, and then refuses."""

    @staticmethod
    def forward(ctx: Any, name: str, results: Callable[[], list[Tensor]], *sources: Tensor) -> Any:
        ctx.layer_name = name
        return results()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            f"{ctx.layer_name}.backward is once_differentiable, so its result cannot be "
            "differentiated again"
        )


def once_differentiable[F: Callable[..., Any]](backward: F) -> F:
    """Mark a ``backward`` that autograd cannot follow, so that a second derivative is an error."""
    if isinstance(backward, staticmethod):
        return cast(F, staticmethod(once_differentiable(backward.__func__)))

    @functools.wraps(backward)
    def run(*args: Any) -> Any:
        returned = call_with_grad(False, backward, *args)
        if not _native.is_grad_enabled():
            return returned
        ctx = next(arg for arg in args if isinstance(arg, PyLayerContext))
        nest, results = _nests.flatten(returned, "gradients", _nests.holds_tensor, lambda _: None)
        if not results:
            return returned
        blank = _native.adopt(np.zeros(()))
        sources = [blank._alias(origin) for origin in ctx._edge_origins if origin is not None]
        sources += [blank._alias(grad._origin()) for grad in _nests.tensors_in(args)]
        name = ctx._layer_class.__name__
        return _nests.rebuild(nest, DifferentiatedOnce.apply(name, lambda: results, *sources))

    return cast(F, run)
