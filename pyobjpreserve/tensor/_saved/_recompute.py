"""Trading memory for time: save nothing of a function's insides, and run it again in backward.

The function is recorded as usual, so gradients reach whatever it used, by any route. Only its saved
tensors are replaced, by their numbers. The first that backward needs runs the function again, and
the second run's saved tensors stand in for the first's.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native, _nests
from .._graph import _hooks, _modes
from .._graph._packing import ChangedInPlace, Packed, exact, this_pass
from .._ops import _random
from .._tensor import Tensor
from ._inputs import GUARD, FirstRun, SecondRun

_PADDLE_OPTIONS = ("use_reentrant", "preserve_rng_state")  # either value is served alike
_SAMPLES = 8


def recompute[T](fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``fn(*args, **kwargs)``, keeping only its inputs until backward runs it again.

    It must compute the same both times; ``is_recomputing()`` tells the runs apart. Our random draws
    are replayed, and tensors that it reads from closures, attributes or globals are held, and
    refilled if they are released meanwhile.
    """
    if not callable(fn):
        raise TypeError(f"recompute() needs a function, not {type(fn).__name__}")
    for option in _PADDLE_OPTIONS:
        if option in kwargs and not _has_parameter(fn, option):
            del kwargs[option]
    if not _native.is_grad_enabled():
        return fn(*args, **kwargs)
    result: T = _Segment(fn).record(args, kwargs)
    return result


def _has_parameter(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # it has no signature
        return False


class _Segment:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.name = f"recompute({getattr(fn, '__name__', type(fn).__name__)})"
        self.draws = _random.position()
        self.arguments: dict[int | str, Any] = {}
        self.first = FirstRun()
        self.samples: list[NDArray[Any]] = []  # of each tensor that the first run saved
        self.recording, self.wrote_to_packed = True, False

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = _modes.current()
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self.arguments = _frozen(given)
        originals = given.copy()
        if state.hooks:
            self._pack_activations(given, state.hooks[-1])
        self.first.begin(_nests.tensors_in(given))
        aliases = [value for key, value in given.items() if value is not originals[key]]
        versions = [alias.inplace_version for alias in aliases]
        settings = {
            "hooks": (*state.hooks, (self._number, self._saved)),
            "readers": (*state.readers, self.first),
        }
        try:
            return _modes.call_with(settings, self._call, given)
        finally:
            self.recording = False
            self.first.end()
            self.wrote_to_packed = any(
                alias.inplace_version > version
                for alias, version in zip(aliases, versions, strict=True)
            )
            for key, original in originals.items():
                if given[key] is not original:
                    _pass_back(given[key], original)

    def _pack_activations(self, given: dict[int | str, Any], hooks: _modes.Hooks) -> None:
        """Let the enclosing hooks keep those arguments that an alias can stand in for."""
        done: dict[int, tuple[Tensor, Packed]] = {}
        for key, value in given.copy().items():
            if _is_plain_activation(value):
                if id(value) not in done:
                    value._check_history()  # an alias would pass for up to date
                    origin = value._origin()
                    done[id(value)] = (
                        value._alias(origin, True),
                        Packed(value._alias(origin), hooks),
                    )
                given[key], self.arguments[key] = done[id(value)]
                _retain_like(given[key], value)

    def _call(self, given: dict[int | str, Any]) -> Any:
        args = [value for key, value in given.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        return _native.call_with_grad(True, self.fn, *args, **kwargs)

    def _number(self, tensor: Tensor) -> int:
        self.first.saved(tensor)
        self.samples.append(_sample(tensor))
        return len(self.samples) - 1

    @exact
    def _saved(self, number: int) -> Tensor:
        scratch = {} if this_pass.scratch is None else this_pass.scratch
        replays = scratch.get(_Segment)
        if replays is None:
            replays = scratch[_Segment] = weakref.WeakKeyDictionary()
        if number not in replays.get(self, ()):
            replays[self] = self._replay()
        saved: dict[int, tuple[Tensor, int]] = replays[self]
        tensor, version = saved.pop(number)
        if tensor.has_data and tensor.inplace_version != version:
            raise ChangedInPlace(version, tensor.inplace_version)
        return tensor

    def _replay(self) -> dict[int, tuple[Tensor, int]]:
        self.first.restore(self.name)
        packed = {id(v): v for v in self.arguments.values() if isinstance(v, Packed)}
        unpacked = {key: value.unpack(self.name) for key, value in packed.items()}
        if self.wrote_to_packed:  # the second run would start from other values, or skip the write
            raise RuntimeError(f"{self.name} changed an argument in place: clone() it first")
        given = {k: unpacked.get(id(v), v) for k, v in _frozen(self.arguments).items()}
        saved: dict[int, tuple[Tensor, int]] = {}
        samples: list[NDArray[Any]] = []

        def keep(tensor: Tensor) -> Tensor:
            alias = tensor._alias()
            samples.append(_sample(alias))
            saved[len(saved)] = alias, tensor.inplace_version
            return alias

        second = SecondRun(self.first, self.name)
        for tensor in _nests.tensors_in(given):
            second.read(tensor, False)
        settings = {"hooks": ((keep, lambda alias: alias),), "readers": (second,), "replay": second}
        _random.drawing_from(self.draws, _modes.call_with, settings, self._call, given)
        for read in second.unread.values():
            raise self._differs(f"did not read {read.tensor.name} again")
        count = len(self.samples)
        if len(saved) < count or (len(saved) > count and not self.recording):
            raise self._differs(f"saved {len(saved)} tensors, and the first {count}")
        # The hooks that packed an argument may have rounded it.
        if not packed and not all(map(_agree, self.samples, samples)):
            raise self._differs("computed other values")
        return saved

    def _differs(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"the second run of {self.name} {how}: the function must do the same each time, so "
            "pass whatever is rebound or switched after the call as an argument, and " + GUARD
        )


def _sample(tensor: Tensor) -> NDArray[Any]:
    """A few elements: enough to notice a changed loop variable, or draws that are not replayed."""
    # Squeezed, since flat takes at most 32 axes.
    array = tensor._peek_array().squeeze() if tensor.has_data and tensor.size else np.empty(0)
    return array.flat[:: array.size // _SAMPLES | 1]


def _agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Up to rounding, since a threaded sum need not give the same bits twice."""
    if first.tobytes() == second.tobytes():
        return True
    with np.errstate(all="ignore"):
        scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
        return first.shape == second.shape and np.allclose(first, second, 0, scale / 500, True)


def _is_plain_activation(value: Any) -> bool:
    if type(value) is not Tensor or value.is_leaf or not value.has_data:
        return False
    return _hooks.PRIVATE.issuperset(vars(value).copy())


def _retain_like(tensor: Tensor, model: Tensor) -> None:
    if model._retained_in is not None and tensor.requires_grad:
        tensor.retain_grads()


def _pass_back(alias: Tensor, original: Tensor) -> None:
    """What the function asked of an argument's gradient holds for the caller's tensor."""
    _retain_like(original, alias)
    _retain_like(alias, original)  # the function may have returned it
    if alias.stop_gradient:
        original.stop_gradient = True


def _frozen(value: Any) -> Any:
    """Arrays, lists and dicts as they are now, in case the caller or the function changes them."""
    things = list(_nests.walk(value))
    copies = {id(thing): thing.copy() for thing in things if type(thing) in (list, dict)}
    for thing in things:
        if type(thing) is np.ndarray:
            copies[id(thing)] = thing.copy("K")
        elif type(thing) is tuple:
            copies[id(thing)] = tuple(copies.get(id(item), item) for item in thing)
    for copy in copies.values():
        if type(copy) in (list, dict):
            for key in range(len(copy)) if type(copy) is list else copy:
                copy[key] = copies.get(id(copy[key]), copy[key])
    return copies[id(value)]
