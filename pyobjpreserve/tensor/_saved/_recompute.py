"""Trading memory for time: save nothing of a function's insides, and run it again in backward.

The function is recorded as usual, so gradients reach whatever it used, by any route. Only its saved
tensors are replaced, by their numbers. The first that backward needs runs the function again, and
the second run's saved tensors stand in for the first's, if their fingerprints agree.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _native, _nests
from .._graph import _hooks, _modes
from .._graph._helpers import Run
from .._graph._packing import ChangedInPlace, Packed, as_kept, exact, is_exact, this_pass
from .._ops import _random
from .._tensor import Tensor
from ._fingerprints import Fingerprint
from ._inputs import FirstRun, SecondRun
from ._matching import Saved, Wanted, match, values_of
from ._recipes import Recipes

_PADDLE_OPTIONS = ("use_reentrant", "preserve_rng_state")  # either value is served alike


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
        self.run = Run(self.name)
        self.wanted: list[Wanted] = []  # by their numbers
        # While the first run lasts. Ops often save one tensor twice.
        self.fingerprints: dict[tuple[int, int], Fingerprint] = {}
        # Only under a user's hooks, which may round the arguments that they pack.
        self.packed_values: list[Fingerprint] = []
        self.recipes: Recipes | None = None
        self.wrote_to_packed = False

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
        readers: tuple[_modes.Reader, ...] = (*state.readers, self.first)
        if aliases and not all(is_exact(unpack) for _, unpack in state.hooks):
            distinct = list({id(alias): alias for alias in aliases}.values())
            self.packed_values = list(map(values_of, distinct))
            self.recipes = Recipes(distinct, self.first.versions)
            readers += (self.recipes,)
        settings = {"hooks": (*state.hooks, (self._number, self._saved)), "readers": readers}
        result = None
        try:
            result = self.run.call(_modes.call_with, settings, self._call, given)
            # An exact hook, such as an enclosing function's, adds no rounding of its own.
            if self.recipes and not self.recipes.is_complete and not is_exact(state.hooks[-1][1]):
                self._keep_unrounded(originals)
            return result
        finally:
            self.recipes = None
            self.fingerprints.clear()
            self.first.end(result)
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

    def _keep_unrounded(self, originals: dict[int | str, Any]) -> None:
        """Nothing else could tell the effects of rounding from a function that does not repeat."""
        pairs = {id(kept): (kept, originals[key]) for key, kept in self.arguments.items()}
        for kept, original in pairs.values():
            if isinstance(kept, Packed) and original.has_data:
                kept.keep_instead(_native.call_with_grad(False, original.clone))

    def _call(self, given: dict[int | str, Any]) -> Any:
        args = [value for key, value in given.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        return _native.call_with_grad(True, self.fn, *args, **kwargs)

    def _number(self, tensor: Tensor) -> int:
        self.first.saved(tensor)
        form, storage, version = tensor._alias(), tensor._peek_storage(), tensor.inplace_version
        form.release_data()
        values, key = None, (tensor._serial, version)
        if tensor._storage_key not in self.first.versions:
            values = self.fingerprints[key] = self.fingerprints.get(key) or values_of(tensor)
        recipe = None if self.recipes is None else self.recipes.of(tensor)
        reference = None if storage is None else weakref.ref(storage)
        self.wanted.append(Wanted(form, reference, version, values, recipe))
        return len(self.wanted) - 1

    @exact
    def _saved(self, number: int) -> Tensor:
        scratch = {} if this_pass.scratch is None else this_pass.scratch
        replays = scratch.get(_Segment)
        if replays is None:
            replays = scratch[_Segment] = weakref.WeakKeyDictionary()
        if number not in replays.get(self, ()):
            replays[self] = self._replay()
        saved: dict[int, Saved] = replays[self]
        tensor, version, *_ = saved.pop(number)
        if tensor.has_data and tensor.inplace_version != version:
            raise ChangedInPlace(version, tensor.inplace_version)
        return tensor

    def _replay(self) -> dict[int, Saved]:
        self.first.restore(self.name)
        packed = {id(v): v for v in self.arguments.values() if isinstance(v, Packed)}
        unpacked = {key: value.unpack(self.name) for key, value in packed.items()}
        if self.wrote_to_packed:  # the second run would start from other values, or skip the write
            raise RuntimeError(f"{self.name} changed an argument in place: clone() it first")
        given = {k: unpacked.get(id(v), v) for k, v in _frozen(self.arguments).items()}
        pairs = zip(self.packed_values, unpacked.values(), strict=False)
        is_rounded = not all(old.equals(values_of(new, old)) for old, new in pairs)
        recipes = Recipes(list(unpacked.values()), self.first.versions) if is_rounded else None
        wanted = self.wanted.copy()  # the first run may still be adding to it
        found: list[Saved] = []
        fingerprints: dict[tuple[int, int], Fingerprint] = {}

        def keep(tensor: Tensor) -> Tensor:
            alias, version, values = tensor._alias(), tensor.inplace_version, None
            like = wanted[len(found)].values if len(found) < len(wanted) else None
            if like is not None and recipes is None:  # now, while it is in the processor's cache
                key = tensor._serial, version
                values = fingerprints[key] = fingerprints.get(key) or values_of(alias, like)
            recipe = None if recipes is None else recipes.of(alias)
            is_held = alias._storage_key in self.first.versions
            found.append(Saved(alias, version, values, recipe, is_held))
            return alias

        second = SecondRun(self.first, Run(self.name, self.run))
        for tensor in _nests.tensors_in(given):
            second.read(tensor, False)
        readers = (second,) if recipes is None else (second, recipes)
        settings = {"hooks": ((keep, as_kept),), "readers": readers, "replay": second}
        second.run.call(
            _random.drawing_from, self.draws, _modes.call_with, settings, self._call, given
        )
        stand_ins = match(wanted, found)
        if stand_ins is None:
            raise second.failure((len(wanted), len(found)))
        return stand_ins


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
