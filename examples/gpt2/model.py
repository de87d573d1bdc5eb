"""GPT-2, as functions of a dict of parameters with Hugging Face's names."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyobjpreserve.tensor as pt

from .layer_norm import LayerNorm

type Step = Callable[[pt.Tensor], pt.Tensor]


class Model:
    """It has no dropout, so that every way of running it gives the same numbers."""

    def __init__(self, config: dict[str, Any], weights: dict[str, NDArray[Any]]) -> None:
        self.config = config
        self.parameters = {
            name: pt.to_tensor(array, "float32", stop_gradient=False)
            for name, array in weights.items()
        }

    def steps(self, recompute: bool) -> list[Step]:
        """The functions that lead, one after another, from token ids to logits."""
        blocks: list[Step] = [partial(self._block, f"h.{i}") for i in range(self.config["n_layer"])]
        if recompute:
            blocks = [partial(pt.recompute, block) for block in blocks]
        return [self._embed, *blocks, self._predict]

    def _pair(self, name: str) -> tuple[pt.Tensor, pt.Tensor]:
        return self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]

    def _linear(self, name: str, x: pt.Tensor) -> pt.Tensor:
        weight, bias = self._pair(name)
        return x @ weight + bias

    def _normalize(self, name: str, x: pt.Tensor) -> pt.Tensor:
        return LayerNorm.apply(x, *self._pair(name), self.config["layer_norm_epsilon"])

    def _embed(self, ids: pt.Tensor) -> pt.Tensor:
        return self.parameters["wte.weight"][ids] + self.parameters["wpe.weight"][: ids.shape[1]]

    def _block(self, name: str, x: pt.Tensor) -> pt.Tensor:
        batch, length, _ = x.shape
        mixed = self._linear(f"{name}.attn.c_attn", self._normalize(f"{name}.ln_1", x))
        query, key, value = (
            part.reshape([batch, length, self.config["n_head"], -1]).transpose([0, 2, 1, 3])
            for part in mixed.split(3, axis=-1)
        )
        future = np.triu(np.full((length, length), -np.inf, np.float32), 1)
        scores = pt.matmul(query, key, transpose_y=True) / math.sqrt(key.shape[-1]) + future
        attended = (scores.softmax(-1) @ value).transpose([0, 2, 1, 3]).reshape(x.shape)
        x = x + self._linear(f"{name}.attn.c_proj", attended)
        h = self._linear(f"{name}.mlp.c_fc", self._normalize(f"{name}.ln_2", x))
        h = 0.5 * h * (1 + pt.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return x + self._linear(f"{name}.mlp.c_proj", h)

    def _predict(self, x: pt.Tensor) -> pt.Tensor:
        return pt.matmul(
            self._normalize("ln_f", x), self.parameters["wte.weight"], transpose_y=True
        )


def loss_of(logits: pt.Tensor, targets: pt.Tensor) -> pt.Tensor:
    return pt.cross_entropy(logits.reshape([-1, logits.shape[-1]]), targets.reshape([-1]))
