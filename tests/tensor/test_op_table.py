"""What follows from an entry in the table of ops. Run as a script, it writes the table's stub."""

import ast
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._ops import _public, _rules, _table

STUB = Path(_public.__file__).with_suffix(".pyi")
HEAD = """\
# Written from the table of ops by: ./dev run python tests/tensor/test_op_table.py

from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from .._convert import Axes
from .._tensor import Tensor

"""


def declaration(function, is_method):
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if is_method:
        parameters[0] = parameters[0].replace(name="self", annotation=inspect.Parameter.empty)
    text = str(signature.replace(parameters=parameters))
    for annotation in function.__annotations__.values():
        text = text.replace(repr(annotation), annotation)
    return f"def {function.__name__}{text}: ...\n"


def stub():
    functions = [declaration(f, False) for _, f in sorted(_table.FUNCTIONS.items())]
    methods = ["    " + declaration(f, True) for _, f in sorted(_table.METHODS.items())]
    names = f"__all__ = {_public.__all__}\n\n"
    return "".join(
        [
            HEAD,
            names,
            *functions,
            "\nclass TableMethods:\n    __slots__: tuple[str, ...] = ()\n",
            *methods,
        ]
    )


def test_the_stub_is_current():
    found, expected = (ast.dump(ast.parse(text)) for text in (STUB.read_text(), stub()))
    assert found == expected, HEAD.splitlines()[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"z": lambda g: g}, "rule for 'z', but its arguments are"),
        ({"veiw": True}, "rule for 'veiw'"),
        ({"x": lambda g, otu: g}, "asks for 'otu'"),
        ({"doc": "It has no template."}, "no signature follows"),
    ],
)
def test_a_misspelt_entry_is_refused(keywords, message):
    with pytest.raises(TypeError, match=message):
        _rules._op("odd", "x count", np.repeat, **keywords)
    assert "odd" not in _table.FUNCTIONS


@pytest.mark.parametrize("name", _table.FUNCTIONS)
def test_every_function_is_public_documented_and_picklable(name):
    function = getattr(pt, name)
    assert name in pt.__all__ and function.__name__ == name and function.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
    assert name not in _table.METHODS or getattr(pt.Tensor, name) is function


def test_a_wrong_call_names_the_function():
    with pytest.raises(TypeError, match=r"^sum\(\) got an unexpected keyword argument 'dim'"):
        pt.ones([2]).sum(dim=0)


@pytest.mark.parametrize("ufunc", _table.BY_UFUNC, ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc_gives_a_tensor_with_numpys_values(ufunc):
    is_bitwise = "dd" not in "".join(types.replace("->", "") for types in ufunc.types)
    values = np.array([[3, 1], [2, 5]]) * (1 if is_bitwise else 0.7)
    x = pt.to_tensor(values, stop_gradient=is_bitwise)
    result = ufunc(*[x] * ufunc.nin)
    np.testing.assert_array_equal(result.numpy(), ufunc(*[values] * ufunc.nin), strict=True)
    assert result.requires_grad == (result.dtype.kind == "f")


@pytest.mark.parametrize("ufunc", [np.floor, np.ceil, np.log1p])
def test_a_ufunc_that_is_an_op_gives_a_tensor(ufunc):
    assert type(ufunc(pt.ones([2]))) is pt.Tensor


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
    print(f"Now run: ./dev format {STUB}")
