"""Seeing which native objects are alive, where they were made and what holds them."""

from ._census import LiveObjects, live_objects
from ._dot import to_dot
from ._holders import why_alive
from ._sites import tracking

__all__ = ["LiveObjects", "live_objects", "to_dot", "tracking", "why_alive"]
