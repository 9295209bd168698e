import shlex
import shutil
import sys
from pathlib import Path

import pytest
from commands import GEOMETRY, Library, succeed


def pytest_addoption(parser):
    parser.addoption("--target", default="vulkan-portable")
    parser.addoption("--device", default="vulkan:0")


def pytest_configure(config):
    config.addinivalue_line("markers", "graphs: replays recorded launches; also run on CUDA")
    config.addinivalue_line("markers", "full: too long for the default tests")


@pytest.fixture(scope="session")
def generate(request, tmp_path_factory):
    """Returns the library for some flags of kvx-gen, which is made once and must not be changed."""
    usual, device = request.config.getoption("target"), request.config.getoption("device")
    made = {}

    def library(*flags, target=usual):
        if (flags, target) not in made:
            folder = tmp_path_factory.mktemp("library")
            succeed("kvx-gen", *GEOMETRY, *flags, "--target", target, "-o", folder)
            made[flags, target] = Library(folder, target, device)
        return made[flags, target]

    return library


@pytest.fixture(scope="session")
def kivi(generate):
    return generate("--preset", "kivi")


@pytest.fixture
def own_kivi(kivi, tmp_path):
    """A copy that the test may change."""
    return kivi.copy(tmp_path / "library")


@pytest.fixture
def lone_tuner(tmp_path):
    """A copy of kvx-tune with no kvx-gen beside it."""
    (tmp_path / "bin").mkdir()
    return Path(shutil.copy(shutil.which("kvx-tune"), tmp_path / "bin"))


@pytest.fixture
def faulty_tuner(lone_tuner, monkeypatch):
    def with_fault(fault):
        command = shlex.join([sys.executable, str(Path(__file__).with_name("faulty_gen.py"))])
        generator = lone_tuner.with_name("kvx-gen")
        generator.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        generator.chmod(0o755)
        monkeypatch.setenv("FAULT", fault)
        return lone_tuner

    return with_fault
