"""A layer's calling convention: which arguments are inputs, and what backward takes and gives."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _native, _nests, _warning
from .._convert import is_tensor

if TYPE_CHECKING:
    from .._layout import Layout
    from .._tensor import Tensor
    from ._context import PyLayerContext

_MAY_HOLD_INPUTS: _nests.Kinds = _native.constant((_native.TensorBase, *_nests.CONTAINERS))


class Slot(NamedTuple):
    """One argument that ``backward`` returns a value for: the inputs from first up to end."""

    key: int | str  # its position or keyword in the call
    first: int
    end: int
    places: tuple[int, ...] | None  # for a list, where its tensors are in it
    length: int


def _parameter_names(context: type[PyLayerContext]) -> list[str]:
    """Those of ``forward`` after ctx, without ``**kwargs``; a star marks ``*args``."""
    forward = context._layer_class.forward
    known: tuple[Any, list[str]] | None = vars(context).get("_known_parameters")
    if known is None or known[0] != forward:
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [
            "*" * (p.kind is p.VAR_POSITIONAL) + p.name
            for p in parameters
            if p.kind != p.VAR_KEYWORD
        ]
        known = forward, names if names[:1] and names[0][0] == "*" else names[1:]
        type.__setattr__(context, "_known_parameters", known)
    return known[1]


def _ordered_keywords(ctx: PyLayerContext, kwargs: dict[str, Any]) -> list[str]:
    """In the order of ``forward``'s signature, and then in that of the call."""
    named = [name for name in _parameter_names(type(ctx)) if name in kwargs]
    return named if len(named) == len(kwargs) else named + [k for k in kwargs if k not in named]


def in_signature_order(
    ctx: PyLayerContext, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments, as if those by keyword that could be inputs had been positional."""
    found = {key: value for key, value in kwargs.items() if isinstance(value, _MAY_HOLD_INPUTS)}
    if not found:
        return args
    keywords = ctx._input_keywords = _ordered_keywords(ctx, found) if len(found) > 1 else [*found]
    return (*args, *map(found.get, keywords))


def find_inputs(
    ctx: PyLayerContext, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Slot], list[Tensor]]:
    arguments: list[tuple[int | str, Any]] = list(enumerate(args))
    if kwargs:
        arguments += [(key, kwargs[key]) for key in _ordered_keywords(ctx, kwargs)]
    slots: list[Slot] = []
    inputs: list[Tensor] = []
    for key, value in arguments:
        first = len(inputs)
        if is_tensor(value):
            inputs.append(value)
            slots.append(Slot(key, first, first + 1, None, 1))
        elif isinstance(value, _nests.SEQUENCES):
            places = tuple(i for i, item in enumerate(value) if is_tensor(item))
            inputs += [value[i] for i in places]
            if places:
                slots.append(Slot(key, first, len(inputs), places, len(value)))
            _warn_if_hidden(ctx, key, [item for item in value if not is_tensor(item)])
        elif isinstance(value, _nests.CONTAINERS):
            _warn_if_hidden(ctx, key, value)
    return slots, inputs


def _warn_if_hidden(ctx: PyLayerContext, key: int | str, nested: Any) -> None:
    if _native.is_grad_enabled() and any(t.requires_grad for t in _nests.tensors_in(nested)):
        _warning.warn(
            f"{ctx._layer_class.__name__} will give no gradient to a tensor that is in a dict or "
            f"nested in its argument {_argument_name(ctx, key)}: pass it directly or in a list"
        )


def _argument_name(ctx: PyLayerContext, key: int | str) -> str:
    if isinstance(key, str):
        return repr(key)
    names = _parameter_names(type(ctx))[: key + 1]
    is_named = len(names) > key and not any(name.startswith("*") for name in names)
    return repr(names[key]) if is_named else f"at position {key}"


def replicate_inputs(
    layout: Layout, slots: list[Slot], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[Tensor]]:
    """The same call with every input on the layout's mesh."""
    values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    inputs: list[Tensor] = []
    for slot in slots:
        given = values[slot.key]
        items: list[Any] = [given] if slot.places is None else list(given)
        for place in slot.places or (0,):
            items[place] = layout.replicate(items[place])
            inputs.append(items[place])
        spot = _nests.Place()
        nest = spot if slot.places is None else _nests.Branch(type(given), [spot] * len(items))
        values[slot.key] = _nests.rebuild(nest, items)
    return tuple(values[i] for i in range(len(args))), {k: values[k] for k in kwargs}, inputs


def backward_arguments(ctx: PyLayerContext, grads: list[Any]) -> list[Any]:
    if len(grads) > 1 and ctx.materialize_grads:  # with no gradient at all, it is not called
        for i, (shape, dtype, layout) in enumerate(ctx._output_forms):
            if grads[i] is None:
                zeros = _native.adopt(np.zeros(shape, dtype if dtype.kind == "f" else np.float32))
                grads[i] = zeros if layout is None else layout.arrange_gradient(zeros)
    return grads if ctx._output_nest is None else _nests.rebuild(ctx._output_nest, grads)


def input_gradients(ctx: PyLayerContext, returned: Any) -> list[Any]:
    """Check what ``backward`` returned, and give one gradient or None for each input."""
    shapes = ctx._edge_shapes
    slots = ctx._input_slots
    values = list(returned) if isinstance(returned, (list, tuple)) else [returned]
    if slots is not None and len(slots) == 1 and slots[0].places is not None:
        wrapped = len(values) == 1 and (values[0] is None or isinstance(values[0], (list, tuple)))
        values = values if wrapped else [values]
    count = len(shapes if slots is None else slots)
    if len(values) != count:
        rest = len(values) if slots is None else sum(s.end - s.first for s in slots[: len(values)])
        if len(values) > count or any(shape is not None for shape in shapes[rest:]):
            raise ValueError(
                f"{ctx._layer_class.__name__}.backward returned {len(values)} value(s) for "
                f"{count} tensor input(s): return one for each, or None for no gradient"
            )
    if slots is not None:
        values = [grad for pair in zip(slots, values, strict=False) for grad in _spread(ctx, *pair)]
    for i, grad in enumerate(values):
        if shapes[i] is None:
            if grad is not None and ctx._edge_staleness[i]:
                _warning.warn(
                    f"{ctx._layer_class.__name__}.backward gave a gradient for a stopped input "
                    "that an earlier write had filled with tracked values, and it goes nowhere: "
                    "pass that write's result instead, or have the layer that made it call "
                    "ctx.mark_dirty()"
                )
            values[i] = None
        elif not ctx._gradient_fits(i, grad):
            found = f"shape {grad.shape}" if is_tensor(grad) else f"a {type(grad).__name__}"
            raise _wrong(ctx, i, f"{found}, but it needs a Tensor of shape {shapes[i]}, or None")
    return values


def _spread(ctx: PyLayerContext, slot: Slot, value: Any) -> list[Any]:
    if slot.places is None:
        return [value]
    count = len(slot.places)
    if isinstance(value, (list, tuple)) and len(value) in (count, slot.length):
        return list(value) if len(value) == count else [value[i] for i in slot.places]
    if value is None or all(shape is None for shape in ctx._edge_shapes[slot.first : slot.end]):
        return [None] * count
    found = f"{len(value)}" if isinstance(value, (list, tuple)) else f"a {type(value).__name__}"
    raise _wrong(ctx, slot.first, f"{found}, but it needs a list of {count} gradient(s)", False)


def _wrong(ctx: PyLayerContext, index: int, problem: str, as_item: bool = True) -> ValueError:
    name = f"input {index}"
    from_end = len(ctx._edge_shapes) - index
    if ctx._input_slots is None and from_end <= len(ctx._input_keywords):
        name += f" (argument {ctx._input_keywords[-from_end]!r})"
    for number, slot in enumerate(ctx._input_slots or ()):
        if slot.first <= index < slot.end:
            name = f"input {number} (argument {_argument_name(ctx, slot.key)})"
            if slot.places and as_item:
                name = f"item {slot.places[index - slot.first]} of {name}"
    return ValueError(f"for {name}, {ctx._layer_class.__name__}.backward returned {problem}")
