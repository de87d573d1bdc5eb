# Builds the sdist and the wheels, and runs the runtime's tests on each wheel. It publishes nothing.
# The interpreters and the test are under [tool.cibuildwheel] in pyproject.toml.
name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        pythons: [current, 3.13t]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - if: matrix.pythons == 'current'
        run: pipx run --spec 'cibuildwheel>=4,<5' cibuildwheel --output-dir wheelhouse
      # Version 3 is the last that builds for free-threaded 3.13.
      - if: matrix.pythons == '3.13t'
        run: pipx run --spec 'cibuildwheel>=3.2,<4' cibuildwheel --output-dir wheelhouse
        env:
          CIBW_BUILD: cp313t-*
          CIBW_ENABLE: cpython-freethreading
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.pythons }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
