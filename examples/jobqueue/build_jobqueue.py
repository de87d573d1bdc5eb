"""The cffi builder of ``jobqueue._jobqueue``."""

from pathlib import Path

import cffi

import pyobjpreserve as po

builder = cffi.FFI()
builder.include(po.get_ffi_builder())
builder.cdef(Path("jobqueue.h").read_text())
builder.set_source(
    "jobqueue._jobqueue",
    '#include <pyobjpreserve.h>\n#include "jobqueue.h"',
    sources=["jobqueue.c"],
    include_dirs=[".", po.get_include()],
    extra_compile_args=["-pthread"],
    extra_link_args=["-pthread"],
)
