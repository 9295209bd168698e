"""The wheel, in clean environments outside the checkout. Run it through ./dev."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SYSROOT = next(Path(sys.prefix).glob("*-conda-linux-gnu/sysroot"), None)
OLDEST, NEWEST = "python=3.9", "python"
TRANSFORMERS_4 = "transformers==4.57.*"
SMALL = ["--preset=kivi", "--q-heads=1", "--head-dim=64"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not full"]

pytestmark = pytest.mark.skipif(SYSROOT is None, reason="a wheel is built in ./dev's environment")


def outside(*command, cwd):
    """Runs with nothing of the checkout or its environment but the Vulkan driver."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("KVX_", "PYTHON"))
    }
    ours = (str(ROOT), sys.prefix, os.environ["KVX_PREFIX"])
    path = [entry for entry in os.environ["PATH"].split(":") if not entry.startswith(ours)]
    environment.update(PATH=":".join(path), KVX_CACHE_DIR=str(cwd / "cache"))
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    done.check_returncode()
    return done.stdout


def create_environment(folder, *packages):
    """Returns the interpreter of a new environment, which has a Vulkan loader."""
    clients = [
        *map(shutil.which, ("micromamba", "mamba", "conda")),
        *ROOT.glob(".tools/*/micromamba"),
    ]
    client = next(filter(None, clients))
    options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    prefix = folder / "environment"
    packages = [*packages, "pip", "libvulkan-loader"]
    outside(client, "create", *options, "--prefix", prefix, *packages, cwd=folder)
    return prefix / "bin/python"


def install(python, *requirements, cwd):
    outside(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements, cwd=cwd)


def quick_start(python, folder):
    for name in ("quick_start.py", "reference.py"):
        shutil.copy(HERE / name, folder)
    return outside(python, "quick_start.py", cwd=folder).splitlines()[-1]


@pytest.fixture(scope="module")
def wheel():
    environment = {**os.environ, "KVX_BUILD_DIR": os.environ["KVX_PREFIX"]}
    subprocess.run([ROOT / "dev", "package"], env=environment, check=True)
    (made,) = (ROOT / "dist").glob("*.whl")
    return made


@pytest.fixture
def folder(tmp_path):
    """Environments are large, so none is left behind."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_it_needs_only_glibc_2_28(wheel, folder):
    """The sysroot's own loader runs each program, and finds nothing else of this machine's."""
    *_, python, abi, platform = wheel.stem.split("-")
    assert (python, abi) == ("py3", "none")
    assert platform.startswith("manylinux_2_")
    assert int(platform.split("_")[2]) <= 28
    zipfile.ZipFile(wheel).extractall(folder)
    assert "LLVM Exceptions" in next(folder.glob("*.dist-info/licenses/NOTICE")).read_text()
    native = folder / "kvx/_native"
    loader = [SYSROOT / "lib64/ld-2.28.so", "--inhibit-cache", "--library-path", SYSROOT / "lib64"]
    for binary in [*native.glob("bin/*"), native / "lib/libkvx.so"]:
        listed = outside(*loader, "--list", binary, cwd=folder).splitlines()
        paths = [line.split("=> ")[1] for line in listed if "=> " in line]
        assert all(path.startswith((str(SYSROOT), str(native))) for path in paths), paths
    flags = [*SMALL, "--target=vulkan", "-o", "library"]
    outside(*loader, native / "bin/kvx-gen", *flags, cwd=folder)
    assert (folder / "library/libkvx_kivi.so").exists()


@pytest.mark.parametrize(("version", "cuda"), [(OLDEST, 12), (NEWEST, 13)])
def test_it_compiles_and_runs_a_cache(wheel, version, cuda, folder):
    python = create_environment(folder, version)
    install(python, f"{wheel}[cuda{cuda}]", cwd=folder)
    minor = int(quick_start(python, folder).removeprefix("ran on Python 3 "))
    assert minor == 9 if version == OLDEST else minor >= 14

    # The extra brings the wheel of NVRTC that PyTorch's do.
    outside(python.with_name("kvx-gen"), *SMALL, "--target=sm_90", "-o", "cuda", cwd=folder)
    assert json.loads((folder / "cuda/manifest.json").read_text())["nvrtc"].startswith(f"{cuda}.")


def test_transformers_4_57(folder):
    """Beside this environment's Python and PyTorch, which is quick."""
    install(sys.executable, "--target", folder, TRANSFORMERS_4, cwd=folder)
    environment = {**os.environ, "PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}
    version = [sys.executable, "-c", "import transformers; print(transformers.__version__)"]
    assert subprocess.check_output(version, env=environment, text=True).startswith("4.57.")
    command = [sys.executable, *PYTEST, "test_eviction.py", "test_families.py", "test_hf.py"]
    subprocess.run(command, cwd=HERE, env=environment, check=True)


@pytest.mark.full
def test_transformers_4_57_on_python_3_9(wheel, folder):
    python = create_environment(folder, OLDEST, "pytorch=2.7=cpu_generic*")
    install(python, f"{wheel}[hf]", TRANSFORMERS_4, "pytest", cwd=folder)
    shutil.copytree(HERE, folder / "tests")
    suites = ["tests/test_families.py", "tests/test_hf.py", "tests/test_torch.py"]
    outside(python, *PYTEST, *suites, cwd=folder)


@pytest.mark.full
def test_pip_installs_from_a_git_url(folder):
    """Builds the last commit from nothing, toolchain included."""
    python = create_environment(folder, OLDEST)
    install(python, f"git+{ROOT.as_uri()}", cwd=folder)
    assert quick_start(python, folder) == "ran on Python 3 9"
