"""Carrying a rank's result or exception to other processes."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
import traceback
from typing import Any, cast

from .._notes import add_note
from ..tensor import Tensor
from ._link import Outcome


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_leaf:  # its history stays behind
            return value.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, BaseException) and _is_frozen(value):
            held = {f.name: getattr(value, f.name) for f in dataclasses.fields(cast(Any, value))}
            return _restore, (type(value), value.args, vars(value) | held)
        return NotImplemented


def _is_frozen(error: BaseException) -> bool:
    return getattr(getattr(error, "__dataclass_params__", None), "frozen", False)


def _restore(kind: type[BaseException], args: Any, state: dict[str, Any]) -> BaseException:
    """A frozen dataclass refuses the assignments that pickle would make."""
    error = kind.__new__(kind, *args)
    for name, value in state.items():
        object.__setattr__(error, name, value)
    return error


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack(outcome: Outcome) -> tuple[Outcome, bytes]:
    """The outcome, which becomes a failure if its value cannot be pickled, and its bytes."""
    error = outcome.error
    if error is None:
        try:
            return outcome, _dumps((outcome.value, None))
        except Exception as refusal:
            add_note(refusal, "under mpiexec, a rank's result is pickled for the other ranks")
            return pack(Outcome(error=refusal))
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = _dumps(error)
    lineage = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    report = traceback.TracebackException.from_exception(error)
    facts = pickled, lineage, str(report), "".join(report.format()), outcome.is_consequence
    return outcome, _dumps((None, facts))


def unpack(data: memoryview) -> Outcome:
    try:
        value, facts = pickle.loads(data)
    except Exception as refusal:
        add_note(refusal, "under mpiexec, a rank's result is pickled for the other ranks")
        return Outcome(error=refusal)
    if facts is None:
        return Outcome(value)
    pickled, lineage, message, trace, is_consequence = facts
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = _lookalike(lineage, message)
    add_note(error, f"in another process:\n{trace.rstrip()}")
    return Outcome(None, error, is_consequence)


def _lookalike(lineage: list[tuple[str, str]], message: str) -> BaseException:
    """For an exception that does not survive pickling, such as one of a local class.

    The ranks run one program, so its class is most likely here too; else the nearest base serves.
    """
    kinds: list[type[BaseException]] = [BaseException]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    known = {(kind.__module__, kind.__qualname__): kind for kind in kinds}
    for name in lineage:
        with contextlib.suppress(Exception):
            error = known[name].__new__(known[name])
            error.args = (message,)
            str(error)  # fails if it needs attributes that __init__ would have set
            return error
    return RuntimeError(message)
