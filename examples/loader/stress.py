"""Share, abandon and collect loaders while their data is released, and check for leaks."""

import argparse
import gc
import time

import numpy as np
from loader import Loader

import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import assert_no_leaks, race

ROWS = np.arange(1000 * 16, dtype="f4").reshape(1000, 16)


def one_pass(seed: int) -> int:
    features, labels = pt.to_tensor(ROWS), pt.to_tensor(np.arange(len(ROWS)))
    shared = Loader(features, labels, 4, seed=seed, threads=3)
    seen: list[int] = []

    def consume() -> None:
        for x, y in shared:
            assert np.array_equal(x.numpy(), ROWS[y.numpy()])
            seen.extend(y.tolist())

    def abandon() -> None:
        for _ in range(10):
            try:
                loader = Loader(features, labels, 8)
            except RuntimeError as error:
                assert "released" in str(error)
                return
            x, y = next(loader)
            assert np.array_equal(x.numpy(), ROWS[y.numpy()])
            loader.batch, x.loader = x, loader  # a cycle, so the collector stops its threads

    def release() -> None:
        time.sleep(seed % 3 / 1000)
        features.release_data()
        filler = [pt.full(ROWS.shape, -1.0) for _ in range(4)]  # takes any memory that was freed
        gc.collect()
        del filler

    race(consume, consume, abandon, release)
    assert sorted(seen) == list(range(len(ROWS)))
    return len(seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    deadline = time.monotonic() + parser.parse_args().seconds
    with assert_no_leaks():
        rows = one_pass(0)
        while time.monotonic() < deadline:
            rows += one_pass(rows)
    print(f"{rows} rows came once each, and nothing leaked")
