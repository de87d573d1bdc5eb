"""Compare speed and memory with the peers, in interleaved rounds."""

import argparse
import platform
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import (
    calls,
    chart,
    guards,
    handles,
    heaps,
    memory,
    models,
    objects,
    peers,
    pipeline,
    scaling,
    tensors,
)
from .measure import FULL, HEADING, QUICK

# The collector goes first: PyTorch would add to its heap.
TABLES = {
    "collector": objects.run_collector,
    "objects": objects.run,
    "heaps": heaps.run,
    "handles": handles.run,
    "calls": calls.run,
    "tensors": tensors.run,
    "models": models.run,
    "guards": guards.run,
    "scaling": scaling.run,
    "memory": memory.run,
    "pipeline": pipeline.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(TABLES), help="default: all")
    parser.add_argument("--peers", action="store_true", help="install the peers first (6 GB)")
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the ratios to a file")
    options = parser.parse_args()
    if options.peers:
        peers.install()
    parts = options.parts or TABLES

    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()}")
    print(HEADING)
    rows = []
    for name, run in TABLES.items():
        for row in run(QUICK if options.quick else FULL) if name in parts else ():
            if options.quick:  # the targets are for the full sizes
                row = replace(row, at_most=None, at_least=None)
            print(row, flush=True)
            rows.append(row)
    print("The GIL was", "on" if sys._is_gil_enabled() else "off")
    if options.chart:
        options.chart.write_text(chart.draw(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
