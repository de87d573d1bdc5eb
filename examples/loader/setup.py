from setuptools import Extension, setup

try:
    import pyobjpreserve as po
except ModuleNotFoundError:
    raise SystemExit(
        "Install pyobjpreserve from its source folder, then build with --no-build-isolation."
    ) from None

extension = Extension(
    "loader._loader",
    sources=["loader.c"],
    include_dirs=[po.get_include()],
    extra_compile_args=["-pthread"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=[extension])
