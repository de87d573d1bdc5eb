"""Checking a declaration against its C function, and describing it for c/handles/declared.c."""

from __future__ import annotations

import typing
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Self

from .. import _runtime
from .._handles import Handle, _foreign
from .._handles._kept import Kept
from ._roles import Above, Argument, Out, Result, is_handle_class

MOST_ARGUMENTS = 32
VALUE, CONSUMED, KEPT, RELEASED, OUT, ABOVE = range(6)
PLAIN, CALL, NEW, PART, RETAINED, SELF = range(6)
_ROLES = {"used": VALUE, "released": RELEASED, "consumed": CONSUMED, "kept": KEPT}
_RESULTS = {"new": NEW, "part": PART, "retained": RETAINED}

type Role = Argument | Out | Above


class _Unresolved(Handle):
    """What Self stands for until the function is in a class. Nothing is an instance of it."""


_Unresolved.__name__ = "Self (which means nothing outside a class)"


# The store, the part that it keeps for or None, and what _keep returned in this call.
_Keeper = tuple[Kept, Hashable, int]


def _keep(places: list[int], name: str, keeper: _Keeper, *arguments: Any) -> int:
    for place in places:
        if isinstance(arguments[place], str | list | tuple):
            raise TypeError(
                f"{name}() argument {place + 1} is kept by the library, which would get only a "
                f"passing copy of a {type(arguments[place]).__name__}: give it bytes or a C array"
            )
    for place in places:
        keeper[0].keep(keeper[1], arguments[place])
    return Kept.now()


def _let_go(roles: list[tuple[int, Argument]], keeper: _Keeper, *arguments: Any) -> None:
    kept, part, began = keeper
    for place, role in roles:
        if role.fate == "released":
            kept.release(part, id(arguments[place]))
        else:
            kept.replace(part, role.slot, id(arguments[place]), began)


class Declaration(NamedTuple):
    function: Any
    given_roles: tuple[Any, ...]
    returns: Any = None
    check: Callable[..., object] | None = None
    lock: bool = True
    reentrant: bool = True
    is_constructor: bool = False
    # Where it has been put.
    cls: type | None = None
    name: str | None = None
    is_free: bool = False

    def build(self) -> _runtime.Function[Any]:
        if not callable(self.function):
            raise TypeError(f"a C function must be callable, and {self.function!r} is not")
        signature = _foreign.signature_of(self.function)
        try:
            return _Builder(self, signature).build()
        except TypeError as error:
            raise TypeError(f"cannot declare {self.name or signature.text}: {error}") from None

    def as_method(self, cls: type, name: str) -> _runtime.Function[Any]:
        return self._replace(cls=cls, name=f"{cls.__name__}.{name}").build()

    def as_free(self, class_name: str) -> _runtime.Function[Any]:
        return self._replace(cls=None, name=f"{class_name}'s free", is_free=True).build()


class _Builder:
    def __init__(self, declared: Declaration, signature: _foreign.Signature) -> None:
        self.declared, self.signature = declared, signature
        self.name = declared.name or signature.name
        self.roles = self._all_roles()
        self.arguments = [role for role in self.roles if isinstance(role, Argument)]

    def _all_roles(self) -> list[Role]:
        declared, signature = self.declared, self.signature
        roles = [
            role if isinstance(role, Out | Above | Argument) else Argument("used", role)
            for role in declared.given_roles
        ]
        if (
            signature.count is not None
            and not signature.is_variadic
            and len(roles) > signature.count
        ):
            raise TypeError(f"it has {len(roles)} roles, but C takes {signature.count} arguments")
        roles += [Argument("used")] * ((signature.count or 0) - len(roles))
        has_self = declared.is_free or (declared.cls is not None and not declared.is_constructor)
        if has_self and not any(isinstance(role, Argument) for role in roles):
            if not signature.is_variadic:
                raise TypeError("none of C's arguments is left for the handle itself")
            roles.append(Argument("used"))
        if len(roles) > MOST_ARGUMENTS:
            raise TypeError(f"a function can have at most {MOST_ARGUMENTS} arguments")
        if has_self:
            index, role = next((i, r) for i, r in enumerate(roles) if isinstance(r, Argument))
            roles[index] = self._role_of_self(role)
        return roles

    def _role_of_self(self, role: Argument) -> Argument:
        if (cls := self.declared.cls) is None:
            return Argument("used")  # a free also takes a pointer that never got a handle
        expected, _ = self._expected(role)
        if expected is None or issubclass(cls, expected):
            return role._replace(expected=Self)
        if is_handle_class(cls):
            raise TypeError(f"self is a {cls.__name__}, but its role says {expected.__name__}")
        return role

    def _resolve(self, cls: Any) -> Any:
        return (self.declared.cls or _Unresolved) if cls is Self else cls

    def _expected(self, role: Argument) -> tuple[Any, bool]:
        """Return the class of an argument, if it must have one, and whether it may be None."""
        if role.expected is ...:
            return Handle if role.fate == "consumed" else None, False
        options = typing.get_args(role.expected) or (role.expected,)
        classes = [each for each in options if each is not type(None)]
        if len(classes) != 1 or not (classes[0] is Self or is_handle_class(classes[0])):
            raise TypeError(
                f"{role.expected!r} is no role: use a subclass of Handle, that class | None, ..., "
                "or one of bind's own"
            )
        return self._resolve(classes[0]), len(options) > 1

    def _parameter(self, index: int, role: Role) -> tuple[Any, ...]:
        if isinstance(role, Out):
            return OUT, None, False, 0, self.signature.cell(index, role.kind), None
        if isinstance(role, Above):
            return ABOVE, role.cls, False, *self.signature.passing(index)
        return _ROLES[role.fate], *self._expected(role), *self.signature.passing(index)

    def _output(self, cell: int, kind: Any, returns: Any) -> tuple[Any, ...]:
        is_self = self.declared.is_constructor
        if not is_self and not isinstance(returns, Result):
            if returns is not None and (not callable(returns) or is_handle_class(returns)):
                raise TypeError(
                    f"returns= needs a function, bind.new(C) or bind.part(C), not {returns!r}"
                )
            return cell, PLAIN if returns is None else CALL, returns, None, None
        if why := self.signature.why_no_pointer(cell, kind):
            raise TypeError(f"a handle cannot stand for its result: {why}")
        wrap = self.signature.wrap_for(cell, kind)
        if is_self:
            return cell, SELF, None, ..., wrap
        cls, owner = self._resolve(returns.cls), self._resolve(returns.owner)
        if isinstance(cls, type) and cls is not _Unresolved:
            self._check_result_class(returns.kind, cls)
        if type(owner) is int and not 0 <= owner < self._most():
            raise TypeError(f"owner={owner} is the index of no argument")
        return cell, _RESULTS[returns.kind], cls, owner, wrap

    def _check_result_class(self, kind: str, cls: type) -> None:
        if cls is Handle or not is_handle_class(cls) or getattr(cls, "__abstractmethods__", None):
            raise TypeError(f"its result cannot be a {cls.__name__}")
        # The class that is being made does not have its own yet.
        if (
            kind == "retained"
            and cls is not self.declared.cls
            and not vars(cls)["__handle__"].retain
        ):
            raise TypeError(f"bind.retained() needs a class with retain=, not {cls.__name__}")

    def _outputs(self) -> tuple[list[tuple[Any, ...]], Any]:
        """Return them, and the function that takes them as a tuple if there are several."""
        returns = self.declared.returns
        outs = [(index, role) for index, role in enumerate(self.roles) if isinstance(role, Out)]
        if len(outs) > 1:
            if self.declared.is_constructor or isinstance(returns, Result):
                raise TypeError("with several outputs, say what each is: bind.out(returns=...)")
            combine = self._output(-1, None, returns)[2]
            return [self._output(i, role.kind, role.returns) for i, role in outs], combine
        index, role = outs[0] if outs else (-1, Out())
        if role.returns is not None and (returns is not None or self.declared.is_constructor):
            raise TypeError("its one output is described twice")
        return [self._output(index, role.kind, returns or role.returns)], None

    def _most(self) -> int:
        spare = MOST_ARGUMENTS - len(self.roles) if self.signature.is_variadic else 0
        return len(self.arguments) + spare

    def _hooks(self) -> tuple[Any, Any]:
        roles = list(enumerate(self.arguments))
        places = [place for place, role in roles if role.fate == "kept"]
        ending = [
            (p, role) for p, role in roles if role.fate == "released" or role.slot is not None
        ]
        keep = partial(_keep, places, self.name) if places or ending else None
        return keep, partial(_let_go, ending) if ending else None

    def _check_the_rest(self) -> None:
        declared = self.declared
        if declared.check is not None and not callable(declared.check):
            raise TypeError(f"check= must be callable, not {type(declared.check).__name__}")
        if declared.is_free and len(self.arguments) != 1:
            raise TypeError(f"a free is given one handle, but it needs {len(self.arguments)}")
        if declared.is_constructor and (
            declared.is_free or not is_handle_class(declared.cls or Handle)
        ):
            raise TypeError("a constructor is the __init__ of a subclass of Handle")
        if not self._most() and any(isinstance(role, Above) for role in self.roles):
            raise TypeError("bind.above() needs a handle among the arguments to start from")

    def build(self) -> _runtime.Function[Any]:
        declared, signature = self.declared, self.signature
        self._check_the_rest()
        outputs, combine = self._outputs()
        roles = [*self.roles, Argument("used")]
        function = _runtime.declare(
            self.name,
            declared.function,
            declared.check,
            combine,
            *self._hooks(),
            signature.not_called,
            (declared.cls or Handle) if declared.is_constructor else None,
            len(self.arguments),
            self._most(),
            declared.lock,
            declared.reentrant,
            declared.is_free,
            tuple(self._parameter(index, role) for index, role in enumerate(roles)),
            tuple(outputs),
        )
        if _foreign.is_bare_address(declared.function):
            _runtime.keep_loaded(declared.function)
        is_foreign = _foreign.is_foreign(declared.function)
        vars(function).update(
            self._introduction(),
            _as_method=declared.as_method,
            _as_free=declared.as_free,
            _is_foreign=is_foreign and not declared.check and outputs[0][1] == PLAIN,
        )
        return function

    def _introduction(self) -> dict[str, Any]:
        """Return what help(), editors and inspect show."""
        import inspect  # which takes as long as all the rest of the package

        declared, kinds = self.declared, inspect.Parameter
        parameters = [kinds("self", kinds.POSITIONAL_ONLY)] * declared.is_constructor
        for role in self.arguments:
            cls, is_optional = self._expected(role)
            is_self = declared.cls is not None and not parameters
            name = "self" if is_self else f"arg{len(parameters) + 1}"
            shown = kinds.empty if is_self or cls is None else cls | None if is_optional else cls
            parameters.append(kinds(name, kinds.POSITIONAL_ONLY, annotation=shown))
        parameters += [kinds("args", kinds.VAR_POSITIONAL)] * self.signature.is_variadic
        own_doc = inspect.isfunction(declared.function) and declared.function.__doc__
        return {
            "__name__": self.name.rpartition(".")[2],
            "__qualname__": self.name,
            "__module__": getattr(declared.cls, "__module__", None),
            "__doc__": own_doc or f"Call {self.signature.text}.",
            "__signature__": inspect.Signature(parameters),
        }
