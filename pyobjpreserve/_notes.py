"""Saying where a user's exception was raised, without replacing it by one of our own."""

import contextlib


def add_note(error: BaseException, note: str) -> None:
    """Also for an exception that refuses assignment, as a frozen dataclass does."""
    vars(error).setdefault("__notes__", [])
    with contextlib.suppress(TypeError):  # its __notes__ is not a list
        BaseException.add_note(error, note)
