"""kvx-check's report, on the device present."""

import json
import os
import re
import shutil

import pytest
from commands import refusal, run, succeed


@pytest.fixture
def device(request):
    return ("--device", request.config.getoption("device"))


def test_the_report_has_the_device_its_verdicts_and_its_speed(device, tmp_path):
    report = succeed("kvx-check", *device, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert succeed("kvx-gen", "--devices") in report
    if device[1].startswith("vulkan"):
        (description,) = re.findall(f"^{device[1]} is (.*)", report, re.MULTILINE)
        assert json.loads(description) == json.loads(
            succeed("kvx-gen", "--describe-device", device[1])
        )
    for check in "storing", "decoding", "chunks":
        assert re.search(f"^  {check} +correct$", report, re.MULTILINE)
    assert re.search(r"^  speed .* share [\d.]+%", report, re.MULTILINE)
    assert re.search(r"\d paths? passed\n$", report)
    assert not list(tmp_path.iterdir())


def with_generator(tmp_path, on_compiling):
    """kvx-check, beside a kvx-gen that runs a shell command whenever it is to compile."""
    script = tmp_path / "kvx-gen"
    real = shutil.which("kvx-gen")
    script.write_text(f'#!/bin/sh\n[ "$1" = --preset=kvx ] && {on_compiling}\nexec {real} "$@"\n')
    script.chmod(0o755)
    return shutil.copy(shutil.which("kvx-check"), tmp_path)


@pytest.mark.parametrize(
    ("on_compiling", "timeout", "verdict"),
    [
        ("kill -SEGV $$", 600, "FAILED: kvx-gen died: Segmentation fault"),
        ("exec sleep 100", 5, "FAILED: no result within 5 seconds"),
        ('shift 2 && set -- --preset=kvx --bits=2 "$@"', 600, "storing   WRONG: the error is"),
    ],
)
def test_a_failure_becomes_a_line_of_the_report(on_compiling, timeout, verdict, device, tmp_path):
    done = run(with_generator(tmp_path, on_compiling), *device, "--timeout", timeout)
    assert done.returncode == 1
    assert verdict in done.stdout
    assert "speed" not in done.stdout
    assert re.fullmatch(r"kvx-check: error: \d of \d paths? failed\n", done.stderr)


def test_a_device_or_path_that_is_not_there_is_refused():
    for flags in ("--device", "vulkan:99"), ("--target", "sm_1"):
        assert "no device that is listed" in refusal("kvx-check", *flags)
