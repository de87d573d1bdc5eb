"""Backward passes. Each runs on the calling thread, with no recursion and no lock.

The native sweep orders the nodes and runs those that are plain ops. It hands the rest to the loop
here: layers, leaves, and nodes with hooks, packed tensors or anything else on them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._notes import add_note
from . import _native, _warning
from ._convert import as_constant, is_tensor
from ._graph import _anomaly, _hooks, _modes
from ._graph._packing import RECORDED, REPLICATED, this_pass, unpack_saved
from ._native import Sweep, TensorBase, adopt
from ._ops import _rules as rules

if TYPE_CHECKING:
    from ._graph._node import Node
    from ._layout import Layout
    from ._tensor import Tensor

# For grad(): the gradient at each wanted origin, keyed by the id of its owner and its index.
type Captured = dict[tuple[int, int], Tensor | None]

_FLOAT32 = np.dtype("float32")


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Any = None,
    retain_graph: bool = False,
    *,
    all_or_nothing: bool = True,
) -> None:
    """Add the gradients of ``tensors`` to ``.grad`` of the leaves they were computed from.

    A missing gradient is ones. If anything raises, no ``.grad`` changes. With
    ``all_or_nothing=False`` each is updated as soon as it can be, which takes less memory.
    """
    outputs = _tensor_list(tensors, "tensors")
    run_backward(outputs, _gradient_list(grad_tensors, outputs), retain_graph, all_or_nothing)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    no_grad_vars: Tensor | Iterable[Tensor] | None = None,
    *,
    only_inputs: bool = True,
) -> list[Any]:
    """Return the gradient of ``outputs`` for each of ``inputs``, and change no ``.grad``.

    With ``create_graph`` the results can be differentiated in turn, and the graph is kept unless
    ``retain_graph`` says otherwise. No gradient passes through ``no_grad_vars``.
    """
    if not only_inputs:
        raise ValueError("only_inputs must be True, as in Paddle: use backward() to fill in .grad")
    roots, targets = _tensor_list(outputs, "outputs"), _tensor_list(inputs, "inputs")
    seeds = _gradient_list(grad_outputs, roots)
    barred = () if no_grad_vars is None else _tensor_list(no_grad_vars, "no_grad_vars")
    wanted = tuple(tensor._origin() for tensor in targets)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    blocked = tuple(tensor._origin() for tensor in barred)
    checking = bool(_modes.current().anomaly)
    sweep = Sweep(roots, wanted, blocked, retain, bool(create_graph), checking)
    for i, origin in enumerate(wanted):  # before the graph is spent
        if not allow_unused and not sweep.reaches(origin):
            sweep.close()
            raise _unused(i, targets[i])

    keys = [(id(origin[0]), origin[1]) if origin else (0, 0) for origin in wanted]
    captured: Captured = dict.fromkeys(keys)
    _native.call_with_grad(
        bool(create_graph), _run, sweep, roots, seeds, retain, checking, captured
    )
    for i, key in enumerate(keys):
        if captured[key] is None and not allow_unused:
            raise _unused(i, targets[i])
    return [captured[key] for key in keys]


def _unused(index: int, tensor: Tensor) -> ValueError:
    why = "has stop_gradient=True" if tensor.stop_gradient else "gets no gradient from the outputs"
    return ValueError(f"input {index} ({tensor.name}) {why}: pass allow_unused=True to get None")


def _tensor_list(value: Any, what: str) -> tuple[Tensor, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not is_tensor(value) else (value,)
    for item in items:
        if not is_tensor(item):
            raise TypeError(f"{what} must be a Tensor or a list of them, not {type(item).__name__}")
    return items


def _gradient_list(given: Any, outputs: tuple[Tensor, ...]) -> Sequence[Any]:
    if given is None:
        return [None] * len(outputs)
    grads = given if isinstance(given, (list, tuple)) else [given]
    if len(grads) != len(outputs):
        raise ValueError(f"got {len(grads)} gradient(s) for {len(outputs)} output(s)")
    return grads


def _seed(output: Tensor, given: Any) -> Any:
    seed = given
    if not isinstance(given, TensorBase):
        dtype = output.dtype if output.dtype.kind == "f" else _FLOAT32
        if given is None:
            ones = np.empty(output.shape, dtype)
            ones.fill(1)
            return ones
        seed = as_constant(given, dtype)
    if seed.shape != output.shape:
        raise ValueError(
            f"the gradient of {output.name} must have its shape {output.shape}, not {seed.shape}"
        )
    return seed


def run_backward(
    outputs: tuple[Tensor, ...], seeds: Sequence[Any], retain_graph: bool, all_or_nothing: bool
) -> None:
    checking = bool(_modes.current().anomaly)
    sweep = Sweep(outputs, None, (), retain_graph, False, checking, not all_or_nothing)
    for output in outputs:
        if output.requires_grad:
            break
    else:
        _warning.warn(
            "backward() has no graph to run, so no .grad changes: set stop_gradient=False on the "
            "parameters, and compute the result outside no_grad()"
        )
    _native.call_with_grad(
        False, _run, sweep, outputs, seeds, retain_graph, checking, None, all_or_nothing
    )


def _run(
    sweep: Sweep,
    outputs: tuple[Tensor, ...],
    seeds: Sequence[Any],
    retain: bool,
    checking: bool,
    captured: Captured | None,
    all_or_nothing: bool = True,
) -> None:
    outer = this_pass.scratch
    results: list[tuple[Tensor, Tensor]] = []
    notes: dict[Any, Any] = {}
    try:
        this_pass.scratch = notes
        if captured is not None and _native.is_grad_enabled():
            notes[RECORDED] = True
        for i, output in enumerate(outputs):
            sweep.seed(i, _seed(output, seeds[i]))
        for vertex, runs in sweep:
            grads = _arrive(sweep, vertex, runs, captured, results)
            if runs:
                _run_node(sweep, vertex, grads, retain, checking)  # type: ignore[arg-type]
            del vertex, grads
            if not all_or_nothing:
                _accumulate_all(results, notes)
    finally:
        this_pass.scratch = outer  # before any call, at which a Ctrl-C could come
        sweep.close()
    _accumulate_all(results, notes)


def _accumulate_all(results: list[tuple[Tensor, Tensor]], notes: dict[Any, Any]) -> None:
    """Empties the list as it goes, so that each gradient is freed once it has been added."""
    if notes and REPLICATED in notes:
        notes[REPLICATED].check_unshared([tensor for tensor, _ in results])
    replay = _modes.current().replay
    results.reverse()
    while results:
        tensor, grad = results.pop()
        # The first run of a recomputed function has added to the tensors from outside it.
        if replay is None or _native.made_since(tensor, replay.began):
            _accumulate(tensor, grad)


def _arrive(
    sweep: Sweep,
    vertex: Any,
    runs: bool,
    captured: Captured | None,
    results: list[tuple[Tensor, Tensor]],
) -> list[Tensor | None]:
    """Take a vertex's complete gradients, run its hooks, and note who is to get them."""
    is_leaf = isinstance(vertex, TensorBase)
    hooked = vertex._grad_hooks is not None
    # User code may write to a gradient or keep it, so it gets one that nothing else shares.
    grads = sweep.take(not runs or hooked or vertex._node_op is None)
    if not (is_leaf or hooked or captured or vertex._grad_retainers):
        return grads
    if hooked and runs:  # a hook may differentiate its own node
        sweep.hold(False)
    for index, grad in enumerate(grads):
        if grad is None:
            continue
        if hooked:
            grad = grads[index] = _hooks.run_hooks(vertex, index, grad)
        if captured is not None:
            if (id(vertex), index) in captured:
                captured[id(vertex), index] = grad.clone() if runs else grad
        elif not is_leaf:
            results += [(tensor, grad.clone()) for tensor in _hooks.retainers(vertex, index)]
        elif vertex.requires_grad:
            results.append((vertex, grad))
    if hooked and runs:
        sweep.hold(True)
    return grads


def _run_node(sweep: Sweep, node: Node, grads: list[Any], retain: bool, checking: bool) -> None:
    stack = node._forward_stack
    if checking or stack is not None:
        given = _anomaly.worst(grads)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            results = _modes.call_with({"inside_node": True}, _compute, sweep, node, grads)
        _anomaly.check(node._node_name(), "backward", given, results, stack)
    else:
        results = _compute(sweep, node, grads)
    grads.clear()
    sweep.give(results)
    if not retain:
        node._forget_saved()


def _compute(sweep: Sweep, node: Node, grads: list[Any]) -> list[Any]:
    if grads[0] is None and all(grad is None for grad in grads):
        return []
    try:
        if node._node_op is None:
            return node._run_layer(grads)
        packed = node._packed_saved
        return sweep.run(grads[0], None if packed is None else unpack_saved(node, packed))
    except BaseException as error:
        layer = getattr(node, "_layer_class", None)
        place = f"{layer.__name__}.backward" if layer else f"the backward of {node._node_name()}"
        add_note(error, f"raised in {place}")
        raise


def _accumulate(tensor: Tensor, grad: Tensor) -> None:
    """Lock-free: a thread that loses the race to another computes its sum again."""
    plain = tensor._layout is None
    while True:
        old = tensor.grad
        if old is not None and _native.add_to_grad(old, grad._array() if plain else None):
            return
        new = grad
        if old is not None:
            new = _conform(old + grad, tensor.shape, tensor.dtype, tensor._layout, True)
        if _native.replace_grad(tensor, old, new, plain):
            return


def note_replicated(layout: Layout) -> None:
    """The pass on this thread gives a plain tensor a gradient that other ranks get too."""
    if this_pass.scratch is not None:
        this_pass.scratch[REPLICATED] = layout


def _conform(
    grad: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any] | None,
    layout: Layout | None,
    as_tensor: bool,
) -> Any:
    """Make a gradient, an array or a tensor, fit the output or leaf that receives it."""
    if grad.shape != shape:
        grad = rules.unbroadcast(grad, shape)
    if grad.dtype.kind == "c":
        raise TypeError(f"a gradient must be real, not {grad.dtype}")
    if dtype is None or dtype.kind != "f":
        dtype = grad.dtype if grad.dtype.kind == "f" else _FLOAT32
    if grad.dtype != dtype:
        grad = rules.CAST(grad, dtype)
    if not is_tensor(grad):
        if not as_tensor:
            return grad
        grad = adopt(grad)
    if layout is not None:
        return layout.arrange_gradient(grad)
    if grad._layout is not None:
        note_replicated(grad._layout)
        grad = grad._layout.gather(grad)
    return grad if as_tensor else grad._array()


_native.install("conform", _conform)
