"""The docs' tables say what the compiler does. tests/dialect/docs.test checks their specs."""

import re

import pytest
from kvx_gen import POLICIES, PRESETS, ROOT, STANDARD, plan, succeed

FORMATS = (ROOT / "docs/formats.md").read_text()
GEN = (ROOT / "docs/kvx-gen.md").read_text()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_bits_per_value(preset):
    (stated,) = re.findall(rf"^\| `{preset}` \| ([\d.]+) \|", FORMATS, re.MULTILINE)
    described = plan("--preset", preset, "--policy", "none", *STANDARD, workload=f"1x{3 << 20}")
    bits = 16 * described["page_bytes"] / described["bytes_f16"]
    assert bits == pytest.approx(float(stated), abs=0.006)


def test_every_shipped_format_is_described():
    shipped = {path.stem for path in (ROOT / "dsl/presets/formats").glob("*.mlir")}
    assert set(re.findall(r"^\| `@(\w+)` \|", FORMATS, re.MULTILINE)) == shipped


def test_every_flag_is_described():
    flags = set(re.findall(r"--[a-z-]+\b(?!_)", succeed("--help")))
    assert {flag for flag in flags if flag not in GEN} == set()


def test_the_plan_is_printed_as_shown():
    ((flags, shown),) = re.findall(r"^\$ ./dev run kvx-gen (.*?)\n(.*?)```", GEN, re.M | re.S)
    assert succeed(*flags.split()) == shown


def test_every_policy_is_described():
    section = (ROOT / "docs/eviction.md").read_text().split("## The policies")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == POLICIES
