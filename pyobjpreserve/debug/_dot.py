"""Drawing an object graph in Graphviz's language."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

from .. import _runtime
from .._handles import describe_pointer
from .._object import Object, counts
from ._names import attributes, edge_name

_MAX_TEXT = 200
_ESCAPES = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}


def to_dot(obj: Object) -> str:
    """Return Graphviz source for ``obj`` and every Object that it leads to, with their counts.

    Native edges are solid, weak ones dashed, and Python attributes dotted. Given a tensor, this is
    its autograd graph, with what each step has saved in blue. Objects drawn get their wrappers.
    """
    if not issubclass(type(obj), Object):
        raise TypeError(f"to_dot() needs a pyobjpreserve.Object, not {type(obj).__name__}")
    numbers = {id(obj): 0}
    found = [obj]
    lines = ["digraph objects {", "  node [shape=box];"]
    for number, node in enumerate(found):  # which grows
        lines.append(f"  n{number} [label={_quote(*_describe(node))}];")
        for name, style, target in _edges(node):
            if numbers.setdefault(id(target), len(found)) == len(found):
                found.append(target)
            lines.append(f"  n{number} -> n{numbers[id(target)]} [label={_quote(name)}{style}];")
    return "\n".join([*lines, "}", ""])


def _edges(node: Object) -> Iterator[tuple[str, str, Object]]:
    for label, index, weak, target in _runtime.edges(node):
        if target is not None:
            style = ", style=dashed" if weak else ""
            if label in ("saved", "saved_storage") and index >= 0:
                style += ", color=blue, fontcolor=blue"
            yield edge_name(type(node), label, index), style, target
    for name, value in attributes(node):
        if issubclass(type(value), Object):
            yield name, ", style=dotted", cast(Object, value)


def _describe(node: Any) -> Iterator[str]:
    native = getattr(type(node), "__native_name__", None)  # isinstance() would need NumPy
    if native == "pyobjpreserve.Node":
        yield node._node_name()  # not name(), which a layer's ctx.name may hide
    else:
        yield type(node).__name__
    if native == "pyobjpreserve.Storage":
        yield f"{node.nbytes} bytes"
    elif native == "pyobjpreserve.Tensor":
        with contextlib.suppress(RuntimeError):  # its __init__ has not run
            yield f"{node.dtype} {list(node.shape)}{'' if node.has_data else ', released'}"
            yield str(node.name)
    elif native == "pyobjpreserve.Handle":
        yield describe_pointer(node)
    strong, weak, _ = counts(node)
    yield f"strong {strong}, weak {weak}"


def _quote(*lines: str) -> str:
    return '"' + "\\n".join(map(_escape, lines)) + '"'


def _escape(text: str) -> str:
    if len(text) > _MAX_TEXT:
        text = text[:_MAX_TEXT] + "..."
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return "".join(_ESCAPES.get(c, c) for c in visible)
