"""Fixtures: `gpu` is a real device, `simulated` a simulated one, and `device` is each in turn."""

import functools
import platform
import sys

import pytest

import pullback
from gpu.simulator import Simulator
from pullback.backends.cuda import device as devices

_get_simulated_gpu = functools.cache(lambda: devices.Gpu(Simulator()))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture
def gpu():
    try:
        return pullback.devices("gpu")[0]
    except RuntimeError as reason:
        pytest.skip(str(reason).splitlines()[0])


@pytest.fixture
def simulated(monkeypatch):
    if (sys.platform, platform.libc_ver()[0]) != ("linux", "glibc"):
        pytest.skip("The simulator needs the coroutines of glibc.")
    monkeypatch.setattr(devices, "_get_cached_gpu", _get_simulated_gpu)
    return _get_simulated_gpu()


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
