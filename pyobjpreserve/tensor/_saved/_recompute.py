"""Trading memory for time: save nothing of a function's insides, and run it again in backward.

The function is recorded as usual, so gradients reach whatever it used, by any route. Only its saved
tensors are replaced, by their numbers. The first that backward needs runs the function again, and
the second run's saved tensors stand in for the first's.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native, _nests
from .._graph import _hooks, _modes
from .._ops import _random
from .._storage import Storage
from .._tensor import Tensor
from ._packing import ChangedInPlace, Packed, exact, this_pass

_SAMPLES = 8
_FROZEN_DEPTH = 64


def recompute[T](fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``fn(*args, **kwargs)``, keeping only its inputs until backward runs it again.

    It must do the same both times. Our random draws are replayed, and tensors that it reads from
    closures, attributes or globals are held, and refilled if they are released meanwhile.
    """
    if not callable(fn):
        raise TypeError(f"recompute() needs a function, not {type(fn).__name__}")
    if not _native.is_grad_enabled():
        return fn(*args, **kwargs)
    result: T = _Segment(fn).record(args, kwargs)
    return result


class _Read(NamedTuple):
    """A tensor from outside the function, as it was when first read."""

    tensor: Tensor
    storage: Storage
    version: int
    stop_gradient: bool


def _note_read(reads: dict[int, _Read], began: int, tensor: Tensor) -> None:
    if id(tensor) not in reads and not _native.made_since(tensor, began):
        storage = tensor._peek_storage()
        if storage is not None:
            reads[id(tensor)] = _Read(tensor, storage, tensor.inplace_version, tensor.stop_gradient)


class _Segment:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.name = f"recompute({getattr(fn, '__name__', type(fn).__name__)})"
        self.draws = _random.position()
        self.arguments: dict[int | str, Any] = {}
        self.reads: dict[int, _Read] = {}
        self.samples: list[NDArray[Any]] = []  # of each tensor that the first run saved
        self.recording = True

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = _modes.current()
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self.arguments = _frozen(given, {})
        began = _native.next_serial()
        originals = given.copy()
        if state.hooks:
            self._pack_activations(given, state.hooks[-1])
        reader = functools.partial(_note_read, self.reads, began)
        for tensor in _nests.tensors_in(given):
            reader(tensor)
        settings = {
            "hooks": (*state.hooks, (self._number, self._saved)),
            "readers": (*state.readers, reader),
        }
        try:
            return _modes.call_with(settings, self._call, given)
        finally:
            self.recording = False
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
        reads = self.reads.copy()
        for read in reads.values():
            self._restore(read)
        packed = {id(v): v for v in self.arguments.values() if isinstance(v, Packed)}
        unpacked = {key: value.unpack(self.name) for key, value in packed.items()}
        versions = [tensor.inplace_version for tensor in unpacked.values()]
        given = {k: unpacked.get(id(v), v) for k, v in _frozen(self.arguments, {}).items()}
        unread = set(reads).difference(map(id, _nests.tensors_in(given)))
        saved: dict[int, tuple[Tensor, int]] = {}
        samples: list[NDArray[Any]] = []

        def keep(tensor: Tensor) -> Tensor:
            alias = tensor._alias()
            samples.append(_sample(alias))
            saved[len(saved)] = alias, tensor.inplace_version
            return alias

        began = _native.next_serial()
        readers: list[Callable[[Tensor], None]] = [lambda tensor: unread.discard(id(tensor))]
        ahead: dict[int, _Read] = {}
        if self.recording:  # a pass inside the function: this run overtakes the first
            readers.append(functools.partial(_note_read, ahead, began))
        settings = {
            "hooks": ((keep, lambda alias: alias),),
            "readers": tuple(readers),
            "replay_began": began,
        }
        with _random.drawing_from(self.draws):
            _modes.call_with(settings, self._call, given)
        for read in ahead.values():
            self._check_unwritten(read)  # or the first run would go on to write again
        for tensor, version in zip(unpacked.values(), versions, strict=True):
            if tensor.inplace_version > version:  # the hooks may give the next run that memory
                raise RuntimeError(f"{self.name} changed an argument in place: clone() it first")
        if unread:
            raise self._differs(f"did not read {reads[unread.pop()].tensor.name} again")
        count = len(self.samples)
        if len(saved) < count or (len(saved) > count and not self.recording):
            raise self._differs(f"saved {len(saved)} tensors, and the first {count}")
        # The hooks that packed an argument may have rounded it.
        if not packed and not all(map(_agree, self.samples, samples)):
            raise self._differs("computed other values")
        return saved

    def _restore(self, read: _Read) -> None:
        tensor = read.tensor
        tensor._refill(read.storage)
        self._check_unwritten(read)
        if tensor.stop_gradient != read.stop_gradient:
            raise RuntimeError(f"{self.name} cannot run again: {tensor.name}.stop_gradient changed")

    def _check_unwritten(self, read: _Read) -> None:
        version = _native.storage_facts(read.storage)[2]
        if version != read.version:
            raise RuntimeError(
                f"{self.name} read {read.tensor.name} at version {read.version}, but it was "
                f"changed in place and is now at version {version}; clone() it before changing it"
            )

    def _differs(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"the second run of {self.name} {how}: the function must do the same each time, so "
            "pass whatever is rebound or switched after the call as an argument"
        )


def _sample(tensor: Tensor) -> NDArray[Any]:
    """A few elements: enough to notice a changed loop variable, or draws that are not replayed."""
    array = tensor._array() if tensor.has_data else np.empty(0)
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


def _frozen(value: Any, copies: dict[int, Any], depth: int = _FROZEN_DEPTH) -> Any:
    """Arrays, lists and dicts as they are now, in case the caller or the function changes them."""
    kind = type(value)
    if kind not in (np.ndarray, list, tuple, dict) or not depth:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if kind is tuple:
        result: Any = tuple(_frozen(item, copies, depth - 1) for item in value)
    else:
        result = value.copy("K") if kind is np.ndarray else value.copy()
    copies[id(value)] = value, result  # before the items, which may lead back here
    if kind in (list, dict):
        for key in range(len(result)) if kind is list else result:
            result[key] = _frozen(result[key], copies, depth - 1)
    return result
