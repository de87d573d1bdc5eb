"""The table of ops. From each entry follow its function, method, ufunc and distributed behaviour.

An entry has a forward function on arrays, and its derivatives; ``_table.define`` has the rest.
A derivative is a function of the output's gradient ``g`` and of whichever arguments it names;
``out`` is the op's result. Only what is named is saved. It must work on arrays, and on tensors for
higher orders, so it uses operators and the ops of this table. It may return a broadcast shape or
another dtype: the engine conforms every gradient. ``spare`` is ``g`` where that is an array which
nothing else holds, so that the derivative may write over it, and otherwise None.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from .._native import Op
from . import _gradients, _indexing, _kernels, _plans, _products
from ._kernels import are_large_floats
from ._table import define as _op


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
    if are_large_floats(x) and _kernels.are_short(x, axes) and out.size > 1:
        return _gradients.extreme(g, x, out, axes)
    ties = WHERE(NOT_EQUAL(x, x), True, EQUAL(x, _with_axes(out, axes, shape)))
    chosen = CAST(ties, _kernels.widened(g.dtype))
    return chosen * (_with_axes(g, axes, shape) / SUM(chosen, axes, True, shape))


def _log_sum_exp(g: Any, x: Any, out: Any, axes: Any, shape: Any) -> Any:
    return EXP(x - _with_axes(out, axes, shape)) * _with_axes(g, axes, shape)


def _variance(g: Any, x: Any, axes: Any, unbiased: bool) -> Any:
    shape, dtype = x.shape, _kernels.widened(g.dtype)
    count = max(math.prod(shape[i] for i in axes) - unbiased, 1)
    x, g = (value if value.dtype == dtype else CAST(value, dtype) for value in (x, g))
    centred = x - MEAN(x, axes, True, shape)
    centred *= _with_axes(g, axes, shape) * (2 / count)
    return centred


def _deviation(g: Any, x: Any, out: Any, axes: Any, unbiased: bool) -> Any:
    """Where all the elements are equal, the gradient is 0."""
    out = CAST(out, _kernels.widened(out.dtype))
    return _variance(g / (out + out + EQUAL(out, 0)), x, axes, unbiased)


def _if_greater(g: Any, x: Any, y: Any) -> Any:
    return WHERE(GREATER(x, y), g, WHERE(EQUAL(x, y), g * 0.5, 0))


def _if_less(g: Any, x: Any, y: Any) -> Any:
    return _if_greater(g, y, x)


def _power_base(g: Any, x: Any, y: Any, spare: Any) -> Any:
    # The derivative of x**0 is 0 at x = 0 too, where the formula gives 0 * inf.
    if isinstance(y, (int, float)):
        if y and are_large_floats(g, x):
            return _gradients.power(g, x, y, spare)
        return g * (y * x ** (y - 1 if y else 0))
    y = y if y.dtype == g.dtype else CAST(y, g.dtype)
    return g * y * x ** WHERE(EQUAL(x, 0) * EQUAL(y, 0), 0, y - 1)


def _power_exponent(g: Any, x: Any, out: Any) -> Any:
    if not isinstance(x, (int, float)) and x.dtype != g.dtype:
        x = CAST(x, g.dtype)
    return g * out * LOG(x + (x == 0))  # 0**y does not change with y


def _tanh(g: Any, out: Any, spare: Any) -> Any:
    if spare is not None and out.size > _kernels.BLOCK and are_large_floats(g, out):
        return _gradients.tanh(g, out)
    if out.dtype is not g.dtype:  # from an unpack hook; the steps below would round g to it
        out = CAST(out, g.dtype)
    damping = out * out
    damping *= g
    # No third array: this step is the peak of a deep network's memory.
    return np.subtract(g, damping, damping) if type(damping) is np.ndarray else g - damping


def _sigmoid(g: Any, out: Any, spare: Any) -> Any:
    return _gradients.sigmoid(g, out, spare) if are_large_floats(g, out) else g * out * (1 - out)


def _relu(g: Any, out: Any, spare: Any) -> Any:
    return _gradients.relu(g, out, spare) if are_large_floats(g, out) else WHERE(out > 0, g, 0)


def _softmax(g: Any, out: Any, axis: int, spare: Any) -> Any:
    if are_large_floats(g, out):
        return _gradients.softmax(g, out, axis, spare)
    return out * (g - SUM(g * out, (axis,), True, g.shape))


def _log_softmax(g: Any, out: Any, axis: int, spare: Any) -> Any:
    if are_large_floats(g, out):
        return _gradients.log_softmax(g, out, axis, spare)
    return g - EXP(out) * SUM(g, (axis,), True, g.shape)


def _concat(g: Any, position: int, axis: int, bounds: tuple[int, ...]) -> Any:
    part = slice(bounds[position - 2], bounds[position - 1])
    return INDEX(g, (*[slice(None)] * axis, part, ...), g.shape)


def _assigned(g: Any, index: Any) -> Any:
    picked = INDEX(g, index, g.shape)
    if any(isinstance(item, np.ndarray) for item in index):
        return WHERE(_indexing.last_writes(index, g.shape), picked, 0)
    return picked


def _same(g: Any) -> Any:
    return g


def _negated(g: Any, spare: Any) -> Any:
    return -g if spare is None else np.negative(g, spare)


def _times(g: Any, factor: Any, spare: Any) -> Any:
    return g * factor if spare is None else np.multiply(g, factor, spare)


def _over(g: Any, divisor: Any, spare: Any) -> Any:
    return g / divisor if spare is None else np.divide(g, divisor, spare)


def _divisor(g: Any, x: Any, y: Any, spare: Any) -> Any:
    return _negated(_over(_times(g, x / y, spare), y, spare), spare)


def _zero(g: Any) -> Any:
    return WHERE(np.zeros((), bool), g, 0)


# fmt: off
ADD = _op("add", "x y", np.add, "``x + y``.", linear=True, x=_same, y=_same)
SUBTRACT = _op("subtract", "x y", np.subtract, "``x - y``.", linear=True, x=_same, y=_negated)
# A product is not linear here: the other positions' zeros would turn an infinite factor into NaN.
MULTIPLY = _op("multiply", "x y", np.multiply, "``x * y``.",
               x=lambda g, y, spare: g * y if spare is None else np.multiply(g, y, spare),
               y=lambda g, x, spare: g * x if spare is None else np.multiply(g, x, spare))
DIVIDE = _op("divide", "x y", np.divide, "``x / y``.",
             x=lambda g, y, spare: _over(g, y, spare), y=_divisor)
FLOOR_DIVIDE = _op("floor_divide", "x y", np.floor_divide, "``x // y``. Its derivative is 0.",
                   x=_zero, y=_zero)
REMAINDER = _op("remainder", "x y", np.remainder, "``x % y``, which has the sign of ``y``.",
                x=_same, y=lambda g, x, y: -g * FLOOR_DIVIDE(x, y))
POWER = _op("pow", "x y", _kernels.power, "``x ** y``.", ufunc=np.power,
            x=_power_base, y=_power_exponent)
MAXIMUM = _op("maximum", "x y", np.maximum, "The larger of each pair. A tie shares the gradient.",
              x=_if_greater, y=_if_less)
MINIMUM = _op("minimum", "x y", np.minimum, "The smaller of each pair. A tie shares the gradient.",
              x=_if_less, y=_if_greater)
AT_LEAST = _op("clip", "x y", np.maximum,
               x=lambda g, x, y: WHERE(x < y, 0, g), y=lambda g, x, y: WHERE(x < y, g, 0))
AT_MOST = _op("clip", "x y", np.minimum,
              x=lambda g, x, y: WHERE(x > y, 0, g), y=lambda g, x, y: WHERE(x > y, g, 0))
WHERE: Op = _op("where", "mask x y", _kernels.where, plan=_plans.elementwise,
                x=lambda g, mask: WHERE(mask, g, 0), y=lambda g, mask: WHERE(mask, 0, g))

NEGATIVE = _op("negative", "x", np.negative, linear=True, x=_negated)
EXP = _op("exp", "x", np.exp, "e to the power of each element.",
          x=lambda g, out, spare: _times(g, out, spare))
LOG = _op("log", "x", np.log, "The natural logarithm.", x=lambda g, x, spare: _over(g, x, spare))
LOG1P = _op("log1p", "x", np.log1p, "``log(1 + x)``, exact for small ``x``.",
            x=lambda g, x: g / (1 + x))
SQRT = _op("sqrt", "x", np.sqrt, "The square root.", x=lambda g, out: g / (out + out))
RSQRT = _op("rsqrt", "x", lambda x: 1 / np.sqrt(x), "``1 / sqrt(x)``.", plan=_plans.elementwise,
            x=lambda g, out: g * out * out * (-0.5 * out))
SQUARE = _op("square", "x", np.square, "``x * x``.", x=lambda g, x: (g + g) * x)
ABS = _op("abs", "x", np.abs, "The absolute value. Its derivative at 0 is 0.",
          x=lambda g, x: g * SIGN(x))
SIN = _op("sin", "x", np.sin, "The sine.", x=lambda g, x: g * COS(x))
COS: Op = _op("cos", "x", np.cos, "The cosine.", x=lambda g, x: -g * SIN(x))
TANH = _op("tanh", "x", np.tanh, "The hyperbolic tangent.", x=_tanh)
SIGMOID = _op("sigmoid", "x", _kernels.sigmoid, "``1 / (1 + exp(-x))``, without overflow.",
              plan=_plans.elementwise, x=_sigmoid)
RELU = _op("relu", "x", _kernels.relu, "``maximum(x, 0)``. Its derivative at 0 is 0.",
           plan=_plans.elementwise, x=_relu)
SIGN: Op = _op("sign", "x", np.sign, "-1, 0 or 1. Its derivative is 0.", x=_zero)
FLOOR = _op("floor", "x", np.floor, "Round down. Its derivative is 0.", x=_zero)
CEIL = _op("ceil", "x", np.ceil, "Round up. Its derivative is 0.", x=_zero)
ROUND = _op("round", "x decimals", _kernels.rounded,
            "Round to the nearest, and a half to the even. Its derivative is 0.",
            plan=_plans.elementwise, x=_zero)
CAST = _op("cast", "x dtype", lambda x, dtype: x.astype(dtype), plan=_plans.elementwise, x=_same)
CLONE = _op("clone", "x", lambda x: x.copy(), plan=_plans.elementwise, linear=True, x=_same)

EQUAL = _op("equal", "x y", np.equal, "``x == y``.")
NOT_EQUAL = _op("not_equal", "x y", np.not_equal, "``x != y``.")
LESS = _op("less_than", "x y", np.less, "``x < y``.")
LESS_EQUAL = _op("less_equal", "x y", np.less_equal, "``x <= y``.")
GREATER = _op("greater_than", "x y", np.greater, "``x > y``.")
GREATER_EQUAL = _op("greater_equal", "x y", np.greater_equal, "``x >= y``.")
IS_NAN = _op("isnan", "x", np.isnan, "Whether each element is a NaN.")
IS_INFINITE = _op("isinf", "x", np.isinf, "Whether each element is an infinity, of either sign.")
IS_FINITE = _op("isfinite", "x", np.isfinite, "Whether each element is neither NaN nor infinite.")
AND = _op("bitwise_and", "x y", np.bitwise_and)
OR = _op("bitwise_or", "x y", np.bitwise_or)
INVERT = _op("bitwise_not", "x", np.invert)

# Both operands have two axes or more. CONTRACT does the same, and more, for a few microseconds.
MATMUL = _op("matmul", "x y", np.matmul, plan=_plans.matmul,
             x=lambda g, y: g @ SWAP_LAST(y), y=lambda g, x: SWAP_LAST(x) @ g)
CONTRACT: Op = _op("matmul", "x y spec", _products.contract, plan=_plans.product,
                   x=lambda g, y, spec: CONTRACT(g, y, spec[::-1]),
                   y=lambda g, x, spec: CONTRACT(x, g, (spec[0], spec[2], spec[1])))

# In all that follows, `shape` is the shape of x.
SUM = _op("sum", "x axes keep shape", _kernels.total, "The sum over some axes, or all.",
          plan=_plans.reduction, linear=True, x=_sum)
MEAN = _op("mean", "x axes keep shape", lambda x, axes, keep, _: x.mean(axes, keepdims=keep),
           "The mean over some axes, or all.", plan=_plans.mean, linear=True, average=True, x=_mean)
MAX = _op("max", "x axes keep shape", partial(_kernels.extreme, np.maximum),
          "The largest element over some axes, or all. Ties share the gradient.",
          plan=_plans.extreme, merge=np.maximum, x=_extreme)
MIN = _op("min", "x axes keep shape", partial(_kernels.extreme, np.minimum),
          "The smallest element over some axes, or all. Ties share the gradient.",
          plan=_plans.extreme, merge=np.minimum, x=_extreme)
ANY = _op("any", "x axes keep shape", lambda x, axes, keep, _: x.any(axes, keepdims=keep),
          "Whether any element is true, over some axes or all.",
          plan=_plans.reduction, merge=np.logical_or)
ALL = _op("all", "x axes keep shape", lambda x, axes, keep, _: x.all(axes, keepdims=keep),
          "Whether every element is true, over some axes or all.",
          plan=_plans.reduction, merge=np.logical_and)
LOGSUMEXP = _op("logsumexp", "x axes keep shape", _kernels.log_sum_exp,
                "``log(sum(exp(x)))`` over some axes or all, without overflow.",
                plan=_plans.whole_reduction, x=_log_sum_exp)
VAR = _op("var", "x axes keep unbiased", _kernels.variance,
          "The variance over some axes, or all. ``unbiased`` divides by one less than the count.",
          plan=_plans.whole_reduction, x=_variance)
STD = _op("std", "x axes keep unbiased", _kernels.deviation, "The square root of ``var``.",
          plan=_plans.whole_reduction, x=_deviation)
ARGMAX = _op("argmax", "x axis keep", lambda x, axis, keep: x.argmax(axis, keepdims=keep),
             "The position of the first largest element along an axis, or in the flattened tensor.",
             plan=_plans.search)
ARGSORT = _op("argsort", "x axis descending", _indexing.sorting_order, plan=_plans.along_axis)
SOFTMAX = _op("softmax", "x axis", _kernels.softmax,
              "``exp(x)``, scaled to sum to one along an axis.", plan=_plans.along_axis, x=_softmax)
LOG_SOFTMAX = _op("log_softmax", "x axis", _kernels.log_softmax,
                  "``log(softmax(x))``, without underflow.", plan=_plans.along_axis, x=_log_softmax)
CUMSUM: Op = _op("cumsum", "x axis reverse", _kernels.running_total, plan=_plans.along_axis,
                 x=lambda g, axis, reverse: CUMSUM(g, axis, not reverse))
TRIL: Op = _op("tril", "x diagonal", np.tril, "Each matrix, with zeros above a diagonal.",
               plan=_plans.each_matrix, x=lambda g, diagonal: TRIL(g, diagonal))
TRIU: Op = _op("triu", "x diagonal", np.triu, "Each matrix, with zeros below a diagonal.",
               plan=_plans.each_matrix, x=lambda g, diagonal: TRIU(g, diagonal))

RESHAPE: Op = _op("reshape", "x to shape", lambda x, to, _: x.reshape(to),
                  plan=_plans.reshape, view=True, x=lambda g, shape: RESHAPE(g, shape, g.shape))
TRANSPOSE: Op = _op("transpose", "x order", lambda x, order: x.transpose(order),
                    plan=_plans.transpose, view=True,
                    x=lambda g, order: TRANSPOSE(g, tuple(map(order.index, range(len(order))))))
SWAP_LAST: Op = _op("transpose", "x", operator.attrgetter("mT"),
                    plan=_plans.swap_last, view=True, x=lambda g: SWAP_LAST(g))
EXPAND = _op("expand", "x to", _kernels.expand, plan=_plans.expand, x=_same)
INDEX = _op("index", "x index shape", lambda x, index, _: x[index], plan=_plans.index, view=True,
            x=lambda g, index, shape: SCATTER(g, index, shape))
SCATTER: Op = _op("scatter", "x index to", _indexing.scatter, plan=_plans.scatter,
                  x=lambda g, index: INDEX(g, index, g.shape))
TAKE = _op("index", "x ids axis shape", _indexing.take, plan=_plans.take,
           x=lambda g, ids, axis, shape: PUT(g, ids, axis, shape))
PUT: Op = _op("scatter", "x ids axis to", _indexing.put, plan=_plans.put,
              x=lambda g, ids, axis: TAKE(g, ids, axis, g.shape))
TAKE_ALONG = _op("take_along_axis", "x ids axis shape", _indexing.take_along,
                 plan=_plans.take_along,
                 x=lambda g, ids, axis, shape: PUT_ALONG(g, ids, axis, shape))
PUT_ALONG: Op = _op("scatter", "x ids axis to", _indexing.put_along, plan=_plans.put_along,
                    x=lambda g, ids, axis: TAKE_ALONG(g, ids, axis, g.shape))
ASSIGN: Op = _op("assign", "x values index", _indexing.assign, plan=_plans.assign,
                 x=lambda g, index: ASSIGN(g, 0, index), values=_assigned)
# Part i lies between bounds[i] and bounds[i + 1].
CONCAT = _op("concat", "axis bounds *parts", lambda axis, _, *parts: np.concatenate(parts, axis),
             plan=_plans.concat, parts=_concat)
# fmt: on
