"""What ``copy`` and ``pickle`` see of a tensor. Later versions must go on reading it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex

from .. import Field, WeakField
from ._graph import _hooks

if TYPE_CHECKING:
    from ._tensor import Tensor

_STATE_KEYS = {"stop_gradient", "grad", "attributes", "slots"}


def get_state(tensor: Tensor) -> Any:
    """As for any object, with the fields among the slots and without what belongs to a graph."""
    own: Any = object.__getstate__(tensor)
    attributes, slots = own if isinstance(own, tuple) else (own, None)
    attributes = {k: v for k, v in (attributes or {}).items() if k not in _hooks.PRIVATE}
    for cls in type(tensor).__mro__:
        for name, field in vars(cls).items():
            if isinstance(field, Field | WeakField) and getattr(type(tensor), name) is field:
                slots = (slots or {}) | {name: getattr(tensor, name)}
    return (attributes, slots) if slots else attributes


def reduce(tensor: Tensor, protocol: SupportsIndex) -> Any:
    cls: Any = type(tensor)
    if cls.__reduce__ is not reduce_plainly:
        return tensor.__reduce__()
    return reduce_plainly(tensor)


def reduce_plainly(tensor: Tensor) -> tuple[Any, ...]:
    if not tensor.is_leaf and tensor.requires_grad:
        raise RuntimeError(
            f"a copy of {tensor.name} would lose its history: copy its detach(), or use clone()"
        )
    cls: Any = type(tensor)
    data = tensor._alias(None, False, None)._export(False), tensor._layout
    state, new = tensor.__getstate__(), _new_arguments(tensor)
    if new or cls.__getstate__ is not get_state or cls.__setstate__ is not set_state:
        # The state is the subclass's own, so the rest goes beside it.
        return cls._restore, (*data, tensor.stop_gradient, tensor.grad, new), state
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    whole = {"stop_gradient": tensor.stop_gradient, "grad": tensor.grad}
    return cls._restore, data, whole | {"attributes": attributes, "slots": slots}


def _new_arguments(tensor: Any) -> Any:
    if hasattr(type(tensor), "__getnewargs_ex__"):
        return tensor.__getnewargs_ex__()
    return (tensor.__getnewargs__(), {}) if hasattr(type(tensor), "__getnewargs__") else None


def set_state(tensor: Tensor, state: Any) -> None:
    if isinstance(state, dict) and state.keys() == _STATE_KEYS:
        set_state(tensor, (state["attributes"], state["slots"]))
        tensor.stop_gradient, tensor.grad = state["stop_gradient"], state["grad"]
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    vars(tensor).update(attributes or {})
    for name, value in (slots or {}).items():
        setattr(tensor, name, value)
