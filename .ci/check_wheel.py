"""Import all of an installed wheel and use it. Run with `python -I`, to keep the checkout out."""

import importlib
import importlib.metadata
import pkgutil
import sys
import sysconfig
from pathlib import Path

import pyobjpreserve as po

package = Path(po.__file__).parent
assert package.parent.samefile(sysconfig.get_path("platlib")), f"{package} is not the wheel's"
assert not {"numpy", "cffi", "_cffi_backend"} & set(sys.modules)

checkout = Path(__file__).resolve().parent.parent
headers = {path.name: path.read_bytes() for path in Path(po.get_include()).iterdir()}
assert headers == {path.name: path.read_bytes() for path in (checkout / "c/include").iterdir()}
for path in (*checkout.glob("c/core/*"), *checkout.glob("c/tensor/*")):
    assert (package / path.relative_to(checkout)).exists(), f"{path} is not in the wheel"
assert (package / "cmake" / "pyobjpreserve-config.cmake").exists()
assert importlib.metadata.metadata("pyobjpreserve")["License-Expression"] == "MIT"
for pattern in ("py.typed", "*.pyi", "*.py"):
    for path in (checkout / "pyobjpreserve").rglob(pattern):
        assert (package.parent / path.relative_to(checkout)).exists(), f"{path} is not in the wheel"
(plugin,) = importlib.metadata.entry_points(group="pytest11", name="pyobjpreserve")
assert (package.parent / f"{plugin.module}.py").exists()

for module in pkgutil.iter_modules(po.__path__):
    if not module.name.startswith("_") and (module.name != "ffi" or sys.version_info >= (3, 14)):
        importlib.import_module(f"pyobjpreserve.{module.name}")
assert sys._is_gil_enabled() == (not sysconfig.get_config_var("Py_GIL_DISABLED"))

items = po.RefList([po.Object()])
items[0].note = "kept"
assert items[0].note == "kept"
if sys.version_info >= (3, 14):
    assert po.ffi.lib.pobj_list_size(po.ffi.to_cdata(items)) == 1

x = po.tensor.to_tensor([1.0, 2.0], stop_gradient=False)
(x * x).sum().backward()
assert x.grad.tolist() == [2.0, 4.0]
