import shutil

import pytest

pytest.register_assert_rewrite("kvx_gen")

from kvx_gen import KIVI, succeed  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--fake-nvrtc", help="the library built from fake_nvrtc.cpp")
    parser.addoption("--emulator", help="the folder of the CUDA emulator's libcuda.so.1")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: too long for the default run")


@pytest.fixture(scope="session")
def fake_nvrtc(request):
    """The environment in which CUDA kernels compile at once, to nothing."""
    return {"KVX_NVRTC": request.config.getoption("fake_nvrtc")}


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    succeed(*KIVI, "--target", "vulkan-portable", "-o", folder)
    return folder


@pytest.fixture
def library(pristine, tmp_path):
    """A library for Vulkan that the test may change, alone in its parent folder."""
    return shutil.copytree(pristine, tmp_path / "parent" / "library")
