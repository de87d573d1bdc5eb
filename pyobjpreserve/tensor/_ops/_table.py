"""What an entry in the table of ops is, and what follows from one.

The entries themselves are in ``_rules.py``. Importing it fills the dictionaries here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._native import Op
from . import _plans, _signatures

type Function = Callable[..., Any]

_SPECIAL_SOURCES = {"out": -1, "position": -2, "spare": -3}


class Sharding(NamedTuple):
    """How an op runs on the shards of distributed tensors."""

    plan: _plans.Planner | None  # None: on whole tensors
    view: bool  # the result may lie in the first operand's storage
    linear: bool  # a pending sum passes through
    merge: np.ufunc | None  # joins the shards' reductions, which otherwise add up
    average: bool  # that sum is divided by the number of elements


SHARDING: dict[Op, Sharding] = {}
BY_UFUNC: dict[np.ufunc, Callable[..., Any]] = {}
FUNCTIONS: dict[str, Function] = {}  # those of the package
METHODS: dict[str, Function] = {}  # those of Tensor


def define(
    name: str,
    arguments: str,
    forward: Function,
    doc: str | None = None,
    *,
    ufunc: np.ufunc | None = None,
    plan: _plans.Planner | None = None,
    view: bool = False,
    linear: bool = False,
    merge: np.ufunc | None = None,
    average: bool = False,
    **rules: Function,
) -> Op:
    """Make an op.

    ``arguments`` names forward's; a last one with a star stands for any number. Each of ``rules``
    is the derivative for the argument of that name. With a ``doc``, the op is also a public
    function and a method, whose signature follows from ``arguments``. ``ufunc`` is the one that
    the op stands for, if that is not ``forward`` itself; such an op is elementwise. The other
    keywords are the fields of ``Sharding``.
    """
    names = arguments.replace("*", "").split()
    if unknown := sorted(rules.keys() - names):
        raise TypeError(f"{name} has a rule for {unknown[0]!r}, but its arguments are {names}")
    sources = _SPECIAL_SOURCES | {argument: i for i, argument in enumerate(names)}

    def entry(rule: Function) -> tuple[Function, tuple[int, ...]]:
        used = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
        if unknown := sorted(set(used) - sources.keys()):
            raise TypeError(f"a rule of {name} asks for {unknown[0]!r}, not one of {list(sources)}")
        return rule, tuple(sources[argument] for argument in used)

    table = tuple(entry(rules[argument]) if argument in rules else None for argument in names)
    op = Op(name, forward, table, "*" in arguments)
    if doc is not None:
        public(_signatures.function_of(op, arguments, doc))
    if isinstance(forward, np.ufunc) and forward.signature is None:
        ufunc = forward
    if ufunc is not None:
        BY_UFUNC.setdefault(ufunc, op)
        plan = _plans.elementwise
    SHARDING[op] = Sharding(plan, view, linear or view, merge, average)
    return op


def public_function[F: Function](function: F) -> F:
    """Make a function one of the package's."""
    if FUNCTIONS.setdefault(function.__name__, function) is not function:
        raise ValueError(f"there is already a function named {function.__name__}")
    function.__module__ = "pyobjpreserve.tensor"  # which is what pickles then name
    return function


def public[F: Function](function: F) -> F:
    """Make a function one of the package's, and a method of Tensor."""
    METHODS[function.__name__] = public_function(function)
    return function
