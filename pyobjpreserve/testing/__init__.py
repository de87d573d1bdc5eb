"""Helpers for finding races and leaks in your own tests."""

from ._race import race

__all__ = ["race"]
