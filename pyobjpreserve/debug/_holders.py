"""Explaining what keeps an object alive."""

import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from .. import _runtime
from .._object import Object
from ._census import Record
from ._heap import Heap
from ._names import edge_name, object_name, reference_name
from ._sites import PACKAGE_FOLDER, describe_site
from ._uses import what_holds_off_free

_MAX_PATHS = 5
_MAX_STEPS = 24
_UNSEEN = "something unseen (another thread's variable, an extension, or uncollected garbage)"


def why_alive(obj: Object) -> str:
    """Say what holds ``obj``: for each direct holder, a shortest path to it, with field names.

    A path starts at a module, at a variable of the calling thread, or at an object that C code
    holds. References that C code holds to ``obj`` itself are counted. This may walk the whole heap.
    For a handle it also names the views, borrows and calls that hold off its ``free``.
    """
    if not issubclass(type(obj), Object):
        raise TypeError(f"why_alive() needs a pyobjpreserve.Object, not {type(obj).__name__}")
    return "\n".join([explain(Heap(), _runtime.address_of(obj)), *what_holds_off_free(obj)])


def explain(heap: Heap, address: int) -> str:
    """Do the work of ``why_alive`` on a heap that has not been walked."""
    record, target = heap.records[address], heap.node(address)
    reasons = [_references(count)] if (count := heap.held_by_c(record)) else []
    holder_count = heap.count_holders(address)
    roots: dict[int, tuple[Any, str]] = {}
    for root, origin in itertools.chain(_python_roots(), _native_roots(heap, target)):
        if root is target:
            reasons.append(origin)
        elif id(root) not in roots:
            roots[id(root)] = root, origin

    holders = itertools.chain(
        heap.walk((root for root, _ in roots.values()), target),
        heap.walk([target], target),
        # What remains has a holder that we cannot see. Start at the top of each native structure.
        heap.walk((heap.node(a) for a in heap.records if not heap.edges_in[a]), target),
        heap.walk(map(heap.node, heap.records), target),
    )
    shown = list(itertools.islice(holders, min(holder_count, _MAX_PATHS)))
    cycles = []
    for holder in shown:
        path = [*heap.path_to(holder), target]
        if path[0] is target:
            cycles.append(_describe_path(heap, path, "a cycle"))
        else:
            reasons.append(_describe_path(heap, path, roots.get(id(path[0]), (0, _UNSEEN))[1]))
    reasons = (reasons or [_UNSEEN]) + cycles  # a cycle alone keeps nothing alive for long
    if holder_count > len(shown) == _MAX_PATHS:
        reasons.append(f"{holder_count - _MAX_PATHS} more holders")
    site = describe_site(record.site)
    title = f"{record.name}{f', made in {site},' if site else ''} is held by:"
    return "\n".join([title, *(f"- {reason}" for reason in reasons)])


def _references(count: int) -> str:
    return f"{count} reference{'s' * (count != 1)} from C code"


def _python_roots() -> Iterator[tuple[Any, str]]:
    # The latest first: of two modules with the same value, that is likelier to be the user's.
    for name, module in reversed(sys.modules.copy().items()):
        if issubclass(type(module), types.ModuleType):
            # Not vars(): that would load a lazy module.
            yield object.__getattribute__(module, "__dict__"), f"module {name}"
    # Only this thread's frames: the variables of a running frame are not safe to read.
    frame: types.FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE_FOLDER):
            yield frame.f_globals, f"the globals of {code.co_filename}"
            if code.co_flags & inspect.CO_OPTIMIZED:
                for name, value in frame.f_locals.items():
                    if not str(name).startswith("@py_"):  # a part of an assert that pytest rewrote
                        yield value, f"variable {name} of {code.co_qualname}()"
        frame = frame.f_back


def _native_roots(heap: Heap, target: object) -> Iterator[tuple[Any, str]]:
    for address, record in heap.records.items():
        if (count := heap.held_by_c(record)) and heap.node(address) is not target:
            yield heap.node(address), _references(count)


def _describe_path(heap: Heap, path: list[Any], origin: str) -> str:
    is_namespace = origin.startswith(("module ", "the globals "))
    first = origin if is_namespace else f"{origin} -> {_node_name(path[0])}"
    pairs = list(itertools.pairwise(path))
    if len(pairs) <= _MAX_STEPS:
        steps = _describe_steps(heap, pairs, is_namespace)
    else:
        steps = [
            *_describe_steps(heap, pairs[: _MAX_STEPS // 2], is_namespace),
            f"... {len(pairs) - _MAX_STEPS} more steps",
            *_describe_steps(heap, pairs[-_MAX_STEPS // 2 :], False),
        ]
    return "\n    ".join([first, *steps])


def _describe_steps(heap: Heap, pairs: list[tuple[Any, Any]], in_namespace: bool) -> list[str]:
    steps = []
    for holder, held in pairs:
        name = _step_name(heap, holder, held)
        if in_namespace:
            keys = (k for k, v in holder.copy().items() if v is held)
            name = next((f".{key}" for key in keys if type(key) is str), name)
        in_namespace = name == ".__dict__" and type(held) is dict
        if not in_namespace:
            steps.append(f"{name} -> {_node_name(held)}".lstrip())
    return steps


def _step_name(heap: Heap, holder: object, held: object) -> str:
    source, target = heap.record(holder), heap.record(held)
    if source and target:
        for label, index, weak, address in source.edges:
            if address == target.address and not weak:
                name = edge_name(source.cls, label, index)
                return f"{'' if name.startswith(('[', '{')) else '.'}{name} (native)"
    return reference_name(holder, lambda value: value is held)


def _node_name(node: object) -> str:
    return node.name if type(node) is Record else object_name(node)
