"""What the packages that build on tensors need beyond the public names.

``distributed`` and ``guards`` import nothing else that is private from ``tensor``, so the rest of
it can be rearranged freely as long as these names keep their meaning.
"""

from ._convert import is_tensor
from ._engine import note_replicated
from ._graph._helpers import this_thread
from ._native import Op, adopt, adopt_view, made_since, now
from ._ops import _random as random_stream
from ._ops._plans import Labels, Plan
from ._ops._table import SHARDING, Sharding
from ._warning import warn

type Moment = tuple[int, int]

__all__ = [
    "SHARDING",
    "Labels",
    "Moment",
    "Op",
    "Plan",
    "Sharding",
    "adopt",
    "adopt_view",
    "is_tensor",
    "made_since",
    "note_replicated",
    "now",
    "random_stream",
    "this_thread",
    "warn",
]
