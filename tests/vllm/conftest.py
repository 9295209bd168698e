"""Puts kvx where vLLM finds it, as an installed wheel would be. With no GPU, it uses the CPU."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tomllib

HERE = Path(__file__).parent
# Left to its defaults, vLLM reports usage and probes an outside address.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
ON_THE_CPU = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def write_entry_points(site):
    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"][
        "entry-points"
    ]
    groups["vllm.platform_plugins"] = {"kvx_tests": "worker_hooks:platform"}
    folder = site / "kvx_tests-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: kvx-tests\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(
                f"[{group}]",
                *(f"{name} = {to}" for name, to in points.items()),
                sep="\n",
                file=file,
            )


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory(prefix="kvx-vllm-")
    config.add_cleanup(scratch.cleanup)
    write_entry_points(Path(scratch.name))
    sys.path.append(scratch.name)
    os.environ["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(HERE), scratch.name])
    os.environ.update(OFFLINE, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    # vLLM keeps the stream that its first engine finds, and pytest closes each test's sys.stdout.
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.__stdout__"
    if not shutil.which("nvidia-smi"):
        os.environ.update(ON_THE_CPU)
    for variable in ("KVX_CACHE_DIR", "VLLM_CACHE_ROOT"):
        os.environ.setdefault(variable, f"{scratch.name}/{variable}")
