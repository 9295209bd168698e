"""The wheel, in clean environments outside the checkout. Run it through ./dev."""

import fcntl
import json
import os
import re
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
TRANSFORMERS_SUITES = """attach eviction families family_sweep graphs hf hf_attention hf_compiled
    hints saving scores streaming torch"""
SMALL = ["--preset=kivi", "--q-heads=1", "--head-dim=64"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]

pytestmark = pytest.mark.skipif(SYSROOT is None, reason="a wheel is built in ./dev's environment")


def path_outside():
    ours = (str(ROOT), sys.prefix, os.environ["KVX_PREFIX"])
    return ":".join(entry for entry in os.environ["PATH"].split(":") if not entry.startswith(ours))


def outside(*command, cwd, **variables):
    """Runs with nothing of the checkout but the Vulkan driver. A variable of None is unset."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("KVX_", "PYTHON"))
    }
    environment.update({"PATH": path_outside(), "KVX_CACHE_DIR": str(cwd / "cache"), **variables})
    environment = {name: value for name, value in environment.items() if value is not None}
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    done.check_returncode()
    return done.stdout


def create_environment(prefix, *packages):
    clients = [
        *map(shutil.which, ("micromamba", "mamba", "conda")),
        *ROOT.glob(".tools/*/micromamba"),
    ]
    client = next(filter(None, clients))
    options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    outside(client, "create", *options, "--prefix", prefix, *packages, cwd=prefix.parent)
    return prefix


def create_python(folder, version):
    """Returns the interpreter of a new environment, which has a Vulkan loader."""
    prefix = create_environment(folder / "environment", version, "pip", "libvulkan-loader")
    return prefix / "bin/python"


def install(python, *requirements, cwd):
    outside(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements, cwd=cwd)


def quick_start(python, folder):
    for name in ("quick_start.py", "reference.py"):
        shutil.copy(HERE / name, folder)
    return outside(python, "quick_start.py", cwd=folder).splitlines()[-1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A copy, since suites that run side by side each make dist/ anew."""
    build = Path(os.environ["KVX_PREFIX"])
    with (build / "package.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        environment = {**os.environ, "KVX_BUILD_DIR": str(build)}
        subprocess.run([ROOT / "dev", "package"], env=environment, check=True)
        (made,) = (ROOT / "dist").glob("*.whl")
        return Path(shutil.copy(made, tmp_path_factory.mktemp("wheel")))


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
    assert "_kvx_vllm_plugin:" in next(folder.glob("*.dist-info/entry_points.txt")).read_text()
    assert (folder / "_kvx_vllm_plugin.py").exists()
    native = folder / "kvx/_native"
    loader = [SYSROOT / "lib64/ld-2.28.so", "--inhibit-cache", "--library-path", SYSROOT / "lib64"]
    for binary in [*native.glob("bin/*"), native / "lib/libkvx.so"]:
        listed = outside(*loader, "--list", binary, cwd=folder).splitlines()
        paths = [line.split("=> ")[1] for line in listed if "=> " in line]
        assert all(path.startswith((str(SYSROOT), str(native))) for path in paths), paths
    flags = [*SMALL, "--target=vulkan", "-o", "library"]
    outside(*loader, native / "bin/kvx-gen", *flags, cwd=folder)
    assert (folder / "library/libkvx_kivi.so").exists()


@pytest.mark.parametrize(
    ("version", "cuda"), [pytest.param(OLDEST, 12, marks=pytest.mark.full), (NEWEST, 13)]
)
def test_it_compiles_and_runs_a_cache(wheel, version, cuda, folder):
    python = create_python(folder, version)
    install(python, f"{wheel}[cuda{cuda}]", cwd=folder)
    minor = int(quick_start(python, folder).removeprefix("ran on Python 3 "))
    assert minor == 9 if version == OLDEST else minor >= 14

    # The extra brings the wheel of NVRTC that PyTorch's do.
    outside(python.with_name("kvx-gen"), *SMALL, "--target=sm_90", "-o", "cuda", cwd=folder)
    assert json.loads((folder / "cuda/manifest.json").read_text())["nvrtc"].startswith(f"{cuda}.")


def oldest_requirements():
    """The least version of each package that the wheel and its extra `eval` allow."""
    import tomllib  # not above, since the oldest Python collects this file too

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["eval"]]
    assert all(">=" in requirement for requirement in requirements)
    return [requirement.split(",")[0].replace(">=", "==") for requirement in requirements]


@pytest.mark.full
@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_the_readme_and_the_transformers_suite(wheel, age, folder):
    """In a venv, beside the README's environment for a machine with no GPU."""
    readme = (ROOT / "README.md").read_text()
    packages = re.search(r"conda create .* -c conda-forge (.*)", readme)[1].split()
    driver = create_environment(folder / "driver", *packages)
    activated = {"CONDA_PREFIX": str(driver), "PATH": f"{driver}/bin:{path_outside()}"}
    activated.update(dict.fromkeys(name for name in os.environ if name.startswith("VK_")))

    base = create_environment(folder / "base", OLDEST if age == "oldest" else NEWEST)
    outside(base / "bin/python", "-m", "venv", "venv", cwd=folder)
    python = folder / "venv/bin/python"
    pins = oldest_requirements() if age == "oldest" else []
    install(python, f"{wheel}[hf,eval]", *pins, "pytest", cwd=folder)
    outside(python, "-m", "pip", "show", "torch", "transformers", cwd=folder)

    lines = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert "Paris" in outside(python, "-c", lines, cwd=folder, **activated)
    shutil.copytree(HERE, folder / "tests/python")
    shutil.copytree(ROOT / "examples", folder / "examples")
    suites = [f"tests/python/test_{name}.py" for name in TRANSFORMERS_SUITES.split()]
    if age == "newest":  # these follow what models do today
        later = ("importer_sweep", "todays_models", "images")
        suites += [f"tests/python/test_{name}.py" for name in later]
    outside(python, *PYTEST, *suites, cwd=folder, **activated)


@pytest.mark.full
def test_pip_installs_from_a_git_url(folder):
    """Builds the last commit from nothing, toolchain included."""
    python = create_python(folder, OLDEST)
    install(python, f"git+{ROOT.as_uri()}", cwd=folder)
    assert quick_start(python, folder) == "ran on Python 3 9"
