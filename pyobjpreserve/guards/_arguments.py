"""From a call's arguments to one value for each parameter, and from those to guards."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from .._notes import add_note
from ..tensor import Tensor
from ._arrays import StopGradientMatchGuard
from ._groups import CallGuard, GuardGroup, guard_for
from ._guard import Guard, Miss, show, show_type
from ._objects import IdMatchGuard, TypeMatchGuard
from ._values import IMMUTABLE_TYPE, Planter

type Rule = Guard | Callable[[Any], Guard] | None
_ANYTHING = GuardGroup([])
_FLAG_RETRIES = 100


class Parameters:
    """A builder's parameters, and the rule by which each is guarded."""

    def __init__(self, builder: Callable[..., Any], rules: Mapping[str, Rule]) -> None:
        self.owner = getattr(builder, "__qualname__", None) or show(builder)
        self.signature = inspect.signature(builder)
        parameters = self.signature.parameters.values()
        self.names = tuple(self.signature.parameters)
        self.defaults = tuple(p.default for p in parameters)
        self.simple = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        # A call with this many arguments, all positional, needs no binding.
        positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.arity = len(self.names) if positional else -1
        for name, rule in rules.items():
            if name not in self.names:
                raise TypeError(f"{self.owner}() has no parameter {show(name)} to guard")
            if not (rule is None or isinstance(rule, Guard) or callable(rule)):
                raise TypeError(
                    f"the rule for {name} must be a guard, a function that makes one or None, "
                    f"not {show(rule)}"
                )
        self.rules = tuple(rules.get(name, _default_guard) for name in self.names)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any]]:
        """Each parameter's value; and the call with defaults filled in, by position if allowed."""
        given = len(args)
        if self.simple and given <= self.arity:  # as below, several times faster
            rest, used = [], 0
            for index in range(given, self.arity):
                name = self.names[index]
                used += name in kwargs
                rest.append(kwargs.get(name, self.defaults[index]))
                if rest[-1] is inspect.Parameter.empty:
                    break
            else:
                if used == len(kwargs):
                    values = (*args, *rest)
                    return values, values, {}
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.owner}(): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values()), bound.args, bound.kwargs

    def guard(self, values: tuple[Any, ...]) -> CallGuard:
        """Guards that these values hit."""
        for _ in range(_FLAG_RETRIES):
            guard = CallGuard(map(self.guard_one, self.names, self.rules, values))
            miss = self.explain(guard, values)
            if miss is None:
                return guard
            if not isinstance(miss.guard, StopGradientMatchGuard):  # another thread may flip that
                break
        raise ValueError(f"the arguments of {self.owner}() miss their own guards: {miss}")

    def guard_one(self, name: str, rule: Rule, value: Any) -> Guard:
        if rule is None:
            return _ANYTHING
        try:
            guard = rule if isinstance(rule, Guard) else rule(value)
        except Exception as error:
            add_note(error, f"while guarding the argument {name} of {self.owner}()")
            raise
        if not isinstance(guard, Guard):
            raise TypeError(f"the rule for {name} must return a guard, not {show(guard)}")
        return guard

    def explain(self, guard: CallGuard, values: tuple[Any, ...]) -> Miss | None:
        return guard._blame_among(values, {}, self.names)


def _default_guard(value: Any) -> Guard:
    return _ArgumentPlanter().plant(value)


class _ArgumentPlanter(Planter):
    """As for ``ValueMatchGuard``, but tensors and arrays count by their form only."""

    @staticmethod
    def hint(member: Any) -> int:
        if issubclass(type(member), Tensor):
            return hash((type(member), member.dtype, member.shape, member.stop_gradient))
        return hash(member)

    def array(self, value: Any) -> Guard:
        return GuardGroup([TypeMatchGuard(type(value)), guard_for(value)])

    def identity(self, value: Any) -> Guard:
        guard = IdMatchGuard(value)
        if guard._weak is None and not _is_constant(value):
            raise TypeError(
                f"an instance of {show_type(type(value))} takes no weak reference, so the cache "
                "would keep it alive: give specialize a rule for this parameter"
            )
        return guard


def _is_constant(value: Any) -> bool:
    """Sentinels, enum members and built-in functions such as ufuncs, which own no one's data."""
    cls = type(value)
    if cls is object or value is ... or value is NotImplemented or isinstance(value, enum.Enum):
        return True
    return callable(value) and bool(cls.__flags__ & IMMUTABLE_TYPE)
