import json

import numpy as np
import pytest
from commands import DIM, KV_HEADS, Q_HEADS, refusal, succeed
from safetensors.numpy import load_file, save_file

TOKENS = 170


def random_trace(dtype=np.float16):
    random = np.random.default_rng(1)
    return {
        name: random.standard_normal((TOKENS, heads, DIM)).astype(np.float16).astype(dtype)
        for name, heads in {"q": Q_HEADS, "k": KV_HEADS, "v": KV_HEADS}.items()
    }


def attention(trace, window=TOKENS, softcap=None):
    q, k, v = (trace[name].astype(np.float64) for name in "qkv")
    k, v = (np.repeat(tensor, Q_HEADS // KV_HEADS, axis=1) for tensor in (k, v))
    logits = np.einsum("thd,shd->hts", q, k) / np.sqrt(DIM)
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    age = np.subtract.outer(np.arange(TOKENS), np.arange(TOKENS))
    weights = np.exp(logits) * ((age >= 0) & (age < window))
    total = weights.sum(axis=2, keepdims=True)
    if "sinks" in trace:
        total += np.exp(trace["sinks"])[:, None, None]
    return np.einsum("hts,shd->thd", weights / total, v)


def error(actual, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def replay(tmp_path):
    def run(library, trace, *flags):
        source, result = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
        if isinstance(trace, bytes):
            source.write_bytes(trace)
        else:
            save_file(trace, source)
        report = library.json("kvx-run", "--input", source, "--output", result, *flags)
        return report, load_file(result)

    return run


@pytest.fixture
def trace_file(tmp_path):
    path = tmp_path / "trace.safetensors"
    save_file(random_trace(), path)
    return path


def test_an_uncompressed_cache_gives_the_trace_back(generate, replay):
    trace = random_trace()
    report, result = replay(generate("--preset", "f16"), trace, "--prefill", 100, "--chunk", 8)
    assert error(result["out"], attention(trace)) < 2e-3
    assert np.array_equal(result["keys"], trace["k"].transpose(1, 0, 2))
    assert np.array_equal(result["values"], trace["v"].transpose(1, 0, 2))
    assert np.array_equal(result["kept"], np.ones((KV_HEADS, TOKENS), np.uint8))
    assert (report["key_error"], report["value_error"]) == (0, 0)
    assert (report["prefill"]["tokens"], report["prefill"]["steps"]) == (100, 1)
    assert (report["decode"]["tokens"], report["decode"]["steps"]) == (70, 9)


def test_the_report_is_what_the_output_shows(kivi, replay):
    trace = random_trace()
    report, result = replay(kivi, trace, "--prefill", 160)
    loss = error(result["out"][160:], attention(trace)[160:])
    assert loss > 0.05
    assert report["decode"]["error"] == pytest.approx(loss)
    assert report["prefill"]["error"] < 2e-3
    assert report["key_error"] == pytest.approx(error(result["keys"], trace["k"].swapaxes(0, 1)))
    assert report["device"] == kivi.device
    assert report["target"].startswith(("sm_", "vulkan-"))
    assert report["bytes_f16"] == trace["k"].nbytes + trace["v"].nbytes
    assert 0 < report["page_bytes"] < report["bytes"]


def test_chunks_change_nothing_in_the_cache(kivi, replay):
    report, whole = replay(kivi, random_trace())
    assert report["decode"] is None
    report, chunked = replay(kivi, random_trace(), "--prefill", 0, "--chunk", 13)
    assert report["prefill"] is None
    assert all(np.array_equal(whole[name], chunked[name]) for name in ("keys", "values"))


def test_window_soft_cap_and_sinks(generate, replay, trace_file):
    library = generate("--preset", "f16", "--sliding-window", 40, "--softcap", 2, "--sinks")
    trace = random_trace() | {"sinks": np.array([0, 1, 3, -2], np.float32)}
    report, result = replay(library, trace, "--prefill", 160)
    assert error(result["out"], attention(trace, window=40, softcap=2)) < 2e-3
    assert max(report["prefill"]["error"], report["decode"]["error"]) < 2e-3
    assert (result["kept"] == (np.arange(TOKENS) >= TOKENS - 40)).all()
    assert np.array_equal(result["keys"][:, -40:], trace["k"][-40:].swapaxes(0, 1))
    assert not result["keys"][:, :-40].any()
    assert "no tensor sinks" in library.refusal("kvx-run", "--input", trace_file)


def test_a_latent_is_key_and_value(generate, replay):
    trace = random_trace()
    trace["q"] = np.concatenate([trace["q"], trace["q"][::-1]], axis=-1)
    library = generate("--preset", "f16", "--latent", "--scale", DIM**-0.5)
    report, result = replay(library, trace, "--prefill", 160)
    expanded = trace | {"k": np.concatenate([trace["v"], trace["k"]], axis=-1)}
    assert error(result["out"], attention(expanded)) < 2e-3
    assert max(report["prefill"]["error"], report["decode"]["error"]) < 2e-3


def test_every_input_type_reads_alike_and_extra_tensors_are_ignored(kivi, replay):
    # Eight bits of precision fit all three types.
    trace = {name: np.round(x * 16) / 16 for name, x in random_trace(np.float32).items()}
    header, data = {"__metadata__": None}, b""
    for name, x in trace.items():
        high = (x.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        offsets = [len(data), len(data) + len(high)]
        header[name] = {"dtype": "BF16", "shape": x.shape, "data_offsets": offsets}
        data += high
    halves = {name: x.astype(np.float16) for name, x in trace.items()}
    expected = replay(kivi, halves)[1]["out"]
    assert np.array_equal(replay(kivi, trace | {"ids": np.arange(TOKENS)})[1]["out"], expected)
    assert np.array_equal(replay(kivi, with_header(header, data))[1]["out"], expected)


def test_a_bf16_library_rounds_its_inputs_to_nearest_even(generate, replay):
    trace = random_trace(np.float32)
    trace["k"][0, 0, :3] = [1 + 2**-8, 1 + 3 * 2**-8, 1e6]
    keys = replay(generate("--preset", "f16", "--dtype", "bf16"), trace)[1]["keys"]
    assert list(keys[0, 0, :3]) == [1, 1 + 2**-6, 999424]


def test_the_text_report_names_the_default_device(kivi, trace_file):
    text = succeed("kvx-run", kivi.folder, "--input", trace_file)
    assert text.split()[:2] == ["device", kivi.device]
    assert f"{TOKENS} tokens in 1 step" in text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("v"), "no tensor v"),
        (lambda t: t.update(k=t["k"][:, :1].copy()), "k has 1 head, the library expects 2"),
        (lambda t: t.update(v=t["v"][..., :32].copy()), "v has head dim 32"),
        (lambda t: t.update(q=t["q"][None]), "q has 4 dimensions"),
        (lambda t: t.update(k=t["k"][:5]), f"k has 5 tokens, but q has {TOKENS}"),
        (lambda t: t.update({name: x[:0] for name, x in t.items()}), "q has 0 tokens"),
        (lambda t: t.update(q=t["q"].astype(np.int32)), 'q has type "I32"'),
        (lambda t: t["v"][7].fill(np.nan), "v has a value at token 7 that is not finite"),
        (lambda t: t.update(k=t["k"].astype(np.float32) + 1e5), "not finite in f16"),
        (lambda t: t.update(sinks=np.zeros(Q_HEADS, np.float32)), "has no sink logits"),
    ],
)
def test_a_bad_trace_is_named_and_the_old_output_stays(kivi, tmp_path, change, cause):
    trace = random_trace()
    change(trace)
    source, result = tmp_path / "bad.safetensors", tmp_path / "out.safetensors"
    save_file(trace, source)
    result.write_text("earlier")
    message = kivi.refusal("kvx-run", "--input", source, "--output", result)
    assert cause in message and str(source) in message
    assert result.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {source, result}


def entries(offsets, tokens=1):
    return {
        name: {"dtype": "F16", "shape": [tokens, heads, DIM], "data_offsets": offsets}
        for name, heads in {"q": Q_HEADS, "k": KV_HEADS, "v": KV_HEADS}.items()
    }


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not a safetensors file"),
        (b"\xff" * 100, "not a safetensors file"),
        (with_header(b"{"), "not a JSON object"),
        (with_header(b"[" * 100_000), "nests deeper"),
        (with_header(b" " * (17 << 20)), "the limit is"),
        (with_header({"q": 3}), "needs a dtype"),
        (with_header(entries([0, -1])), "needs a dtype"),
        (with_header(entries([0, 512]), bytes(100)), "cut short"),
        (with_header(entries([0, 8], tokens=1 << 24), bytes(8)), "does not match its shape"),
        (with_header(entries([0, 0], tokens=1 << 60)), "a trace has 1 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(kivi, tmp_path, contents, cause):
    source = tmp_path / "damaged.safetensors"
    source.write_bytes(contents)
    message = kivi.refusal("kvx-run", "--input", source)
    assert cause in message and str(source) in message


@pytest.mark.parametrize(
    "flags",
    [
        ("--prefill", TOKENS + 1),
        ("--prefill", -1),
        ("--chunk", 0),
        ("--layer", 1),
        ("--output", ""),
        ("--chunky",),
    ],
)
def test_a_bad_flag_is_named(kivi, trace_file, flags):
    assert flags[0] in kivi.refusal("kvx-run", "--input", trace_file, *flags)


@pytest.mark.parametrize("device", ["vulkan:99", "cuda:99", "abacus:0"])
def test_a_missing_device_is_named(kivi, trace_file, device):
    assert device in refusal("kvx-run", kivi.folder, "--input", trace_file, "--device", device)


def test_a_report_that_cannot_be_written_is_a_failure(kivi, trace_file):
    command = ("kvx-run", kivi.folder, "--input", trace_file)
    assert "standard output" in refusal("sh", "-c", '"$@" > /dev/full', "sh", *command)


def test_bad_paths_are_named(kivi, trace_file, tmp_path):
    absent = tmp_path / "absent" / "file"
    before = trace_file.read_bytes()
    assert str(absent) in refusal("kvx-run", absent, "--input", trace_file)
    assert str(absent) in kivi.refusal("kvx-run", "--input", absent)
    for output in (absent, tmp_path, trace_file):
        assert str(output) in kivi.refusal("kvx-run", "--input", trace_file, "--output", output)
    assert trace_file.read_bytes() == before


@pytest.mark.parametrize("command", ["kvx-run", "kvx-bench", "kvx-tune"])
def test_help_and_version(command):
    assert "--device" in succeed(command, "--help")
    assert succeed(command, "--version").split()[0] == command
