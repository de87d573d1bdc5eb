"""A file of weights and Adam's moments, which only a later one of the same model replaces."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from .files import Arrays

_SETTINGS = ("n_layer", "n_head", "layer_norm_epsilon")  # which the weights' shapes do not tell


class Checkpoint:
    def __init__(self, path: Path, config: dict[str, Any], pretrained: Arrays) -> None:
        self.path = path.resolve()
        digest = hashlib.sha256(repr([config[name] for name in _SETTINGS]).encode())
        for name in sorted(pretrained):
            digest.update(np.ascontiguousarray(pretrained[name]).data)
        self._model = digest.hexdigest()
        self._shapes = {name: array.shape for name, array in pretrained.items()}
        self._shapes |= {f"adam.{name}": (2, *array.shape) for name, array in pretrained.items()}

    def steps(self) -> int:
        """Those that the file has taken, or 0 if there is none. Refuses any other file."""
        if not self.path.exists():
            return 0
        try:
            with safe_open(self.path, "numpy") as file:
                facts, names = file.metadata() or {}, file.keys()
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except (SafetensorError, OSError) as error:
            raise self._foreign(str(error)) from None
        if not facts.get("step", "").isdecimal():
            raise self._foreign("it has no count of steps")
        if shapes != self._shapes:
            raise self._foreign("its model has another size")
        if facts.get("model", self._model) != self._model:
            raise self._foreign("it began from other pretrained weights or settings")
        return int(facts["step"])

    def _foreign(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.path} is not a checkpoint of this model: {reason}. It is left as it is; give "
            "--checkpoint another name"
        )

    def load(self) -> tuple[Arrays, Arrays]:
        """The weights and the moments."""
        arrays = load_file(self.path)
        if name := not_finite(arrays):
            raise ValueError(f"{self.path} has a NaN or an infinity in {name}: it cannot resume")
        weights = {name: arrays[name] for name in self._shapes if not name.startswith("adam.")}
        return weights, {name: arrays[f"adam.{name}"] for name in weights}

    def save(self, step: int, weights: Arrays, moments: Arrays) -> None:
        """The last checkpoint stays whole until this one is on the disk."""
        arrays = weights | {f"adam.{name}": array for name, array in moments.items()}
        partial = self.path.with_name(f"{self.path.name}.partial")
        try:
            save_file(arrays, partial, metadata={"step": str(step), "model": self._model})
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            self.steps()  # another run may have taken the name meanwhile
            partial.replace(self.path)
        except SafetensorError as error:
            raise OSError(f"cannot save {self.path}: {error}") from None
        finally:
            partial.unlink(missing_ok=True)


def not_finite(arrays: Arrays) -> str | None:
    """The name of an array that has a NaN or an infinity."""
    return next((name for name, array in arrays.items() if not np.isfinite(array).all()), None)
