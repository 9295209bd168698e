"""Builds the C example outside the checkout, against `cmake --install` and against the tarball."""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ["KVX_PREFIX"])
COMMANDS = ["kvx-bench", "kvx-check", "kvx-gen", "kvx-opt", "kvx-run", "kvx-tune"]
CMAKE, CTEST, NINJA, PKG_CONFIG = map(shutil.which, ("cmake", "ctest", "ninja", "pkg-config"))
NO_MLIR = ["-DKVX_BUILD_COMPILER=OFF", "-DKVX_BUILD_TESTS=OFF"]
NO_MLIR += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MLIR", "LLVM", "GTest")]


def run(*command, status=0, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module", autouse=True)
def user(tmp_path_factory):
    """One who has a C compiler and a Vulkan loader, and nothing of kvx's build on any path."""
    loader = tmp_path_factory.mktemp("loader")
    (loader / "libvulkan.so.1").symlink_to(Path(sys.prefix, "lib/libvulkan.so.1"))
    path = [entry for entry in os.environ["PATH"].split(":") if not entry.startswith(str(BUILD))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", ":".join(path))
        patch.setenv("LD_LIBRARY_PATH", str(loader))
        yield


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(CMAKE, "--install", BUILD, "--prefix", folder / "first")
    yield (folder / "first").rename(folder / "moved here")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    packed = run(sys.executable, "-B", ROOT / "python/packaging/tarball.py", folder).strip()
    with tarfile.open(packed) as archive:
        archive.extractall(folder, filter="data")
    yield Path(packed.removesuffix(".tar.gz"))
    shutil.rmtree(folder)


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(HERE / "project", tmp_path / "an engine")
    shutil.copy(ROOT / "examples/decode.c", folder)
    return folder


def configure(source, build, *flags, status=0):
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={NINJA}"]
    return run(CMAKE, "-S", source, "-B", build, *generator, *flags, status=status)


def build_and_decode(project, prefix, *flags):
    build = project / "build"
    configure(project, build, f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    run(CMAKE, "--build", build)
    assert "308 tokens in" in run(CTEST, "--test-dir", build, "--verbose")
    # This environment's compiler has a DLPack of its own, which would hide a missing one.
    assert str(prefix / "include/kvx/bundled") in (build / "build.ninja").read_text()
    assert (prefix / "include/kvx/bundled/dlpack/dlpack.h").exists()
    return build


def test_find_package_and_a_generated_library(installed, project):
    # GNU ld lists what it read without escaping spaces, so the program would always be relinked.
    build = build_and_decode(project, installed, "-DCMAKE_LINK_DEPENDS_USE_LINKER=OFF")
    assert "no work to do" in run(CMAKE, "--build", build)
    spec = project / "cache.mlir"
    spec.write_text(spec.read_text().replace("@engine", "@renamed"))
    run(CMAKE, "--build", build)
    assert [path.name for path in build.glob("kvx/cache/*.so")] == ["libkvx_renamed.so"]
    assert "bits 8" in (build / "kvx/cache/spec.mlir").read_text()
    run(CMAKE, "--build", build, "--clean-first")


def test_the_tarball_with_cmake_and_with_pkg_config(unpacked, project):
    build = build_and_decode(project, unpacked)
    search = {"PKG_CONFIG_PATH": str(unpacked / "lib/pkgconfig")}
    flags = shlex.split(run(PKG_CONFIG, "--cflags", "--libs", "kvx", **search))
    flags += [f"-Wl,-rpath,{unpacked}/lib", "-Wall", "-Werror"]
    run("cc", "-std=c99", "-Wextra", project / "decode.c", *flags, "-o", project / "decode")
    assert "308 tokens in" in run(project / "decode", build / "kvx/cache")
    run("c++", "-std=c++20", ROOT / "examples/batching.cpp", *flags, "-o", project / "batching")
    assert "now holds 0 pages" in run(project / "batching", build / "kvx/cache", "1")
    version = run(PKG_CONFIG, "--modversion", "kvx", **search).strip()
    assert unpacked.name.startswith(f"kvx-{version}-")


def test_the_tarball_needs_nothing_of_this_machine(unpacked):
    assert sorted(path.name for path in (unpacked / "bin").iterdir()) == COMMANDS
    for command in COMMANDS:
        run(unpacked / "bin" / command, "--version")
        assert sys.prefix not in run("ldd", unpacked / "bin" / command)
    for text in [*unpacked.rglob("*.cmake"), *unpacked.rglob("*.pc")]:
        assert not any(str(path) in text.read_text() for path in (ROOT, BUILD, sys.prefix)), text


def test_the_tarball_has_the_licences_of_what_it_bundles(unpacked):
    notice = (unpacked / "share/doc/kvx/NOTICE").read_text()
    for text in (
        "LLVM Exceptions to the Apache 2.0 License",
        "GNU GENERAL PUBLIC LICENSE",
        "GCC RUNTIME LIBRARY EXCEPTION",
        "Permission is hereby granted",
        "Redistribution and use in source and binary forms",
        "\nspirv-tools 20",
    ):
        assert text in notice


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("SPEC a PRESET b", "either SPEC or PRESET"),
        ("TARGETS sm_90", "either SPEC or PRESET"),
        ("PRESET kivi BITS 4", "unknown arguments: BITS;4"),
        ("PRESET kivi MODEL", "no value for MODEL"),
    ],
)
def test_a_bad_call_is_named(arguments, cause, installed, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(bad NONE)\nfind_package(kvx REQUIRED)\n"
        f"kvx_generate_library(cache {arguments})\n"
    )
    prefix = f"-DCMAKE_PREFIX_PATH={installed}"
    assert cause in configure(tmp_path, tmp_path / "build", prefix, status=1)


def test_the_runtime_configures_with_no_mlir(tmp_path):
    configure(ROOT, tmp_path, *NO_MLIR, f"-DCMAKE_PREFIX_PATH={sys.prefix}")
    assert "libMLIR" not in (tmp_path / "build.ninja").read_text()


@pytest.mark.full
def test_the_runtime_builds_alone_and_serves_a_project(installed, project, tmp_path):
    build, prefix = tmp_path / "build", tmp_path / "runtime"
    configure(ROOT, build, *NO_MLIR, f"-DCMAKE_PREFIX_PATH={sys.prefix}")
    run(CMAKE, "--build", build, "--parallel", "2")
    run(CMAKE, "--install", build, "--prefix", prefix)
    assert not (prefix / "bin/kvx-gen").exists()
    build_and_decode(project, prefix, f"-DKVX_GEN={installed}/bin/kvx-gen")
