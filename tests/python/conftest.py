import os
import tempfile

import pytest
from reference import GEOMETRY

import kvx


def pytest_addoption(parser):
    parser.addoption("--device", default="vulkan:0", help="where the caches are")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: reaches code that only CUDA has; also run on it")
    config.addinivalue_line("markers", "full: too long for every run")
    if "KVX_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="kvx-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["KVX_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def device(request):
    return kvx.Device(request.config.getoption("device"))


@pytest.fixture(scope="session")
def torch_device(device):
    """PyTorch cannot use the emulator, so its tensors are then on the host."""
    import torch

    return device.id if device.id.startswith("cuda") and torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def gpu(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs PyTorch on a CUDA GPU, and --device cuda:0")
    return torch_device


@pytest.fixture(scope="session")
def exact(device):
    return kvx.compile("f16", target=device.target, **GEOMETRY)


@pytest.fixture(scope="session")
def kivi(device):
    return kvx.compile("kivi", target=device.target, residual_length=32, **GEOMETRY)
