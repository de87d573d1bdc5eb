"""Pickling the user's functions for a child, and naming them for the report."""

import ast
import dataclasses
import importlib
import io
import linecache
import marshal
import os
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from ..._object import Object

_FOREIGN = {"ctypes", "_ctypes", "cffi", "_cffi_backend"}
_registering = threading.Lock()  # cloudpickle has one list of the modules that go by value


@dataclasses.dataclass(frozen=True)
class Parcel:
    pickled: bytes
    labels: dict[str, str]  # by the names that scenarios use: make, op1, op2...
    path: list[str]


def pack(make: Callable[..., Any], operations: Sequence[Callable[..., Any]]) -> Parcel:
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError(
            "audit() needs cloudpickle: pip install 'pyobjpreserve[audit]'"
        ) from error

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if type(obj) is types.CodeType:  # cloudpickle would drop the file name from the stacks
                return marshal.loads, (marshal.dumps(obj),)
            reduced = _as_global(obj) or super().reducer_override(obj)
            if reduced is not NotImplemented and isinstance(obj, type) and issubclass(obj, Object):
                # A copy of the class would lack what its class statement was told, such as free.
                raise TypeError(f"the class {obj.__qualname__} is not in an importable module")
            return reduced

    def dumps(value: object) -> bytes:
        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    functions = {"make": make} | {f"op{i}": f for i, f in enumerate(operations, 1)}
    labels = {name: _label(function) for name, function in functions.items()}
    homes = {getattr(function, "__module__", None) for function in functions.values()}
    with _registering:
        lost = homes - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in lost if _is_lost(name)]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            for name, function in functions.items():
                try:
                    dumps(function)
                except Exception as error:
                    raise TypeError(
                        f"audit() cannot send {name} ({labels[name]}) to a child process: {error}. "
                        "Make that thing inside the function, or keep it in an importable module "
                        "and reach it through the module."
                    ) from error
            pickled = dumps(list(functions.values()))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return Parcel(pickled, labels, [os.path.abspath(entry) for entry in sys.path])


def _is_lost(name: str | None) -> bool:
    """Whether a module is loaded but cannot be imported by name, as some of pytest's cannot."""
    if name is None or name == "__main__" or name not in sys.modules:
        return False
    top = name.partition(".")[0]
    return not any(finder.find_spec(top, None) for finder in sys.meta_path)


def _as_global(obj: object) -> tuple[Any, ...] | None:
    """No library or function of ctypes or cffi can be pickled, but a module may have it by name."""
    # Not __mro__ or __module__ of the object: cffi's libraries pretend to be modules.
    if not any(str(base.__module__).partition(".")[0] in _FOREIGN for base in type(obj).__mro__):
        return None
    if issubclass(type(obj), type):
        return None
    for module_name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and module_name != "__main__":
            for name, value in list(vars(module).items()):
                if value is obj and not _is_lost(module_name):
                    return _import_global, (module_name, name)
    return None


def _import_global(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _label(function: Callable[..., Any]) -> str:
    """A lambda's own text if that can be found, else a name, and where it is."""
    code = getattr(function, "__code__", None)
    name = getattr(function, "__qualname__", None) or repr(function)
    if not isinstance(code, types.CodeType):
        return " ".join(str(name).split())
    text = _lambda_text(code) if code.co_name == "<lambda>" else None
    return f"{text or name}, at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"


def _lambda_text(code: types.CodeType) -> str | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has changed
        return None
    starts = {(line, column) for line, _, column, end in code.co_positions() if end}
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Lambda)
            and node.lineno == code.co_firstlineno
            and (node.body.lineno, node.body.col_offset) in starts
        ):
            return ast.unparse(node)
    return None
