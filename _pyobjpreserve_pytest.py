"""The pytest entry point. It is outside the package so that, unasked, it loads none of it."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pyobjpreserve").addoption(
        "--check-native-leaks",
        action="store_true",
        help="fail each test that leaves pyobjpreserve objects alive",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "allow_native_leaks: exempt this test from --check-native-leaks"
    )
    if config.getoption("check_native_leaks"):
        from pyobjpreserve.testing._plugin import LeakCheck

        config.pluginmanager.register(LeakCheck(config), "pyobjpreserve-leak-check")
