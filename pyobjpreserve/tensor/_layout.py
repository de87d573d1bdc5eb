"""The one hook through which distributed tensors reach ops, layers and the engine.

A distributed tensor is a tensor whose storage holds this rank's shard, and which carries a layout.
Autograd sits above it: nodes are recorded, and rules run, on whole distributed tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from . import _native

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._tensor import Tensor


class Layout(Protocol):
    """How a tensor is spread over ranks. It is immutable, and refers to no tensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""

    @property
    def mesh(self) -> Any: ...

    @property
    def placements(self) -> tuple[Any, ...]: ...

    def compute(self, op: _native.Op, args: tuple[Any, ...]) -> Tensor:
        """Give the op's result from its arguments' shards. Nothing is being recorded."""

    def arrange(self, tensor: Tensor) -> Tensor:
        """Give a plain or distributed tensor of the same shape this layout, differentiably."""

    def arrange_gradient(self, grad: Tensor) -> Tensor:
        """Like ``arrange``, for the gradient of a tensor with this layout."""

    def replicate(self, tensor: Tensor) -> Tensor:
        """Make an input of any shape distributed on this mesh, if it is not; differentiably."""

    def gather(self, tensor: Tensor) -> Tensor:
        """The whole of a tensor with this layout, as a plain one, differentiably."""

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's shard, as a plain tensor."""

    def check_unshared(self, receivers: list[Tensor]) -> None:
        """Raise if another rank adds the same gradient to one of these very tensors."""

    def agree(self, draws: NDArray[Any]) -> NDArray[Any]:
        """The same random draws on every rank of the mesh: the first rank's."""


def whole(tensor: Tensor) -> Tensor:
    """The tensor itself, or if it is distributed a plain one of all its elements."""
    layout = tensor._layout
    return tensor if layout is None else _native.call_with_grad(False, layout.gather, tensor)


def values_of(tensor: Tensor) -> NDArray[Any]:
    """All the elements, in an array that must not reach a user."""
    return whole(tensor)._array()


def _dispatch(op: _native.Op, args: tuple[Any, ...]) -> Tensor:
    layout = next(a._layout for a in args if isinstance(a, _native.TensorBase) and a._layout)
    return _native.call_with_grad(False, layout.compute, op, args)


_native.install("dispatch", _dispatch)
