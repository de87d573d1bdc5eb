"""The ``ctx`` of a PyLayer: what it saves and holds, and its settings."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..._notes import add_note
from .. import _nests
from .._convert import is_tensor
from .._graph import _modes
from .._graph._node import Node
from .._graph._packing import this_pass, unpack_saved
from .._native import call_layer
from . import _slots
from ._outputs import Marks

if TYPE_CHECKING:
    from .._storage import Storage
    from .._tensor import Tensor
    from ._pylayer import PyLayer


def _marked(values: Any, mark: str) -> tuple[Tensor, ...]:
    def refuse(value: Any) -> None:
        raise TypeError(f"only tensors can be marked {mark}, not {type(value).__name__}")

    return tuple(_nests.flatten(values, "what is marked", every_list=True, other=refuse)[1])


class PyLayerContext(Node):
    """Carries what ``forward`` leaves for ``backward``, and is the outputs' ``grad_fn``."""

    __module__ = "pyobjpreserve.tensor"

    _layer_class: ClassVar[type[PyLayer]]
    materialize_grads: bool = True
    """Whether an unused output's gradient is zeros, rather than None."""

    # These stay class attributes in the common case, so that a context needs no __dict__.
    _saved_nest: _nests.Nest | None = None
    _input_slots: list[_slots.Slot] | None = None
    _input_keywords: Sequence[str] = ()  # of the last inputs, if there are no slots
    _output_nest: _nests.Branch | None = None
    _output_marks: Marks | None = None
    _held_storages: dict[int, tuple[weakref.ref[Tensor], Storage]] | None = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save_for_backward(self, *tensors: Any) -> None:
        """Keep tensors, other values, and nested lists and tuples, replacing what was saved."""
        if not self._save_flat(tensors):
            self._save_nested(tensors)

    def _save_nested(self, value: Any) -> None:
        nest, leaves = _nests.flatten(value, "what is saved", every_list=True)
        self._save_flat(tuple(leaves))
        self._saved_nest, self._packed_saved = nest, None

    def saved_tensor(self) -> Any:
        """What ``save_for_backward`` was given. Tensors that were released are refilled."""
        packed = self._packed_saved
        tensors = self._restore_saved(True)  # second, since it is what notices a spent node
        if packed is not None:
            scratch = {} if this_pass.scratch is None else this_pass.scratch
            tensors = scratch.get(self) or scratch.setdefault(self, unpack_saved(self, packed))
        return tensors if self._saved_nest is None else _nests.rebuild(self._saved_nest, tensors)

    saved_tensors = property(saved_tensor)

    @property
    def container(self) -> Any:
        """What is saved. Assigning to it saves a tensor, or a list or tuple, as it is."""
        return self.saved_tensor()

    @container.setter
    def container(self, value: Any) -> None:
        self._save_nested(value)

    def release_saved(self, t: Tensor) -> None:
        """Drop this context's hold on a tensor's storage, so that it will not be refilled."""
        if is_tensor(t):
            self._unsave(t)
            (self._held_storages or {}).pop(t._serial, None)

    def hold(self, obj: Any) -> None:
        """Keep the storage of each tensor in nested tuples, lists and dict values."""
        if _modes.current().hooks:
            return
        held = vars(self).setdefault("_held_storages", {})
        for tensor in _nests.tensors_in(obj):
            if (storage := tensor._peek_storage()) is not None:
                held[tensor._serial] = weakref.ref(tensor), storage

    def restore_held(self) -> None:
        """Refill those of the held tensors that have been released."""
        for reference, storage in (self._held_storages or {}).copy().values():
            if (tensor := reference()) is not None:
                tensor._refill(storage)

    _pop_saved_impl = release_saved
    _hold_tensors = hold
    _restore_held_tensors = restore_held

    @property
    def needs_input_grad(self) -> tuple[Any, ...]:
        """For each tensor input whether it needs a gradient; a tuple of those for a list."""
        needs = [shape is not None for shape in self._edge_shapes]
        if self._input_slots is None:
            return tuple(needs)
        return tuple(
            needs[slot.first] if slot.places is None else tuple(needs[slot.first : slot.end])
            for slot in self._input_slots
        )

    @property
    def non_differentiable(self) -> tuple[Tensor, ...]:
        """The tensors marked non-differentiable, until ``forward`` returns."""
        return (self._output_marks or Marks()).non_differentiable

    @non_differentiable.setter
    def non_differentiable(self, tensors: Iterable[Tensor] | None) -> None:
        marked = () if tensors is None else _marked(tensors, "non-differentiable")
        self._output_marks = (self._output_marks or Marks())._replace(non_differentiable=marked)

    @property
    def not_inplace_tensors(self) -> tuple[Tensor, ...]:
        """The tensors marked not in place, until ``forward`` returns."""
        return (self._output_marks or Marks()).not_inplace

    @not_inplace_tensors.setter
    def not_inplace_tensors(self, tensors: Iterable[Tensor] | None) -> None:
        marked = () if tensors is None else _marked(tensors, "not in place")
        self._output_marks = (self._output_marks or Marks())._replace(not_inplace=marked)

    def mark_dirty(self, *inputs: Any) -> None:
        """Say that returning these inputs as changed in place is meant. Each gets the history."""
        marks = self._output_marks or Marks()
        self._output_marks = marks._replace(dirty=(*marks.dirty, *_marked(inputs, "dirty")))

    def mark_non_differentiable(self, *outputs: Any) -> None:
        """Make these outputs stopped tensors. ``backward`` still gets an argument for each."""
        self.non_differentiable = (*self.non_differentiable, *outputs)

    def mark_not_inplace(self, *inputs: Any) -> None:
        """Have these inputs, if returned, come out as new tensors on the same storage."""
        self.not_inplace_tensors = (*self.not_inplace_tensors, *inputs)

    def set_materialize_grads(self, value: bool) -> None:
        """With False, ``backward`` gets None instead of zeros for an unused output."""
        self.materialize_grads = bool(value)

    @property
    def grad_in_dtype_consistent(self) -> bool:
        """Whether each gradient is cast to its output's dtype before ``backward`` sees it."""
        return not self._keeps_grad_dtype

    @grad_in_dtype_consistent.setter
    def grad_in_dtype_consistent(self, value: bool) -> None:
        self._keeps_grad_dtype = not value

    def set_grad_in_dtype_consistent(self, value: bool) -> None:
        """With False, ``backward`` gets gradients in the dtype they arrive in."""
        self.grad_in_dtype_consistent = value

    def _run_layer(self, grads: list[Tensor | None]) -> list[Any]:
        layer = self._layer_class
        try:
            several = len(grads) > 1 or self._output_nest is not None
            arguments = _slots.backward_arguments(self, grads) if several else grads
            returned = call_layer(layer, False, layer.backward, self, tuple(arguments), None)
            plain = self._input_slots is None and self._accept_plain(returned)
            return plain or _slots.input_gradients(self, returned)
        except BaseException as error:
            add_note(error, f"raised in {layer.__name__}.backward")
            raise
        finally:
            if self._packed_saved is not None and this_pass.scratch:
                this_pass.scratch.pop(self, None)

    def _forget_saved(self) -> None:
        if self._packed_saved is not None or self._held_storages is not None:
            self._packed_saved = None
            vars(self).pop("_held_storages", None)
