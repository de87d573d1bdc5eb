"""Bindings of real C libraries, in Python alone. docs/handles.md explains their patterns."""
