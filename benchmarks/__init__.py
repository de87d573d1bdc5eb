"""Benchmarks: ``./dev bench --help``."""

import os

# Before NumPy loads: every figure is for one BLAS thread.
for _variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"
