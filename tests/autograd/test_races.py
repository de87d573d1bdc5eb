"""Threads that share tensors and graphs, in short passes of the stress scenarios."""

import pytest

from stress.scenario import Run
from stress.scenarios import autograd

SHORT = Run(threads=3, iterations=200, seed=0)
once = pytest.mark.iterations(1)


@once
def test_passes_into_shared_leaves_sum_exactly():
    autograd.autograd_shared_leaves(SHORT)


@once
def test_passes_share_a_retained_graph():
    autograd.autograd_retained_graph(SHORT)


@once
def test_one_pass_spends_a_graph_that_is_not_retained():
    autograd.autograd_spent_graph(SHORT)


@once
def test_grads_and_hooks_may_be_set_during_a_pass():
    autograd.autograd_grad_setters(SHORT)


@once
def test_racing_writes_all_count():
    autograd.autograd_writers(SHORT)


@once
def test_a_reader_sees_the_history_before_a_write_or_after():
    autograd.autograd_write_and_read(SHORT)


@once
def test_releases_may_race_readers_and_passes():
    autograd.autograd_releases(SHORT)


@once
@pytest.mark.thread_unsafe(reason="drives the collector")
def test_graphs_pass_between_threads():
    autograd.autograd_handover(SHORT)
