"""A PyLayer whose forward and backward are in layer_norm.c, which is compiled on import."""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyobjpreserve as po
import pyobjpreserve.tensor as pt


def _load() -> tuple[Any, Any]:
    """Return the library, and a function that makes an array of pointers from their addresses."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "layer_norm.so")
        flags = ["-O3", "-shared", "-fPIC", "-I", po.get_include(), "-o", path]
        flags += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-lm"], check=True
        )
        ctypes.PyDLL(path).layer_norm_setup()  # attached, as pobj_import() needs
        if sys.version_info >= (3, 14):
            import cffi

            ffi = cffi.FFI()
            ffi.cdef("int layer_norm_forward(size_t *, float); int layer_norm_backward(size_t *);")
            return ffi.dlopen(path), list
        library = ctypes.CDLL(path)
        library.layer_norm_forward.argtypes = [ctypes.c_void_p, ctypes.c_float]
        return library, lambda addresses: (ctypes.c_void_p * len(addresses))(*addresses)


_lib, _pointers = _load()


def _call(kernel: Any, tensors: list[pt.Tensor], *numbers: float) -> None:
    addresses = [po.userdata.new(tensor) for tensor in tensors]  # each owns a reference
    try:
        if kernel(_pointers(addresses), *numbers) != 0:
            raise ValueError("LayerNorm needs float32 tensors in C order, with matching widths")
    finally:
        for address in addresses:
            po.userdata.release(address)


class LayerNorm(pt.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: pt.Tensor, gain: pt.Tensor, bias: pt.Tensor, epsilon: float
    ) -> pt.Tensor:
        y, unit, scale = pt.empty(x.shape), pt.empty(x.shape), pt.empty([x.size // x.shape[-1]])
        _call(_lib.layer_norm_forward, [x, gain, bias, y, unit, scale], epsilon)
        ctx.save_for_backward(gain, unit, scale)
        return y

    @staticmethod
    @pt.once_differentiable
    def backward(ctx: Any, grad: pt.Tensor) -> tuple[pt.Tensor, ...]:
        gain, unit, scale = ctx.saved_tensor()
        results = pt.empty(grad.shape), pt.zeros(gain.shape), pt.zeros(gain.shape)
        _call(_lib.layer_norm_backward, [grad, gain, unit, scale, *results])
        return results
