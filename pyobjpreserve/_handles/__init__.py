"""The Python side of handles. Their life is in c/handles."""

from ._exit import expect_user_data
from ._handle import Handle, describe_pointer

__all__ = ["Handle", "describe_pointer", "expect_user_data"]
