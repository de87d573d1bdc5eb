"""Fine-tune a pretrained GPT-2 on a text file, on threads.

It needs a C compiler, and huggingface_hub, safetensors and tokenizers 1: ./dev run has them all.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the threads here are ours

import argparse
import contextlib
import gc
import pydoc_data.topics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gpt2 import files, training
from gpt2.model import Model

import pyobjpreserve as po
import pyobjpreserve.tensor as pt


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    add("--steps", type=int, default=20, help="in all, with those of a checkpoint (default: 20)")
    add("--batch", type=int, default=8, help="passages in a step (default: 8)")
    add("--length", type=int, default=64, help="tokens in a passage (default: 64)")
    add("--rate", type=float, default=1e-4, help="Adam's learning rate (default: 0.0001)")
    add("--threads", type=int, default=min(os.process_cpu_count() or 1, 4))
    add("--pipeline", action="store_true", help="give each thread some layers, not some passages")
    add(
        "--recompute",
        action="store_true",
        help="run each block again instead of saving its insides",
    )
    add(
        "--offload",
        type=int,
        nargs="?",
        const=16,
        metavar="MIB",
        help="keep only so much saved in memory (default: 16)",
    )
    add("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    add("--save-every", type=int, default=10, metavar="STEPS", help="default: 10")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length, options.threads, options.save_every) < 1:
        parser.error("--steps, --batch, --length, --threads and --save-every must be at least 1")
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {options.checkpoint.parent} for the checkpoint")
    return options


def train(options: argparse.Namespace) -> None:
    reference = "\n".join(pydoc_data.topics.topics.values())
    tokens = files.tokenize(
        options.model, files.read_text(options.text) if options.text else reference
    )
    if len(tokens) <= options.length:
        raise ValueError(f"the text has {len(tokens)} tokens: it needs more than --length")
    config, weights = files.read_model(options.model)
    if options.length > config["n_positions"]:
        raise ValueError(f"this model takes a --length of at most {config['n_positions']}")
    done, moments = 0, {name: np.zeros((2, *w.shape), np.float32) for name, w in weights.items()}
    if options.checkpoint and options.checkpoint.exists():
        done, weights, moments = files.load_checkpoint(options.checkpoint, weights)
        print(f"Resuming after step {done}")
    model = Model(config, weights)
    del weights
    steps, parameters = model.steps(options.recompute), model.parameters
    saving: training.Block = contextlib.nullcontext()
    if options.offload is not None:
        saving = pt.offload_saved(tempfile.gettempdir(), options.offload << 20)
    print(f"{sum(p.size for p in parameters.values()):,} parameters, {len(tokens):,} tokens")

    with ThreadPoolExecutor(options.threads) as pool:
        for step in range(done + 1, options.steps + 1):
            began = time.perf_counter()
            # The passages depend on the step alone, so that a resumed run gets the same ones.
            starts = np.random.default_rng(step).integers(
                len(tokens) - options.length, size=options.batch
            )
            batch = tokens[starts[:, None] + np.arange(options.length + 1)]
            if options.pipeline:
                loss = training.pipelined(steps, saving, batch, options.threads)
            else:
                loss = training.data_parallel(steps, saving, batch, pool, options.threads)
            for update in [
                pool.submit(training.adam, parameter, moments[name], step, options.rate)
                for name, parameter in parameters.items()
            ]:
                update.result()
            took = time.perf_counter() - began
            print(f"step {step}/{options.steps}  loss {loss:.4f}  {took:.2f} s", flush=True)
            if options.checkpoint and (step % options.save_every == 0 or step == options.steps):
                values = {name: np.asarray(p.detach()) for name, p in parameters.items()}
                files.save_checkpoint(options.checkpoint, step, values, moments)


def main() -> None:
    try:
        train(parse())
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")
    po.drain()
    gc.collect()
    print(
        f"The GIL was {'on' if sys._is_gil_enabled() else 'off'}; {po.live_count()} objects leaked"
    )


if __name__ == "__main__":
    main()
