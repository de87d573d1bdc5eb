"""The table of ops: each one's forward function on arrays, and its derivatives.

A derivative is a function of the output's gradient ``g`` and of whichever arguments it names;
``out`` is the op's result. Only what is named is saved. It must work on arrays, and on tensors for
higher orders, so it uses operators and the ops of this table. It may return a broadcast shape or
another dtype: the engine conforms every gradient.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._native import Op
from . import _kernels

_SPECIAL_SOURCES = {"out": -1, "position": -2}


def _op(name: str, arguments: str, forward: Callable[..., Any], **rules: Callable[..., Any]) -> Op:
    """``arguments`` names forward's; a last one with a star stands for any number."""
    names = arguments.replace("*", "").split()
    sources = _SPECIAL_SOURCES | {argument: i for i, argument in enumerate(names)}

    def entry(rule: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[int, ...]]:
        used = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
        return rule, tuple(sources[argument] for argument in used)

    table = tuple(entry(rules[argument]) if argument in rules else None for argument in names)
    return Op(name, forward, table, "*" in arguments)


def unbroadcast(g: Any, shape: tuple[int, ...]) -> Any:
    """Sum a gradient down to the shape that was broadcast to give it."""
    found = g.shape
    extra = len(found) - len(shape)
    axes = tuple(i for i, size in enumerate(found) if i < extra or size != shape[i - extra])
    if axes:
        g = SUM(g, axes, len(axes) > extra, found)
    return g if g.shape == shape else RESHAPE(g, shape, g.shape)


def _with_axes(reduced: Any, axes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """A reduction's result as if it had kept its axes."""
    if reduced.ndim in (0, len(shape)):
        return reduced
    kept = tuple(1 if i in axes else size for i, size in enumerate(shape))
    return RESHAPE(reduced, kept, reduced.shape)


def _sum(g: Any, axes: Any, shape: Any) -> Any:
    return EXPAND(_with_axes(g, axes, shape), shape)


def _mean(g: Any, axes: Any, shape: Any) -> Any:
    count = max(math.prod(shape[i] for i in axes), 1)
    share = CAST(g / np.float32(count), g.dtype) if g.dtype.char == "e" else g / count
    return _sum(share, axes, shape)


def _extreme(g: Any, x: Any, out: Any, axes: Any, shape: Any) -> Any:
    """Elements that tie share the gradient. A NaN is the result wherever there is one."""
    ties = WHERE(NOT_EQUAL(x, x), True, EQUAL(x, _with_axes(out, axes, shape)))
    chosen = CAST(ties, _kernels.widened(g.dtype))
    return chosen * (_with_axes(g, axes, shape) / SUM(chosen, axes, True, shape))


def _if_greater(g: Any, x: Any, y: Any) -> Any:
    return WHERE(GREATER(x, y), g, WHERE(EQUAL(x, y), g * 0.5, 0))


def _if_less(g: Any, x: Any, y: Any) -> Any:
    return _if_greater(g, y, x)


def _power_base(g: Any, x: Any, y: Any) -> Any:
    # The derivative of x**0 is 0 at x = 0 too, where the formula gives 0 * inf.
    if isinstance(y, (int, float)):
        return g * (y * x ** (y - 1 if y else 0))
    y = y if y.dtype == g.dtype else CAST(y, g.dtype)
    return g * y * x ** WHERE(EQUAL(x, 0) * EQUAL(y, 0), 0, y - 1)


def _power_exponent(g: Any, x: Any, out: Any) -> Any:
    if not isinstance(x, (int, float)) and x.dtype != g.dtype:
        x = CAST(x, g.dtype)
    return g * out * LOG(x + (x == 0))  # 0**y does not change with y


def _tanh(g: Any, out: Any) -> Any:
    if out.dtype is not g.dtype:  # from an unpack hook; the steps below would round g to it
        out = CAST(out, g.dtype)
    damping = out * out
    damping *= g
    # No third array: this step is the peak of a deep network's memory.
    return np.subtract(g, damping, damping) if type(damping) is np.ndarray else g - damping


def _softmax(g: Any, out: Any, axis: int) -> Any:
    return out * (g - SUM(g * out, (axis,), True, g.shape))


def _log_softmax(g: Any, out: Any, axis: int) -> Any:
    return g - EXP(out) * SUM(g, (axis,), True, g.shape)


def _concat(g: Any, position: int, axis: int, bounds: tuple[int, ...]) -> Any:
    part = slice(bounds[position - 2], bounds[position - 1])
    return INDEX(g, (*[slice(None)] * axis, part, ...), g.shape)


def _assigned(g: Any, index: Any) -> Any:
    picked = INDEX(g, index, g.shape)
    if any(isinstance(item, np.ndarray) for item in index):
        return WHERE(_kernels.last_writes(index, g.shape), picked, 0)
    return picked


def _same(g: Any) -> Any:
    return g


# fmt: off
ADD = _op("add", "x y", np.add, x=_same, y=_same)
SUBTRACT = _op("subtract", "x y", np.subtract, x=_same, y=lambda g: -g)
MULTIPLY = _op("multiply", "x y", np.multiply, x=lambda g, y: g * y, y=lambda g, x: g * x)
DIVIDE = _op("divide", "x y", np.divide, x=lambda g, y: g / y, y=lambda g, x, y: -g * (x / y) / y)
POWER = _op("pow", "x y", np.power, x=_power_base, y=_power_exponent)
MAXIMUM = _op("maximum", "x y", np.maximum, x=_if_greater, y=_if_less)
MINIMUM = _op("minimum", "x y", np.minimum, x=_if_less, y=_if_greater)
AT_LEAST = _op("clip", "x y", np.maximum,
               x=lambda g, x, y: WHERE(x < y, 0, g), y=lambda g, x, y: WHERE(x < y, g, 0))
AT_MOST = _op("clip", "x y", np.minimum,
              x=lambda g, x, y: WHERE(x > y, 0, g), y=lambda g, x, y: WHERE(x > y, g, 0))
WHERE: Op = _op("where", "mask x y", np.where,
                x=lambda g, mask: WHERE(mask, g, 0), y=lambda g, mask: WHERE(mask, 0, g))

NEGATIVE = _op("negative", "x", np.negative, x=lambda g: -g)
EXP = _op("exp", "x", np.exp, x=lambda g, out: g * out)
LOG = _op("log", "x", np.log, x=lambda g, x: g / x)
SQRT = _op("sqrt", "x", np.sqrt, x=lambda g, out: g / (out + out))
SQUARE = _op("square", "x", np.square, x=lambda g, x: (g + g) * x)
ABS = _op("abs", "x", np.abs, x=lambda g, x: g * SIGN(x))
SIN = _op("sin", "x", np.sin, x=lambda g, x: g * COS(x))
COS: Op = _op("cos", "x", np.cos, x=lambda g, x: -g * SIN(x))
TANH = _op("tanh", "x", np.tanh, x=_tanh)
SIGMOID = _op("sigmoid", "x", _kernels.sigmoid, x=lambda g, out: g * out * (1 - out))
RELU = _op("relu", "x", lambda x: np.maximum(x, 0), x=lambda g, out: WHERE(out > 0, g, 0))
CAST = _op("cast", "x dtype", lambda x, dtype: x.astype(dtype), x=_same)
CLONE = _op("clone", "x", lambda x: x.copy(), x=_same)

SIGN: Op = _op("sign", "x", np.sign)
EQUAL = _op("equal", "x y", np.equal)
NOT_EQUAL = _op("not_equal", "x y", np.not_equal)
LESS = _op("less_than", "x y", np.less)
LESS_EQUAL = _op("less_equal", "x y", np.less_equal)
GREATER = _op("greater_than", "x y", np.greater)
GREATER_EQUAL = _op("greater_equal", "x y", np.greater_equal)
AND = _op("bitwise_and", "x y", np.bitwise_and)
OR = _op("bitwise_or", "x y", np.bitwise_or)
INVERT = _op("bitwise_not", "x", np.invert)

# Both operands have two axes or more.
MATMUL = _op("matmul", "x y", np.matmul,
             x=lambda g, y: g @ SWAP_LAST(y), y=lambda g, x: SWAP_LAST(x) @ g)

# In all that follows, `shape` is the shape of x.
SUM = _op("sum", "x axes keep shape", _kernels.total, x=_sum)
MEAN = _op("mean", "x axes keep shape",
           lambda x, axes, keep, _: x.mean(axes, keepdims=keep), x=_mean)
MAX = _op("max", "x axes keep shape",
          lambda x, axes, keep, _: x.max(axes, keepdims=keep), x=_extreme)
MIN = _op("min", "x axes keep shape",
          lambda x, axes, keep, _: x.min(axes, keepdims=keep), x=_extreme)
ARGMAX = _op("argmax", "x axis keep", lambda x, axis, keep: x.argmax(axis, keepdims=keep))
SOFTMAX = _op("softmax", "x axis", _kernels.softmax, x=_softmax)
LOG_SOFTMAX = _op("log_softmax", "x axis", _kernels.log_softmax, x=_log_softmax)

RESHAPE: Op = _op("reshape", "x to shape", lambda x, to, _: x.reshape(to),
                  x=lambda g, shape: RESHAPE(g, shape, g.shape))
TRANSPOSE: Op = _op("transpose", "x order", lambda x, order: x.transpose(order),
                    x=lambda g, order: TRANSPOSE(g, tuple(map(order.index, range(len(order))))))
SWAP_LAST: Op = _op("transpose", "x", operator.attrgetter("mT"), x=lambda g: SWAP_LAST(g))
EXPAND = _op("expand", "x to", _kernels.expand, x=_same)
INDEX = _op("index", "x index shape", lambda x, index, _: x[index],
            x=lambda g, index, shape: SCATTER(g, index, shape))
SCATTER: Op = _op("scatter", "x index to", _kernels.scatter,
                  x=lambda g, index: INDEX(g, index, g.shape))
ASSIGN: Op = _op("assign", "x values index", _kernels.assign,
                 x=lambda g, index: ASSIGN(g, 0, index), values=_assigned)
# Part i lies between bounds[i] and bounds[i + 1].
CONCAT = _op("concat", "axis bounds *parts",
             lambda axis, _, *parts: np.concatenate(parts, axis), parts=_concat)
# fmt: on
