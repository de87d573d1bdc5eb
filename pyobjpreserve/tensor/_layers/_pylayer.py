"""Layers with a hand-written backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from ..._notes import add_note
from .. import _native, _nests
from .._convert import is_tensor
from .._graph import _anomaly, _modes
from .._graph._packing import pack_saved
from .._native import call_layer, call_with_grad
from . import _outputs, _slots
from ._context import PyLayerContext

if TYPE_CHECKING:
    from .._tensor import Tensor


class PyLayer:
    """Subclass this with static methods ``forward(ctx, ...)`` and ``backward(ctx, *grads)``.

    Call the layer with ``apply``. Both methods get the same
    [context][pyobjpreserve.tensor.PyLayerContext], which carries what ``backward`` needs.

    >>> import pyobjpreserve.tensor as pt
    >>> class Square(pt.PyLayer):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x * x
    ...     @staticmethod
    ...     def backward(ctx, dy):
    ...         (x,) = ctx.saved_tensor()
    ...         return 2 * x * dy
    >>> x = pt.to_tensor([1.0, 3.0], stop_gradient=False)
    >>> Square.apply(x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 6.0]
    """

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
        values = _slots.in_signature_order(ctx, args, kwargs) if kwargs else args
        recording = ctx._link_inputs(values, _nests.CONTAINERS)
        if recording is None:
            return _apply_in_full(ctx, args, kwargs)
        try:
            returned = call_layer(cls, True, cls.forward, ctx, args, kwargs or None)
        except BaseException as error:
            _name_layer(error, cls)
            _abandon(ctx, [value for value in values if is_tensor(value)])
            raise
        if ctx._output_marks is None and ctx._commit_plain(returned):
            return returned
        return _finish(ctx, [value for value in values if is_tensor(value)], returned, recording)


def _give_context_class(layer: type[PyLayer]) -> None:
    namespace = {"_layer_class": layer, "__module__": layer.__module__}
    layer._backward_function = type(f"{layer.__name__}Backward", (PyLayerContext,), namespace)


_give_context_class(PyLayer)


def _name_layer(error: BaseException, layer: type[PyLayer]) -> None:
    add_note(error, f"raised in {layer.__name__}.forward")


def _abandon(ctx: PyLayerContext, inputs: Sequence[Any]) -> None:
    if not ctx._output_forms:
        _outputs.commit(ctx, (), inputs)


def _apply_in_full(ctx: PyLayerContext, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a call with containers or distributed tensors, or one that is being watched."""
    layer, state = ctx._layer_class, _modes.current()
    slots, inputs = _slots.find_inputs(ctx, args, kwargs)
    layout = next((t._layout for t in inputs if t._layout is not None), None)
    if layout is not None:
        args, kwargs, inputs = _slots.replicate_inputs(layout, slots, args, kwargs)
    ctx._input_slots = slots
    recording = bool(ctx._link_inputs(tuple(inputs), None))
    given = _anomaly.worst(inputs) if state.anomaly else 0

    forward = functools.partial(call_layer, layer, True, layer.forward, ctx, args, kwargs)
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
        return _outputs.attach(ctx, inputs, returned, recording)
    except BaseException:
        _abandon(ctx, inputs)
        raise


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
        nest, results = _nests.flatten(returned, "gradients")
        if not results:
            return returned
        blank = _native.adopt(np.zeros(()))
        sources = [blank._alias(origin) for origin in ctx._edge_origins if origin is not None]
        sources += [blank._alias(grad._origin()) for grad in _nests.tensors_in(args)]
        name = ctx._layer_class.__name__
        return _nests.rebuild(nest, DifferentiatedOnce.apply(name, lambda: results, *sources))

    return cast(F, run)
