"""Guards test assumptions about a value; ``specialize`` reuses work while they hold."""

from ._arrays import (
    DtypeMatchGuard,
    ShapeMatchGuard,
    StopGradientMatchGuard,
    TensorDistMetaMatchGuard,
)
from ._groups import CallGuard, GuardGroup, guard_for
from ._guard import Guard, Miss
from ._objects import (
    IdMatchGuard,
    InstanceCheckGuard,
    LambdaGuard,
    LengthMatchGuard,
    TypeMatchGuard,
)
from ._specialize import specialize
from ._values import AttributeMatchGuard, ValueMatchGuard

__all__ = [
    "AttributeMatchGuard",
    "CallGuard",
    "DtypeMatchGuard",
    "Guard",
    "GuardGroup",
    "IdMatchGuard",
    "InstanceCheckGuard",
    "LambdaGuard",
    "LengthMatchGuard",
    "Miss",
    "ShapeMatchGuard",
    "StopGradientMatchGuard",
    "TensorDistMetaMatchGuard",
    "TypeMatchGuard",
    "ValueMatchGuard",
    "guard_for",
    "specialize",
]
