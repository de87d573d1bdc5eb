"""Bindings of real C libraries, in Python alone. docs/bind.md explains their patterns."""
