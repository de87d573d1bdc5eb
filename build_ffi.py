"""The cffi builder of ``pyobjpreserve._ffi``. ``setup.py`` uses it on Python 3.14 and later."""

import runpy

ffibuilder = runpy.run_path("pyobjpreserve/_ffi_builder.py")["make_builder"]("c/include")
