"""The mutation runs take too long for CI, but their table must keep up with the code."""

import pytest

from verify.mutations import ROOT, read_table


@pytest.mark.parametrize("mutation", read_table(), ids=lambda mutation: mutation.name)
def test_each_mutation_has_one_place_to_apply(mutation):
    assert (ROOT / mutation.file).read_text(encoding="utf-8").count(mutation.old) == 1
