"""Guards and a specialised function, on tensors that other threads are changing."""

from collections.abc import Callable

import numpy as np

import pyobjpreserve.tensor as pt
from pyobjpreserve.guards import GuardGroup, IdMatchGuard, ValueMatchGuard, guard_for, specialize

from ..scenario import Run, scenario

SIZES = range(1, 7)


@scenario
def guards_under_change(run: Run) -> None:
    """Check guards while other threads flip stop_gradient and release data."""

    def fresh(size: int) -> pt.Tensor:
        return pt.to_tensor(np.ones(size))

    tensors = {size: fresh(size) for size in SIZES}
    wholes = {size: guard_for(tensors[size]) for size in SIZES}
    forms = {size: GuardGroup(wholes[size].guards[:2]) for size in SIZES}  # dtype and shape
    zeros = {size: ValueMatchGuard(tensors[size] * 0) for size in SIZES}
    finished: list[int] = []
    rounds = max(run.iterations // 3, 1)

    @specialize(maxsize=4)
    def length(tensor: pt.Tensor) -> Callable[[pt.Tensor], int]:
        size = tensor.shape[0]
        return lambda tensor: size

    def check(index: int) -> None:
        random = run.random(index)
        try:
            for _ in range(rounds):
                size = random.choice(SIZES)
                tensor = tensors[size]
                identity = IdMatchGuard(tensor)
                for other in SIZES:
                    assert forms[other].check(tensor) == (other == size)
                    assert other == size or not wholes[other].check(tensor)
                miss = wholes[size].explain(tensor)
                assert miss is None or miss.found == "stop_gradient=False", miss
                assert not zeros[size].check(tensor)
                assert identity.check(tensor) and not identity.check(fresh(size))
                assert length(tensor) == size
        finally:
            finished.append(index)

    def flip() -> None:
        while len(finished) < run.threads:
            for size in SIZES:
                tensor = tensors[size]
                tensor.stop_gradient = not tensor.stop_gradient

    def release() -> None:
        while len(finished) < run.threads:
            for size in SIZES:
                tensors[size].release_data()
                tensors[size] = fresh(size)

    run.on_threads(check, flip, release)
    info = length.cache_info()
    assert info.hits + info.misses == run.threads * rounds, info
    assert info.currsize <= info.maxsize, info
