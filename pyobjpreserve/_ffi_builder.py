"""Makes the cffi builder of the C API from the header itself.

``build_ffi.py`` loads this file before the package is built, so it imports nothing from it.
"""

import os
import re
import sysconfig

import cffi


def make_builder(include_dir: str) -> cffi.FFI:
    """Return the builder of ``pyobjpreserve._ffi``, given the folder of the headers."""
    with open(os.path.join(include_dir, "pyobjpreserve.h"), encoding="utf-8") as header:
        text = header.read()
    declarations = text[text.index("/* cdef-begin") : text.index("/* cdef-end")]
    builder = cffi.FFI()
    builder.cdef("struct pobj_object { uint64_t private_[10]; };")
    builder.cdef(re.sub(r"\bPOBJ_API ", "", declarations))
    builder.set_source(
        "pyobjpreserve._ffi",
        "#include <pyobjpreserve.h>",
        include_dirs=[include_dir],
        depends=[os.path.join(include_dir, name) for name in sorted(os.listdir(include_dir))],
        py_limited_api=False,
        # On a free-threaded build cffi defines this twice, which makes the compiler warn.
        undef_macros=["_CFFI_NO_LIMITED_API"]
        if sysconfig.get_config_var("Py_GIL_DISABLED")
        else [],
    )
    return builder
