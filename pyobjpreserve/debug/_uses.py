"""Explaining what holds off the `free` of a handle."""

from collections.abc import Iterator

from .. import _runtime
from ._names import object_name

_MAX_REASONS = 5


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}s" if number > 1 else f"a {thing}"


def _reasons(handle: _runtime.HandleBase) -> Iterator[str]:
    found, seen = [handle], {id(handle)}
    for each in found:
        views, borrows, calls, last_call, is_due = _runtime.count_uses(each)
        whom = "it" if each is handle else object_name(each)
        if views:
            yield f"{_count(views, 'view')} of the memory of {whom}, from bind.view()"
        if borrows:
            yield f"{_count(borrows, 'borrow')} of {whom}"
        if calls:
            yield f"{_count(calls, 'declared call')} on {whom}; the latest was {last_call}()"
        if is_due:
            yield f"the thread that is to free {whom}, which has its lock or created it"
        if each is not handle and each._open_address():
            yield f"{whom}, which holds it or is owned by it, and is open"
        for other in _runtime.waits_for(each) or ():
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                found.append(other)


def what_holds_off_free(obj: object) -> list[str]:
    """Return the lines that ``why_alive`` adds for a handle."""
    if not issubclass(type(obj), _runtime.HandleBase):
        return []
    reasons = [f"- {reason}" for reason in _reasons(obj)]  # type: ignore[arg-type]
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"- {len(reasons) - _MAX_REASONS} more"]
    return ["Its free is held off by:", *reasons] if reasons else []
