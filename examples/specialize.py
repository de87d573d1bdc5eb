"""Plan an einsum once for each set of shapes, instead of on every call.

NumPy can search for the cheapest order in which to contract several arrays. For small arrays the
search costs more than the arithmetic, and its answer depends only on the shapes.
"""

import timeit
from functools import partial

import numpy as np

from pyobjpreserve.guards import specialize


def plan_each_time(formula, *arrays):
    return np.einsum(formula, *arrays, optimize="optimal")


@specialize
def plan_once(formula, *arrays):
    path, _ = np.einsum_path(formula, *arrays, optimize="optimal")
    return lambda formula, *arrays: np.einsum(formula, *arrays, optimize=path)


def main():
    random = np.random.default_rng(0)
    formula = "ab,bc,cd,de,ef,fg->ag"
    for batch in 4, 64:
        sizes = [batch, 32, 8, 48, 16, 24, 10]
        arrays = [random.normal(size=sizes[i : i + 2]) for i in range(6)]
        calls = [partial(function, formula, *arrays) for function in (plan_each_time, plan_once)]
        np.testing.assert_allclose(calls[0](), calls[1]())
        rounds = [[timeit.timeit(call, number=3) / 3 for call in calls] for _ in range(7)]
        before, after = np.median(rounds, axis=0) * 1e6
        print(
            f"batch {batch}: {before:.0f} us planning each time, {after:.0f} us specialised "
            f"({before / after:.1f} times as fast)"
        )
    print(plan_once.cache_info())


if __name__ == "__main__":
    main()
