import importlib
import os
import sys
from unittest import mock

import pytest

import isobit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("bits")


def _available(target):
    if target == "cuda" and isobit.gpu_architecture() is None:
        pytest.skip("no GPU")
    return target


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    """Runs a test on each back end. `-k cuda` selects the GPU's tests."""
    return _available(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    """For a test that only makes sense on a GPU."""
    return _available(request.param)


@pytest.fixture
def hopper(gpu):
    if isobit.gpu_architecture() != "sm_90":
        pytest.skip("only the tensor cores of sm_90 are emulated")
    return gpu


@pytest.fixture
def mocked_ray(monkeypatch):
    """isobit.ray over a mock of Ray, which the quick tests do not install."""
    monkeypatch.setitem(sys.modules, "ray", mock.Mock())
    yield importlib.import_module("isobit.ray")
    del sys.modules["isobit.ray"], isobit.ray


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps isobit out of the user's cache. No engine is cached, so that builds which are compared really are two."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOBIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ISOBIT_ENGINE_CACHE_SIZE", "0")
        yield
