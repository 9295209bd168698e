import re

import pytest
from commands import ROOT, refusal, succeed


@pytest.fixture(scope="module")
def eight_bits(generate):
    return generate("--preset", "q8_0", "--layers", 2)


def finished_requests(text):
    return sorted(re.findall(r"request (\d+) finished with (\d+) tokens", text))


def test_decode(eight_bits):
    text = succeed("kvx-example-decode", eight_bits.folder)
    outputs = [float(value) for value in re.findall(r"out\[0\] = (\S+)", text)]
    assert len(set(outputs)) == 8
    assert all(abs(value) < 1 for value in outputs)  # a mean of values below 1
    assert "308 tokens" in text


def test_an_engine_with_its_own_vulkan_device(eight_bits):
    if not eight_bits.device.startswith("vulkan"):
        pytest.skip("the library is not for Vulkan")
    text = succeed("kvx-example-vulkan", eight_bits.folder)
    outputs = [float(value) for value in re.findall(r"out\[0\] = (\S+)", text)]
    assert len(set(outputs)) == 4
    assert all(0 < abs(value) < 1 for value in outputs)
    assert "bufferDeviceAddress" in text and " took vulkan-" in text


def test_batching_serves_every_request_even_when_the_pool_fills(eight_bits):
    command = ("kvx-example-batching", eight_bits.folder, 6)
    roomy, tight = succeed(*command), succeed(*command, 200)
    assert "preempted" not in roomy and "preempted" in tight
    assert len(finished_requests(roomy)) == 6
    assert finished_requests(tight) == finished_requests(roomy)
    assert "now holds 0 pages" in tight
    assert "REQUESTS must be a number" in refusal(*command[:2], "six")


def test_the_real_trace_loses_less_with_more_bits(generate):
    def decode_error(bits):
        library = generate("--preset", "kivi", "--bits", bits, "--q-heads", 9, "--kv-heads", 3)
        trace = ROOT / "examples/trace/smollm2.safetensors"
        report = library.json("kvx-run", "--input", trace, "--prefill", 704, "--chunk", 4)
        assert report["bytes"] < report["bytes_f16"]
        return report["decode"]["error"]

    # A step between levels is five times as fine at 4 bits.
    assert 0 < 3 * decode_error(4) < decode_error(2) < 1


@pytest.mark.parametrize(
    ("words", "cause"), [((), "command"), (("bulid",), "bulid"), (("run",), "run needs")]
)
def test_dev_names_a_bad_command(tmp_path, words, cause):
    assert cause in refusal(ROOT / "dev", *words, cwd=tmp_path)
