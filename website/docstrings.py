"""Completes what Griffe reads from the source with what only the imported package knows.

The ops are made from a table, and the extensions' stubs have no docstrings.
"""

import importlib
import inspect
import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.M)


def as_function(found: Any, value: Any) -> griffe.Function:
    """Replace an assignment, such as `astype = cast`, with the function that it stands for."""
    parameters = [
        griffe.Parameter(
            parameter.name,
            kind=griffe.ParameterKind(parameter.kind.description),
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for parameter in inspect.signature(value).parameters.values()
    ]
    if found.parent.is_class:
        parameters[0].name = "self"
    function = griffe.Function(found.name, parameters=griffe.Parameters(*parameters))
    found.parent.set_member(found.name, function)
    return function


def complete(found: Any, value: object) -> None:
    if found.is_attribute and inspect.isfunction(value):
        found = as_function(found, value)
    text = found.docstring.value if found.docstring else None
    if not text and (callable(value) or inspect.isdatadescriptor(value)):
        text = inspect.getdoc(value)
    found.labels &= {"async", "classmethod", "property", "staticmethod", "writable"}
    if text and "```pycon" not in text:
        text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)
        found.docstring = griffe.Docstring(text, parent=found, parser="google")


class Imported(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for cls in pkg["_runtime"].classes.values():
            if "__new__" in cls.members:  # a class is shown with the parameters of its __init__
                cls.set_member("__init__", cls["__new__"])
        public = [m for name, m in pkg.modules.items() if not (name.startswith("_") or m.is_alias)]
        for module in pkg, *public:
            real = importlib.import_module(module.path)
            complete(module, real)
            module.exports = real.__all__
            for name in real.__all__:
                value = getattr(real, name)
                if name not in module.members:
                    module.set_member(name, griffe.Alias(name, pkg[f"tensor._ops._public.{name}"]))
                found = module[name].final_target if module[name].is_alias else module[name]
                complete(found, value)
                for attribute, member in found.all_members.items() if found.is_class else ():
                    if not attribute.startswith("_") and hasattr(value, attribute):
                        target = member.final_target if member.is_alias else member
                        complete(target, getattr(value, attribute))
