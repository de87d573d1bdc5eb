"""Fine-tune a pretrained GPT-2 on a text file, on threads.

It needs a C compiler, and huggingface_hub, safetensors and tokenizers 1: ./dev run has them all.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the threads here are ours

import argparse
import contextlib
import gc
import math
import pydoc_data.topics
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gpt2 import files, training
from gpt2.checkpoint import Checkpoint, not_finite
from gpt2.model import Model, loss_of

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

_OFFLOAD_MIB = "16"
_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]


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
        nargs="?",
        const=_OFFLOAD_MIB,
        metavar="MIB",
        help="keep only so much saved in memory (default: 16)",
    )
    add("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    add("--save-every", type=int, default=10, metavar="STEPS", help="default: 10")
    options = parser.parse_args()
    if options.offload is not None and not options.offload.isdecimal():
        if options.text or not Path(options.offload).exists():
            parser.error(f"--offload takes a whole number of MiB, not {options.offload}")
        options.text, options.offload = Path(options.offload), _OFFLOAD_MIB  # --offload book.txt
    if not 0 <= options.rate < math.inf:
        parser.error(f"--rate must be finite and not negative, unlike {options.rate}")
    if min(options.steps, options.batch, options.length, options.threads, options.save_every) < 1:
        parser.error("--steps, --batch, --length, --threads and --save-every must be at least 1")
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {options.checkpoint.parent} for the checkpoint")
    if options.checkpoint and not os.access(options.checkpoint.parent, os.W_OK):
        parser.error(f"the checkpoint's folder {options.checkpoint.parent} cannot be written to")
    return options


@contextlib.contextmanager
def noting_stops() -> Iterator[list[int]]:
    """Ctrl-C and the like only add to a list, since half a step cannot be saved."""
    received: list[int] = []
    stops = [stop for stop in _STOPS if signal.getsignal(stop) != signal.SIG_IGN]  # as by nohup
    before = [signal.signal(stop, lambda number, _: received.append(number)) for stop in stops]
    try:
        yield received
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)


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
    checkpoint = options.checkpoint and Checkpoint(options.checkpoint, config, weights)
    if checkpoint and (done := checkpoint.steps()):
        weights, moments = checkpoint.load()
        print(f"Resuming after step {done}")
    model = Model(config, weights)
    del weights
    steps, parameters = model.steps(options.recompute), model.parameters
    saving: training.Block = contextlib.nullcontext()
    if options.offload is not None:
        saving = pt.offload_saved(tempfile.gettempdir(), int(options.offload) << 20)
    print(f"{sum(p.size for p in parameters.values()):,} parameters, {len(tokens):,} tokens")

    def kept() -> str:
        return f"{options.checkpoint} has step {done}" if done else "nothing is saved"

    def diverged(cause: str) -> ValueError:
        return ValueError(f"{cause} is not finite at step {step}; {kept()}. Try a lower --rate")

    def save() -> None:
        values = {name: np.asarray(p.detach()) for name, p in parameters.items()}
        if name := not_finite(values) or not_finite(moments):
            raise diverged(name)
        with pt.no_grad():  # weights can be finite, and yet too large to compute with
            logits = training.chain(steps, saving, pt.to_tensor(batch[:1, :-1]))
            if not loss_of(logits, pt.to_tensor(batch[:1, 1:])).isfinite():
                raise diverged("the new weights' loss")
        checkpoint.save(step, values, moments)

    with noting_stops() as stops, ThreadPoolExecutor(options.threads) as pool:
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
            if not math.isfinite(loss):
                raise diverged("the loss")
            for update in [
                pool.submit(training.adam, parameter, moments[name], step, options.rate)
                for name, parameter in parameters.items()
            ]:
                update.result()
            took = time.perf_counter() - began
            # Before printing, since Ctrl-C also ends whatever our output is piped to.
            stopping = bool(stops)
            if checkpoint and (stopping or step % options.save_every == 0 or step == options.steps):
                save()
                done = step
            print(f"step {step}/{options.steps}  loss {loss:.4f}  {took:.2f} s", flush=True)
            if stopping:
                print(f"finetune.py: stopped after step {step}; {kept()}", file=sys.stderr)
                sys.exit(128 + stops[0])


def main() -> None:
    # NumPy's warnings would only bury the message that training has diverged.
    warnings.filterwarnings("ignore", "overflow|invalid value|divide by zero", RuntimeWarning)
    try:
        train(parse())
    except KeyboardInterrupt:  # before the first step
        sys.exit(128 + signal.SIGINT)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")
    po.drain()
    gc.collect()
    print(
        f"The GIL was {'on' if sys._is_gil_enabled() else 'off'}; {po.live_count()} objects leaked"
    )


if __name__ == "__main__":
    main()
