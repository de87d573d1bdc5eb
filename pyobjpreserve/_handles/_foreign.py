"""What cffi and ctypes know about a C function: the one place in which the two differ.

Neither is imported here. A program that has one of their functions has imported it already.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

INT, CTYPES, CFFI = 1, 2, 4  # the forms of a pointer, as in c/python


class Passing(NamedTuple):
    """How one of a function's parameters takes the pointer of a handle."""

    forms: int = INT | CTYPES | CFFI  # those that it takes as they are
    make: Callable[[int], Any] | None = None  # one of those, from an address
    null: Any = None


class Signature:
    """This base class stands for a Python function, of which nothing is known."""

    count: int | None = None  # of the parameters
    is_variadic = True
    not_called: tuple[type[BaseException], ...] = ()  # what it raises only before C is entered

    def __init__(self, function: Any) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "function")
        self.text = f"{self.name}()"

    def passing(self, index: int) -> Passing:
        return Passing()

    def cell(self, index: int, kind: Any) -> Callable[[], Any]:
        """Return what makes an array of one item, into which C writes through this parameter."""
        raise TypeError("bind.out needs a function of cffi or ctypes")

    def why_no_pointer(self, index: int, kind: Any) -> str | None:
        """Say why the result (-1), or what C writes through a parameter, cannot go in a handle."""
        return None

    def wrap_for(self, index: int, kind: Any) -> Callable[[Any], Any] | None:
        """Return what to apply to such a pointer before a handle keeps it."""
        return None


class _Cffi(Signature):
    def __init__(self, function: Any, backend: Any, ctype: Any) -> None:
        super().__init__(function)
        self.backend, self.ctype = backend, ctype
        self.count, self.is_variadic = len(ctype.args), ctype.ellipsis
        self.not_called = (BaseException,)
        self.void_pointer = backend.new_pointer_type(backend.new_void_type())
        self.text = ctype.cname.replace("(*)", f" {getattr(function, '__name__', '')}", 1)

    def _type(self, index: int) -> Any:
        return self.ctype.args[index] if index < len(self.ctype.args) else self.void_pointer

    def passing(self, index: int) -> Passing:
        if (ctype := self._type(index)).kind not in ("pointer", "function"):
            return Passing(INT, int)
        cast = partial(self.backend.cast, ctype)
        return Passing(CFFI, cast, cast(0))

    def _written(self, index: int, kind: Any) -> Any:
        if (ctype := self._type(index)).kind != "pointer":
            raise TypeError(f"bind.out stands for a pointer, but C takes a {ctype.cname!r}")
        if kind is not None and not isinstance(kind, self.backend.CType):
            raise TypeError(f"bind.out() needs a type from ffi.typeof(), not {kind!r}")
        return kind or (self.void_pointer if ctype.item.kind == "void" else ctype.item)

    def cell(self, index: int, kind: Any) -> Callable[[], Any]:
        cell = self.backend.new_pointer_type(self._written(index, kind))
        make = partial(self.backend.newp, cell)
        make()  # which fails for an opaque struct
        return make

    def why_no_pointer(self, index: int, kind: Any) -> str | None:
        ctype = self.ctype.result if index < 0 else self._written(index, kind)
        is_number = ctype.kind == "primitive" and ctype.cname != "double"
        is_wide = is_number and self.backend.sizeof(ctype) == self.backend.sizeof(self.void_pointer)
        return None if is_wide or ctype.kind == "pointer" else f"it is a {ctype.cname!r}"


class _Ctypes(Signature):
    def __init__(self, function: Any, ctypes: Any) -> None:
        super().__init__(function)
        self.ctypes, self.types = ctypes, tuple(function.argtypes or ())
        self.not_called = (ctypes.ArgumentError,)
        if function.argtypes is not None:
            self.count, self.is_variadic = len(self.types), False
        shown = ", ".join(map(_name_of, self.types)) if self.count is not None else "..."
        self.text = f"{_name_of(function.restype)} {self.name}({shown})"

    def _is(self, ctype: Any, *bases: str) -> bool:
        classes = tuple(getattr(self.ctypes, base) for base in bases)
        return isinstance(ctype, type) and issubclass(ctype, classes)

    def _type(self, index: int) -> Any:
        return self.types[index] if index < len(self.types) else None

    def passing(self, index: int) -> Passing:
        ctype, void_pointer = self._type(index), self.ctypes.c_void_p
        if ctype is None:
            return Passing(CTYPES, void_pointer)
        if ctype is void_pointer:
            return Passing(INT | CTYPES, int)
        if self._is(ctype, "_Pointer", "c_void_p", "c_char_p", "c_wchar_p", "_CFuncPtr"):
            return Passing(CTYPES, partial(self.ctypes.cast, typ=ctype))
        return Passing(INT, int) if self._is(ctype, "_SimpleCData") else Passing()

    def _written(self, index: int, kind: Any) -> Any:
        ctype = self._type(index)
        if ctype is not None and not self._is(ctype, "_Pointer", "c_void_p"):
            raise TypeError(f"bind.out stands for a pointer, but C takes a {_name_of(ctype)}")
        if kind is not None and not hasattr(kind, "from_buffer"):
            raise TypeError(f"bind.out() needs a type of ctypes, not {kind!r}")
        return kind or (ctype._type_ if self._is(ctype, "_Pointer") else self.ctypes.c_void_p)

    def cell(self, index: int, kind: Any) -> Callable[[], Any]:
        array: Callable[[], Any] = self._written(index, kind) * 1
        return array

    def why_no_pointer(self, index: int, kind: Any) -> str | None:
        if self.function.errcheck is not None:
            return "its errcheck could lose it, so give that as check= instead"
        ctype = self.function.restype if index < 0 else self._written(index, kind)
        if self._is(ctype, "_Pointer", "c_void_p", "c_size_t", "c_ssize_t"):
            return None
        return f"it is a {_name_of(ctype)}" + ", so set restype to c_void_p" * (index < 0)

    def wrap_for(self, index: int, kind: Any) -> Callable[[Any], Any] | None:
        # Where functions have no argtypes, an int would be cut to 32 bits in raw calls.
        ctype = self.function.restype if index < 0 else self._written(index, kind)
        needs_it = self.count is None and ctype is self.ctypes.c_void_p
        return self.ctypes.c_void_p if needs_it else None


def _name_of(ctype: Any) -> str:
    return "void" if ctype is None else getattr(ctype, "__name__", "object")


def signature_of(function: Any) -> Signature:
    if (ctypes := sys.modules.get("ctypes")) and isinstance(function, ctypes._CFuncPtr):
        return _Ctypes(function, ctypes)
    if (backend := sys.modules.get("_cffi_backend")) and (
        isinstance(function, backend._CDataBase)
        or isinstance(getattr(function, "__self__", None), backend.Lib)
    ):
        if (ctype := backend.FFI().typeof(function)).kind != "function":
            raise TypeError(f"{function!r} is not a function")
        return _Cffi(function, backend, ctype)
    return Signature(function)


def is_foreign(function: Any) -> bool:
    """Whether calling it runs no Python code of its own."""
    known = type(signature_of(function)) is not Signature
    return known and getattr(function, "errcheck", None) is None


def void_pointer_for(*functions: Any) -> Any:
    """Return ctypes.c_void_p if any of them is of ctypes and has no argtypes so far."""
    signatures = map(signature_of, functions)
    found = [each for each in signatures if isinstance(each, _Ctypes) and each.count is None]
    return found[0].ctypes.c_void_p if found else None


def is_bare_address(function: Any) -> bool:
    """Whether it is a pointer into a library that cffi closes when it sees fit."""
    backend = sys.modules.get("_cffi_backend")
    return backend is not None and isinstance(function, backend._CDataBase)


def with_length(cdata: Any) -> Any:
    """Return an array as one whose type has its length, which ffi.gc() would otherwise lose."""
    backend = sys.modules.get("_cffi_backend")  # gone at exit
    if backend is None or (ctype := backend.typeof(cdata)).kind != "array":
        return cdata
    sized = backend.new_array_type(backend.new_pointer_type(ctype.item), len(cdata))
    return backend.cast(sized, cdata)
