"""A pytest plugin that does what `anyio_mode = "auto"` does, for releases of anyio that lack it."""

import inspect

import pytest


def pytest_addoption(parser):
    parser.addini("anyio_mode", "Ignored: every async test runs on anyio")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name, obj):
    if collector.istestfunction(obj, name) and inspect.iscoroutinefunction(obj):
        pytest.mark.usefixtures("anyio_backend")(obj)
