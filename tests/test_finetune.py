"""examples/finetune.py, on small random weights."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyobjpreserve.tensor as pt

SCRIPT = Path(__file__).parents[1] / "examples" / "finetune.py"
WORDS = ["the", "wrapper", "lives", "as", "long", "either", "side", "needs", "it", "[UNK]"]
TEXT = "the wrapper lives as long as either side needs it\n" * 20
CONFIG = {"model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
CONFIG |= {"n_layer": 2, "n_head": 2, "n_positions": 16}
pytestmark = [pytest.mark.thread_unsafe(reason="starts processes"), pytest.mark.iterations(1)]


def random_weights(width=20):
    shapes = {"wte.weight": (len(WORDS), width), "wpe.weight": (16, width)}
    matrices = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    layers = {"ln_f": (width,)}
    for block in ("h.0", "h.1"):
        layers |= {f"{block}.ln_1": (width,), f"{block}.ln_2": (width,)}
        layers |= {f"{block}.{name}": (a * width, b * width) for name, (a, b) in matrices.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}


def test_the_kernel_agrees_with_the_same_maths_in_ops():
    from examples.gpt2.layer_norm import LayerNorm

    leaves = [
        pt.to_tensor(pt.randn(shape), stop_gradient=False) for shape in ([3, 2, 37], [37], [37])
    ]
    (x, gain, bias), seed = leaves, pt.randn([3, 2, 37])
    expected = (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * gain + bias
    found = LayerNorm.apply(*leaves, 1e-5)
    for a, b in zip(*([y, *pt.grad(y, leaves, seed)] for y in (found, expected)), strict=True):
        assert pt.allclose(a, b, 1e-4, 1e-4)
    for wrong in (x.T, x.astype("float64"), x[..., :5].clone()):
        with pytest.raises(ValueError, match="float32 tensors in C order"):
            LayerNorm.apply(wrong, gain, bias, 1e-5)


def test_every_way_of_running_gives_the_same_gradients(tmp_path):
    from examples.gpt2 import training
    from examples.gpt2.model import Model

    batch, results = np.random.default_rng(0).integers(len(WORDS), size=(3, 9)), []
    for threads, pipeline, frugal in [(1, 0, 0), (2, 0, 1), (1, 1, 0), (2, 1, 1), (6, 1, 0)]:
        model = Model(CONFIG, random_weights())
        saving = pt.offload_saved(tmp_path, 0) if frugal else contextlib.nullcontext()
        with ThreadPoolExecutor(threads) as pool:
            if pipeline:
                loss = training.pipelined(model.steps(frugal), saving, batch, threads)
            else:
                loss = training.data_parallel(model.steps(frugal), saving, batch, pool, threads)
        grads = [parameter.grad.numpy() for parameter in model.parameters.values()]
        results.append(np.concatenate([loss, *grads], axis=None))
        np.testing.assert_allclose(results[-1], results[0], atol=1e-5)


@pytest.fixture
def run(tmp_path):
    reason = "safetensors and tokenizers have no wheels for free-threaded 3.13"
    pytest.importorskip("safetensors.numpy", reason=reason).save_file(
        random_weights(), tmp_path / "model.safetensors"
    )
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(*options, text=None, stop=None):
        (tmp_path / "text.txt").write_bytes(TEXT.encode() if text is None else text)
        command = [sys.executable, "-W", "error", SCRIPT, "--model", ".", "--length", "8"]
        command += ["--rate", "0.01", "--threads", "2", *options, "text.txt"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if stop is not None:  # a shell's background job would hand down SIGINT as ignored
            heed = f"signal.signal({stop:d}, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
            command = [sys.executable, "-c", f"import os, signal, sys; {heed}", *command]
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
            if stop is not None:
                next(line for line in process.stdout if line.startswith("step"))
                process.send_signal(stop)
            output = process.communicate(timeout=60)
        done = subprocess.CompletedProcess(command, process.returncode, *output)
        return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)], done

    return run


def test_the_loss_falls_and_a_resumed_run_goes_on_as_the_first_would_have(run):
    losses, done = run("--steps", "30")
    gil = "off" if sysconfig.get_config_var("Py_GIL_DISABLED") else "on"
    assert f"The GIL was {gil}; 0 objects leaked" in done.stdout, done.stderr
    assert losses[-1] < losses[0] / 3
    saved_on_windows = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    first, _ = run("--steps", "3", "--checkpoint", "saved", "--offload", text=saved_on_windows)
    rest, _ = run(
        "--steps", "6", "--checkpoint", "saved", "--pipeline", "--recompute", "--offload", "0"
    )
    assert first + rest == pytest.approx(losses[:6], abs=2e-3)


def test_bad_files_get_clear_errors(run):
    assert "must be saved as UTF-8" in run(text=TEXT.encode("utf-16"))[1].stderr
    assert "as UTF-16 has" in run(text=TEXT.encode("utf-16-le"))[1].stderr
    assert "the text has 0 tokens" in run(text=b"")[1].stderr
    assert "is not a checkpoint of this model" in run("--checkpoint", "config.json")[1].stderr


def test_a_checkpoint_outlives_another_model_and_a_run_that_diverges(run, tmp_path):
    from safetensors.numpy import save_file

    def refusal(*options):
        done = run("--checkpoint", "saved", *options)[1]
        assert done.returncode == 1 and (tmp_path / "saved").read_bytes() == saved
        return done.stderr

    run("--steps", "2", "--checkpoint", "saved")
    saved = (tmp_path / "saved").read_bytes()
    for steps in ("3", "9"):
        assert "saved has step 2. Try a lower --rate" in refusal("--rate", "1e30", "--steps", steps)
    save_file({name: w * 2 for name, w in random_weights().items()}, tmp_path / "model.safetensors")
    assert "other pretrained weights" in refusal()
    shallow = {name: w for name, w in random_weights().items() if not name.startswith("h.1")}
    save_file(shallow, tmp_path / "model.safetensors")
    assert "another size" in refusal()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(("stop", "every"), [(signal.SIGINT, "9999"), (signal.SIGTERM, "1")])
def test_an_interrupt_saves_the_last_step(run, tmp_path, stop, every):
    from safetensors import safe_open

    done = run("--steps", "9999", "--checkpoint", "saved", "--save-every", every, stop=stop)[1]
    with safe_open(tmp_path / "saved", "numpy") as file:
        step = file.metadata()["step"]
    assert done.stderr == f"finetune.py: stopped after step {step}; saved has step {step}\n"
    assert done.returncode == 128 + stop and len(list(tmp_path.iterdir())) == 5
