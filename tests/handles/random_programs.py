"""Running seeded programs of random steps, each against its own model."""

import gc
import os
import random


def reach(start, successors):
    found = list(start)
    for each in found:
        found += [other for other in successors(each) if other not in found]
    return found


def run_programs(make, steps):
    """A program has step(name), check(), its borrows with end_borrow(), and check_the_end()."""
    gc.freeze()  # so that each collection is quick
    try:
        for seed in range(int(os.environ.get("POBJ_SEEDS", "60"))):
            program, history = make(chance := random.Random(seed)), []
            for _ in range(70):
                history.append(chance.choice(steps))
                program.step(history[-1])
                program.check()
            while program.borrows:
                program.end_borrow()
            program.check_the_end()
    except AssertionError as error:
        error.add_note(f"seed {seed}, after {history}")
        raise
    finally:
        gc.unfreeze()
