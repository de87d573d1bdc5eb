"""The memory behind tensors."""

from .._object import Object
from . import _native


class Storage(Object, native="pyobjpreserve.Storage"):
    """The memory that a tensor and its aliases share."""

    __module__ = "pyobjpreserve.tensor"

    @property
    def nbytes(self) -> int:
        """Its size."""
        return _native.storage_facts(self)[1]

    def __repr__(self) -> str:
        return f"<Storage of {self.nbytes} bytes at {id(self):#x}>"
