"""Reading a pretrained model and a text."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

type Arrays = dict[str, NDArray[Any]]


def _path(model: str, name: str) -> str:
    return os.path.join(model, name) if os.path.isdir(model) else hf_hub_download(model, name)


def read_model(model: str) -> tuple[dict[str, Any], Arrays]:
    """The configuration and the weights of a GPT-2, by its name on Hugging Face or its folder."""
    config = json.loads(Path(_path(model, "config.json")).read_bytes())
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{model} is not a GPT-2, but a {config.get('model_type')}")
    weights = load_file(_path(model, "model.safetensors"))
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # masks, and a tied copy
    return config, {
        name.removeprefix("transformer."): array
        for name, array in weights.items()
        if not name.endswith(unused)
    }


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} must be saved as UTF-8: it has NUL characters, as UTF-16 has")
    return text


def tokenize(model: str, text: str) -> NDArray[np.int64]:
    tokenizer = Tokenizer.from_file(_path(model, "tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids, np.int64)
