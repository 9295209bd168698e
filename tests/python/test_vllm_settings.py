"""The parts of the vLLM plugin that need no vLLM. `tests/vllm` runs the real engine."""

import importlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

import kvx
from kvx._engine_scheme import Scheme
from kvx.eval import _cli


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        ({}, "kvx:residual=block:exact_first=1"),
        ({"kvx": None, "other": 1}, "kvx:residual=block:exact_first=1"),
        ({"kvx": {"bits": 2, "spec": None}}, "kvx:bits=2:residual=block:exact_first=1"),
        ({"kvx": {"residual": "sliding", "exact_first": 4}}, "kvx:residual=sliding:exact_first=4"),
        ({"kvx": {"residual_length": 0}}, "kvx:residual_length=0:exact_first=1"),
        ({"kvx": "nvfp4"}, "nvfp4"),
        ({"kvx": {"preset": "kivi", "k_bits": 4}}, "kivi:k_bits=4"),
    ],
)
def test_a_scheme_has_the_name_that_kvx_eval_takes(config, scheme):
    assert str(Scheme.asked_for(config)) == scheme
    assert list(_cli._schemes(_cli._Parser(), [scheme], [], {})) == [scheme]


@pytest.mark.parametrize("settings", ["fitted.mlir", {"spec": "fitted.mlir"}])
def test_a_spec_is_served_as_it_is(settings):
    assert Scheme.asked_for({"kvx": settings}) == Scheme(Path("fitted.mlir"), ())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": "h2o"}, "eviction does not work in vLLM"),
        ({"bitz": 2}, "'bitz'.*bits"),
        ({"bits": [2]}, r"bits=\[2\]"),
        ({"preset": "kivi", "spec": "a.mlir"}, "both a preset and a spec"),
        (4, "not an object or a preset"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(kvx.Error, match=cause):
        Scheme.asked_for({"kvx": settings})


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "1.36.0"])
def test_an_untested_vllm_is_refused_when_the_backend_is_chosen(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", {"vllm": version}.get)
    with pytest.raises(kvx.UnsupportedError, match=f"this is vLLM {version}"):
        importlib.import_module("kvx.vllm")


def test_the_entry_point_loads_nothing_of_kvx_and_survives_a_vllm_that_it_does_not_know(tmp_path):
    (tmp_path / "vllm.py").write_text("")
    program = "import sys, _kvx_vllm_plugin as p; p.register(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert {b"vllm", b"kvx", b"torch", b"numpy"} & set(done.stdout.split()) == {b"vllm"}
