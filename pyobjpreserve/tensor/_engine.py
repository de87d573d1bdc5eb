"""Backward passes. Each runs on the calling thread, with no recursion and no lock.

The native sweep orders the nodes, runs them and collects the leaves' gradients. It hands to the
loop here only a vertex with extras, such as hooks or packed tensors, or one that ``grad()`` wants.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._notes import add_note
from . import _native, _warning
from ._convert import as_constant, is_tensor
from ._graph import _anomaly, _helpers, _hooks, _modes
from ._graph._packing import EMPLOYERS, RECORDED, REPLICATED, this_pass, unpack_saved
from ._native import Sweep, TensorBase, adopt, begin_sweep
from ._ops import _rules as rules

if TYPE_CHECKING:
    from ._graph._node import Node
    from ._layout import Layout
    from ._tensor import Tensor

# For grad(): the gradient at each wanted origin, keyed by the id of its owner and its index.
type Captured = dict[tuple[int, int], Tensor | None]

type Results = list[tuple[Tensor, Tensor]]  # who is to get each gradient

_FLOAT32 = np.dtype("float32")

# All that _arrive and _run_node attend to. A vertex on which these are None does not come to them.
_native.install("leaf_extras", operator.attrgetter("_grad_hooks"))
_native.install(
    "layer_extras",
    operator.attrgetter(
        "_grad_hooks", "_grad_retainers", "_packed_saved", "_forward_stack", "_held_storages"
    ),
)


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
    state = _modes.current()
    checking = state.anomaly != ()
    sweep = begin_sweep(roots, wanted, blocked, retain, bool(create_graph), checking, False, None)
    for i, origin in enumerate(wanted):  # before the graph is spent
        if not allow_unused and not sweep.reaches(origin):
            sweep.close()
            raise _unused(i, targets[i])

    keys = [(id(origin[0]), origin[1]) if origin else (0, 0) for origin in wanted]
    captured: Captured = dict.fromkeys(keys)
    _native.call_with_grad(
        bool(create_graph), _run, sweep, roots, seeds, retain, state, captured, []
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
    if isinstance(given, TensorBase):
        if output._has_shape_of(seed):
            return seed
    else:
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
    state = _modes.current()
    results: Results = []
    retain, checking = bool(retain_graph), state.anomaly != ()
    sweep = begin_sweep(outputs, None, (), retain, False, checking, not all_or_nothing, results)
    for output in outputs:
        if output.requires_grad:
            break
    else:
        _warning.warn(
            "backward() has no graph to run, so no .grad changes: set stop_gradient=False on the "
            "parameters, and compute the result outside no_grad()"
        )
    _native.call_with_grad(
        False, _run, sweep, outputs, seeds, retain, state, None, results, all_or_nothing
    )


def _run(
    sweep: Sweep,
    outputs: tuple[Tensor, ...],
    seeds: Sequence[Any],
    retain: bool,
    state: _modes.State,
    captured: Captured | None,
    results: Results,
    all_or_nothing: bool = True,
) -> None:
    outer = this_pass.scratch
    notes: dict[Any, Any] = {}
    try:
        this_pass.scratch = notes
        if captured is not None and _native.is_grad_enabled():
            notes[RECORDED] = True
        if _helpers.active and state.replay is None:
            notes[EMPLOYERS] = _helpers.employers()
        for i, output in enumerate(outputs):
            sweep.seed(_seed(output, seeds[i]))
        for vertex, runs in sweep:
            grads = _arrive(sweep, vertex, runs, captured, results)
            if runs:
                _run_node(sweep, vertex, grads, retain, state.anomaly != ())  # type: ignore[arg-type]
            del vertex, grads
            if not all_or_nothing:
                _accumulate_all(results, notes, state.replay)
    finally:
        this_pass.scratch = outer  # before any call, at which a Ctrl-C could come
        sweep.close()
    _accumulate_all(results, notes, state.replay)


def _accumulate_all(results: Results, notes: dict[Any, Any], replay: _modes.Replay | None) -> None:
    """Empties the list as it goes, so that each gradient is freed once it has been added."""
    if notes:
        if REPLICATED in notes:
            notes[REPLICATED].check_unshared([tensor for tensor, _ in results])
        if runs := notes.get(EMPLOYERS):
            _helpers.before_change(runs, [tensor for tensor, _ in results], "backward()")
    results.reverse()
    while results:
        tensor, grad = results.pop()
        # The first run of a recomputed function has added to the tensors from outside it.
        if replay is not None and not _native.made_since(tensor, replay.began):
            continue
        # Lock-free: a thread that loses the race to another computes its sum again.
        while (old := _native.add_to_grad(tensor, grad)) is not None:
            new = _conform(old + grad, tensor.shape, tensor.dtype, tensor._layout, True)
            if _native.replace_grad(tensor, old, new):
                break


def _arrive(
    sweep: Sweep,
    vertex: Any,
    runs: bool,
    captured: Captured | None,
    results: Results,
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
    if node._node_op is None:
        return node._run_layer(grads)
    try:
        packed = node._packed_saved
        return sweep.run(grads[0], None if packed is None else unpack_saved(node, packed))
    except BaseException as error:
        add_note(error, f"raised in the backward of {node._node_name()}")
        raise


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
