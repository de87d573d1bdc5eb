"""Helpers for finding races and leaks in your own tests."""

from ._audit import audit
from ._leaks import assert_no_leaks
from ._race import race

__all__ = ["assert_no_leaks", "audit", "race"]
